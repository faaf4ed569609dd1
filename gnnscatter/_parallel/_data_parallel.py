"""torch's DistributedDataParallel, summing."""

import collections
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import (
    DDP_IGNORED,
    at_end_of_backward,
    current_backward,
    expect_backward,
    not_compiled,
    rebuild_buckets,
    tree_leaves,
)
from .._control import Group, header, operation
from .._engine import Mark, mark, mark_summed
from .._job import Job, current_job, has_job
from ..comm import sum_in_place
from ..errors import GradientScaleWarning
from ..graph import checksum
from ._checked_group import CheckedGroup, completed
from ._sharded import ShardedParameter

_BACKWARD = "DataParallel.backward"
_hooks = WeakIdKeyDictionary()
_unsummed = WeakIdKeyDictionary()  # parameters whose gradient has a part that only this rank knows


class DataParallel(DistributedDataParallel):
    """Keeps a model's parameters equal on all ranks, and sums their gradients over all ranks.

    Building it, and each backward through it, is collective over all ranks. With `gs.mean_loss`
    the gradients are those of one process that trains on everything. (Stock DDP averages, which is
    too small by the number of ranks.) Rank 0's parameters and buffers are copied to all ranks
    once, here; with `broadcast_buffers=False`, each rank keeps its buffers. A
    `gs.nn.ShardedParameter` is copied and summed over the data axis only. Other options go to DDP.

    The module's other methods can be called on the wrapper, and their gradients are summed too.
    Copying and pickling it are not collective.

    Example:
        >>> model = gs.DataParallel(model.to(mesh.device))
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        job = current_job()
        state = _agreed_state(module, job, options.get("broadcast_buffers") is False)
        if options.pop("init_sync", True):
            if "broadcast_buffers" not in options:
                _warn_of_lost_buffers(module, state, job)
            for tensor in state.values():
                _copy_from_first(_holders(tensor, job), tensor)
        self._wrap(module, options)

    def _wrap(self, module: nn.Module, options: dict[str, Any]) -> None:
        """Not collective."""
        job, given = current_job(), dict(options)
        named = _not_ignored(module, dict(module.named_parameters()))
        trained = [p for p in named.values() if p.requires_grad]
        sums = _Sums(job, trained)
        self._replicates = any(not isinstance(p, ShardedParameter) for p in trained)
        if self._replicates:
            self._start_ddp(module, CheckedGroup(job.world), options)
            self.register_comm_hook(sums, _sum_bucket)
            if job.device.type == "cuda":
                sums.after_backward = functools.partial(_order_buckets, weakref.ref(self))
        else:  # DDP refuses a module that leaves it nothing to do
            nn.Module.__init__(self)
            self.module, self.require_backward_grad_sync = module, True
        self._sums, self._options = sums, given
        # A parameter refers only weakly to the node that adds to its gradient.
        self._accumulators = [get_gradient_edge(p).node for p in trained]
        for parameter, node in zip(trained, self._accumulators, strict=True):
            if job.world.size > 1 and not isinstance(parameter, ShardedParameter):
                mark_summed(node)
            if parameter in _hooks:  # wrapped anew; the old wrapper would sum it once more
                _hooks[parameter].remove()
            _hooks[parameter] = node.register_prehook(
                functools.partial(sums.before_adding, parameter)
            )

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if torch.is_grad_enabled():
            self._sums.enabled = self.require_backward_grad_sync
        results = (super().forward if self._replicates else self.module)(*inputs, **options)
        if not torch.compiler.is_compiling():
            self._sums.outputs.clear()
            self._note(results)
        return results

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = None if name.startswith("_") else next(self.children(), None)
            if module is None or not inspect.isroutine(getattr(type(module), name, None)):
                raise
        return functools.partial(self._call, getattr(module, name))

    def _call(self, method: Callable, /, *inputs: Any, **options: Any) -> Any:
        """Only a result that can be differentiated involves DDP, and so other ranks."""
        results = method(*inputs, **options)
        if not torch.is_grad_enabled() or not self._note(results):
            return results
        self._sums.enabled = self.require_backward_grad_sync
        earlier = [y for output in self._sums.outputs if (y := output()) is not None]
        if self._replicates:
            self._note(results := expect_backward(self, results, earlier))
        return results

    def _note(self, results: Any) -> bool:
        found = [y for y in tree_leaves(results) if isinstance(y, Tensor) and y.grad_fn is not None]
        self._sums.outputs.extend(weakref.ref(y) for y in found)
        for y in found:
            if y.dim():
                mark(y, Mark.OUTPUT)
        return bool(found)

    def __reduce__(self) -> tuple:
        return _wrapped_again, (type(self), self.module, self._options, self.training)

    def __reduce_ex__(self, protocol: object) -> tuple:
        return self.__reduce__()

    def _start_ddp(self, module: nn.Module, group: CheckedGroup, options: dict[str, Any]) -> None:
        # Buffers are kept equal by the layers, not by a broadcast in each forward. torch 2.13
        # renamed the option.
        known = inspect.signature(DistributedDataParallel).parameters
        if "broadcast_buffers" not in options:
            name = (
                "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
            )
            options.setdefault(name, False)
        named = module.named_parameters(remove_duplicate=False)
        sharded = [name for name, p in named if isinstance(p, ShardedParameter)]
        theirs = getattr(module, DDP_IGNORED, [])
        # DDP spells a parameter of the module itself in two ways.
        setattr(module, DDP_IGNORED, [*theirs, *sharded, *(f".{name}" for name in sharded)])
        try:
            super().__init__(module, process_group=group, init_sync=False, **options)
        finally:
            setattr(module, DDP_IGNORED, theirs)


def _wrapped_again(kind: Any, module: nn.Module, options: dict[str, Any], training: bool) -> Any:
    """Pickles name this function, so it must stay. Outside a job there is nothing to sum."""
    wrapper = kind.__new__(kind)
    if has_job():
        wrapper._wrap(module, dict(options))
    else:
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper._options, wrapper._replicates = module, options, False
        wrapper._sums = types.SimpleNamespace(outputs=collections.deque(maxlen=0))
        wrapper.require_backward_grad_sync = True
    wrapper.training = training
    return wrapper


class _Sums:
    """Sums gradients over the ranks that hold a parameter, and each contribution only once.

    A gradient that has been summed is on all of those ranks. If another backward adds to it, only
    the first rank may keep it, or the next sum would multiply it by their number.
    """

    def __init__(self, job: Job, parameters: list[nn.Parameter]) -> None:
        self.job, self.enabled = job, False
        self.summed: set[Tensor] = set()
        self._sharded = [
            p for p in parameters if isinstance(p, ShardedParameter) and job.data.size > 1
        ]
        self._queued_in = -1
        self.outputs: collections.deque[weakref.ref] = collections.deque(maxlen=256)
        self.after_backward: Callable[[], None] | None = None

    def before_adding(self, parameter: Tensor, _: object) -> None:
        self.keep_once(parameter, parameter.grad)
        if _holders(parameter, self.job).size > 1:
            _unsummed[parameter] = True
        if isinstance(parameter, ShardedParameter):
            self.queue_sharded()

    def keep_once(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if parameter in self.summed and gradient is not None and _holders(parameter, self.job).rank:
            gradient.detach().zero_()
        self.summed.discard(parameter)

    def queue_sharded(self) -> None:
        """At the end of a backward the replicas are in step, whichever parameters each used."""
        backward = current_backward()
        if self.enabled and self._sharded and self._queued_in != backward:
            self._queued_in = backward
            at_end_of_backward(self._sum_sharded)

    @operation(_BACKWARD)
    def _sum_sharded(self) -> None:
        data = self.job.data
        data.check_collective(header(_BACKWARD, sharded=len(self._sharded)))
        fresh = data.all_gather_json(
            [p.grad is not None and p not in self.summed for p in self._sharded]
        )
        for parameter, *anywhere in zip(self._sharded, *fresh, strict=True):
            if any(anywhere):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self.keep_once(parameter, parameter.grad)
                gradient = parameter.grad.detach()
                total = gradient.contiguous()
                sum_in_place(data, total)
                gradient.copy_(total)
                self.summed.add(parameter)
                _unsummed.pop(parameter, None)


@operation(_BACKWARD)
def _sum_bucket(sums: _Sums, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    world, gradients, parameters = sums.job.world, bucket.buffer(), bucket.parameters()
    world.check_collective(header(_BACKWARD, bucket=bucket.index(), size=len(gradients)))
    if world.size > 1:
        if not sums.summed.isdisjoint(parameters):  # this rank didn't use them
            for parameter, gradient in zip(parameters, bucket.gradients(), strict=True):
                sums.keep_once(parameter, gradient)
        sum_in_place(world, gradients)
        sums.summed.update(parameters)
        for parameter in parameters:
            _unsummed.pop(parameter, None)
    if bucket.is_last():
        sums.outputs.clear()
        sums.queue_sharded()
        if last := sums.after_backward:  # queued twice over, to follow DDP's own callback
            at_end_of_backward(lambda: at_end_of_backward(last))
    return completed(gradients, gradients.device)


@not_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _unsummed:
        return
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if any([_unsummed.pop(p, False) and p.grad is not None for p in parameters]):
        warnings.warn(
            "an optimizer steps with gradients that DataParallel has not summed, so the ranks' "
            "parameters drift apart; call the wrapper or its methods, not .module, before each "
            "backward, and make the last one outside no_sync()",
            GradientScaleWarning,
            stacklevel=1,
        )


register_optimizer_step_pre_hook(_before_step)


def _order_buckets(wrapper: Callable[[], Any]) -> None:
    """Collective. DDP sorts its buckets once, by the first backward, and waits for the GPU.

    Left to itself, it would in the second forward. Here the wait stays within the first step.
    """
    if (ddp := wrapper()) is not None and rebuild_buckets(ddp):
        ddp._sums.after_backward = None


def _holders(tensor: Tensor, job: Job) -> Group:
    return job.data if isinstance(tensor, ShardedParameter) else job.world


def _copy_from_first(group: Group, tensor: Tensor) -> None:
    """Collective, after `check_collective`."""
    if group.size > 1 and tensor.numel():
        values = tensor.detach().contiguous()
        raw = values.view(-1).view(torch.uint8)
        work = dist.broadcast(raw, group.ranks[0], group.process_group, async_op=True)
        group.finish(work, tensor.device)
        tensor.detach().copy_(values)


def _not_ignored(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    return {name: t for name, t in state.items() if name not in getattr(module, DDP_IGNORED, ())}


def _shared_buffers(module: nn.Module) -> set[int]:
    """Those of gs.nn's layers, such as a dropout's seed, which must be equal on all ranks."""
    ours = (m for m in module.modules() if type(m).__module__.startswith("gnnscatter."))
    return {id(buffer) for layer in ours for buffer in layer.buffers(recurse=False)}


def _warn_of_lost_buffers(module: nn.Module, state: dict[str, Tensor], job: Job) -> None:
    """Collective."""
    shared = _shared_buffers(module)
    buffers = {
        name: checksum(t.to_dense())
        for name, t in state.items()
        if not isinstance(t, nn.Parameter) and id(t) not in shared
    }
    every = job.world.all_gather_json(buffers) if buffers else []
    if names := [name for name in buffers if any(each[name] != buffers[name] for each in every)]:
        warnings.warn(
            f"the buffers {names} differ between the ranks, and DataParallel replaces them by rank "
            "0's; pass broadcast_buffers=False to keep each rank's own, or build the model with "
            "the same seed on all ranks",
            stacklevel=3,
        )


def _agreed_state(module: nn.Module, job: Job, own_buffers: bool) -> dict[str, Tensor]:
    """Collective. The parameters and shared buffers, checked to fit those of the other ranks."""
    world = job.world
    with world.checking():
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, but is {module!r}")
        shared = _shared_buffers(module)
        buffers = {n: t for n, t in module.named_buffers() if not own_buffers or id(t) in shared}
        state = _not_ignored(module, dict(module.named_parameters()) | buffers)
        if lazy := [name for name, value in state.items() if nn.parameter.is_lazy(value)]:
            raise ValueError(
                f"all parameters must have a shape, but {lazy} have none yet; "
                "run the model once before wrapping it"
            )
        for name, layer in module.named_modules():
            sparse = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
            if sparse and _holders(layer.weight, job).size > 1:  # type: ignore[arg-type]
                raise ValueError(
                    f"DataParallel sums dense gradients, but {name or 'the module'} has "
                    "sparse=True; pass sparse=False"
                )
    sharded = {name: t for name, t in state.items() if isinstance(t, ShardedParameter)}
    shapes: dict[str, tuple] = {name: tuple(t.shape) for name, t in state.items()}
    shapes |= {name: (f"{t.num_rows} sharded", *t.shape[1:]) for name, t in sharded.items()}
    described = tuple((name, *shapes[name], t.dtype, t.requires_grad) for name, t in state.items())
    world.check_collective(header("DataParallel", state=described))
    for name, parameter in sharded.items():
        held = world.all_gather_json([len(parameter), checksum(parameter.row_ids)])
        first = held[: job.graph.size]
        if (rows := sum(count for count, _ in first)) != parameter.num_rows:
            raise ValueError(
                f"the ranks of a graph group must hold each of the {parameter.num_rows} rows of "
                f"{name} once, but hold {rows} together; give each rank its own rows only"
            )
        if held != first * job.data.size:
            raise ValueError(
                f"all replicas must split the rows of {name} alike, but their row_ids differ; "
                "use the same partition in each"
            )
    return state
