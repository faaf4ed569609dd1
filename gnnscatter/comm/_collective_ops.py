"""The registered operators behind the collectives. Rows lie along dimension 0.

They come in adjoint pairs, so derivatives of any order follow. Numbers of rows per rank are int64
tensors on the host, because compiled code learns some of them only when it runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._control import Group, count_sent, header
from .._job import current_job
from .._kernels import ACCUMULATOR
from .._plan import RowWise
from .._torchlib import Call, Collective, checking
from ._agreement import refuse_full_gradients
from ._heap_sum import summed_on_heap
from ._wire import as_bytes, describe

_Complete = Callable[[], Tensor]
SUMMED_AS = {
    **ACCUMULATOR,
    **dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool), torch.int64),
}
_FEW_COUNTS = 8
_WITH_WHOLE_RESULTS = ("all_reduce", "all_gather", "broadcast")
_OF_A_WHOLE_RESULT = " (of a result that all ranks hold)"


def sum_in_place(group: Group, tensor: Tensor) -> None:
    """Collective, once after each `check_collective`."""
    if not summed_on_heap(group, tensor):
        _start_sum(group, tensor)()


class _Elementwise(Collective):
    """Its result is like its argument, whose shape all ranks share."""

    def fake(self, t: Tensor, *_: Any) -> Tensor:
        return t.new_empty(t.shape)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(ctx.call, tangent, *ctx.args)

    def vmap(self, batch: Any, dims: Any, call: Call, t: Tensor, *args: Any) -> tuple[Tensor, int]:
        return self(call, t.movedim(dims[0], 0), *args), 0


class _AllReduce(_Elementwise):
    """A sum or a mean."""

    schema = "all_reduce(Tensor t, str reduce) -> Tensor"

    def run(self, call: Call, grad: bool, t: Tensor, reduce: str) -> Tensor:
        return self.start(call, grad, t, reduce, blocking=True)()

    def start(
        self, call: Call, grad: bool, t: Tensor, reduce: str, blocking: bool = False
    ) -> _Complete:
        group = _checked(call, grad, t, reduce=reduce, shape=tuple(t.shape))
        total = t.detach().to(SUMMED_AS[t.dtype], copy=True, memory_format=torch.contiguous_format)
        is_done = blocking and total.is_floating_point() and summed_on_heap(group, total)
        summed = _awaiting(group, None, total) if is_done else _start_sum(group, total)

        def complete() -> Tensor:
            summed()
            if reduce == "mean":
                total.div_(group.size, rounding_mode=None if t.is_floating_point() else "floor")
            return total.to(t.dtype)

        return complete

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (self(_backward_call(ctx), grad, *ctx.args),)


all_reduce_op = _AllReduce()


class _Broadcast(_Elementwise):
    """On ranks other than `src`, the values of `t` are not used.

    `is_src` is an argument because the backward depends on it: ranks share the compiler's cache,
    whose key holds the arguments alone.
    """

    schema = "broadcast(Tensor t, int src, bool is_src) -> Tensor"

    def start(self, call: Call, grad: bool, t: Tensor, src: int, _: bool) -> _Complete:
        group = _checked(call, grad, t, src=src, shape=tuple(t.shape))
        out, work, others = (
            torch.empty(t.shape, dtype=t.dtype, device=t.device),
            None,
            group.size - 1,
        )
        if group.rank == src:
            out.copy_(t.detach())
            rows, far = len(out) if out.dim() else 1, group.size - len(group.hosts.own)
            count_sent(rows * others, out.nbytes * others, out.nbytes * far)
        if others:
            work = dist.broadcast(
                as_bytes(out), group.ranks[src], group.process_group, async_op=True
            )
        return _awaiting(group, work, out)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        total = all_reduce_op(_backward_call(ctx), grad, "sum")
        if ctx.args[1]:
            return (total,)
        return (zeros_that_depend_on(total).expand(total.shape),)  # for a second derivative


broadcast = _Broadcast()


def zeros_that_depend_on(t: Tensor) -> Tensor:
    """A scalar. It keeps this rank in a backward that the other ranks make."""
    return t.reshape(-1)[:0].sum()


def source_of_broadcast(call: Call, t: Tensor | None, src: int, grad: bool, fixed: bool) -> list:
    """Collective. The description of the source's tensor, and whether that requires grad.

    With `fixed`, this rank has been compiled for a result like its own `t`.
    """
    group = current_job().groups[call.axis]
    group.check_collective(header(call.name, axis=call.axis, src=src))
    every = group.all_gather_json([None if t is None else [describe(t), grad], fixed])
    source = every[src][0]
    for rank, (theirs, compiled) in enumerate(every):
        if compiled and theirs != source:
            raise ValueError(
                "in compiled code, every rank must pass broadcast a tensor with the source's type, "
                f"shape, device and requires_grad, {source}, but rank {rank} passes {theirs}"
            )
    return source


class _CheckBroadcast(Collective):
    """`source_of_broadcast` for compiled code."""

    schema = "check_broadcast(Tensor t, int src, bool requires_grad) -> Tensor"

    def run(self, call: Call, _: bool, t: Tensor, src: int, grad: bool) -> Tensor:
        source_of_broadcast(call, t, src, grad, fixed=True)
        return self.fake()

    def fake(self, *_: Any) -> Tensor:
        return torch.empty(0, device="cpu")


check_broadcast = _CheckBroadcast()


class _FindsSizes(Collective):
    """Its second result is the number of rows from each rank. They need not be known."""

    finds_sizes = True

    def fake(self, t: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        rows, _, ranks = args[-3:]
        rows = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
        return t.new_empty(rows, *t.shape[1:]), torch.empty(ranks, dtype=torch.int64, device="cpu")

    def save(self, ctx: Any, result: tuple[Tensor, Tensor], t: Tensor) -> tuple:
        ctx.rows, ctx.result_rows, ctx.receives = t.shape[0], result[0].shape[0], result[1]
        return ()

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        *sends, _, _, dim, ranks = ctx.args
        return self(ctx.call, tangent, *sends, ctx.receives, ctx.result_rows, dim, ranks)[0]

    def vmap(self, batch: Any, dims: Any, call: Call, t: Tensor, *args: Any) -> tuple[Any, Any]:
        return self(call, t.movedim(dims[0], 1), *args), (1, None)


class _AllGather(_FindsSizes):
    """`dim` is only compared between the ranks, as in the next two."""

    schema = (
        "all_gather(Tensor t, Tensor? receives, SymInt? rows, int dim, int ranks) "
        "-> (Tensor, Tensor)"
    )

    def start(self, call: Call, grad: bool, t: Tensor, receives: Any, *args: Any) -> Callable:
        group = _checked(call, grad, t, dim=args[1])
        sizes = group.all_gather_json(len(t)) if receives is None else receives.tolist()
        copies = t.detach().expand(group.size, *t.shape).flatten(0, 1)
        arrived = _move(group, copies, [len(t)] * group.size, sizes)
        return lambda: (arrived(), torch.tensor(sizes, device="cpu"))

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (reduce_scatter(_backward_call(ctx), grad, ctx.receives, ctx.rows, ctx.args[2]),)


all_gather = _AllGather()


class _ReduceScatter(RowWise):
    schema = "reduce_scatter(Tensor t, Tensor sizes, SymInt rows, int dim) -> Tensor"

    def start(
        self, call: Call, grad: bool, t: Tensor, sizes: Tensor, _: int, dim: int
    ) -> _Complete:
        sends = _checked_split(call, t, sizes)
        group = _checked(call, grad, t, dim=dim, sizes=sends)
        arrived = _move(group, t, sends, [sends[group.rank]] * group.size)

        def complete() -> Tensor:
            parts = arrived().unflatten(0, (group.size, sends[group.rank]))
            return parts.sum(0, dtype=SUMMED_AS.get(t.dtype)).to(t.dtype)

        return complete

    def fake(self, t: Tensor, sizes: Tensor, rows: int, dim: int) -> Tensor:
        return t.new_empty(rows, *t.shape[1:])

    def save(self, ctx: Any, result: Tensor, t: Tensor) -> tuple:
        ctx.rows = t.shape[0]
        return ()

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        sizes, _, dim = ctx.args
        return (all_gather(ctx.call, grad, sizes, ctx.rows, dim, sizes.shape[0])[0],)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(ctx.call, tangent, *ctx.args)


reduce_scatter = _ReduceScatter()


class _AllToAll(_FindsSizes):
    schema = (
        "all_to_all(Tensor t, Tensor sends, Tensor? receives, SymInt? rows, int dim, int ranks) "
        "-> (Tensor, Tensor)"
    )

    def start(self, call: Call, grad: bool, t: Tensor, *args: Any) -> Callable:
        sends, receives = _checked_split(call, t, args[0]), args[1]
        group = _checked(call, grad, t, dim=args[3])
        sizes = group.all_to_all_json(sends) if receives is None else receives.tolist()
        arrived = _move(group, t, sends, sizes)
        return lambda: (arrived(), torch.tensor(sizes, device="cpu"))

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        sends, _, _, dim, ranks = ctx.args
        return (self(ctx.call, grad, ctx.receives, sends, ctx.rows, dim, ranks)[0],)


all_to_all = _AllToAll()


def _backward_call(ctx: Any) -> Call:
    """It says so if the forward was the user's own call, and no derivative."""
    if ctx.forward_call.name.partition(" (")[0] not in _WITH_WHOLE_RESULTS:
        return ctx.call
    return ctx.call._replace(name=ctx.call.name + _OF_A_WHOLE_RESULT)


def _checked(call: Call, grad: bool, t: Tensor, **fields: object) -> Group:
    """Collective. Compare the call's header."""
    if "shape" not in fields:
        fields["row_shape"] = tuple(t.shape[1:])
    fields |= {"dtype": t.dtype, "device": t.device.type, "requires_grad": grad}
    group = current_job().groups[call.axis]
    if call.name.endswith(_OF_A_WHOLE_RESULT):
        refuse_full_gradients(group, t, call.origin)
    group.check_collective(header(call.name, axis=call.axis, **fields), call.origin)
    return group


def _checked_split(call: Call, t: Tensor, sizes: Tensor) -> tuple[int, ...]:
    split, ranks = tuple(sizes.tolist()), current_job().groups[call.axis].size
    with checking(call.axis):
        if len(split) != ranks or sum(split) != len(t) or min(split) < 0:
            raise ValueError(
                f"sizes must split t's {len(t)} rows among the {call.axis} axis's {ranks} ranks, "
                f"but is {list(split)}"
            )
    return split


def _start_sum(group: Group, tensor: Tensor) -> _Complete:
    work = None
    if group.size > 1:
        size = 2 * tensor.nbytes * (group.size - 1) // group.size  # as a ring sends
        count_sent(0, size, size * group.hosts.is_far[(group.rank + 1) % group.size])
        if tensor.dtype == torch.int64 and tensor.is_cpu and 0 < tensor.numel() <= _FEW_COUNTS:
            # Several times quicker than gloo, and the order of an integer sum does not matter.
            tensor.copy_(tensor.new_tensor(group.all_gather_json(tensor.tolist())).sum(0))
        else:
            work = dist.all_reduce(tensor, group=group.process_group, async_op=True)
    return _awaiting(group, work, tensor)


def _move(group: Group, t: Tensor, sends: Sequence[int], receives: Sequence[int]) -> _Complete:
    """After `check_collective`. An all-to-all: no other takes uneven sizes on every backend."""
    out, work = t.new_empty(sum(receives), *t.shape[1:]), None
    size, rows = t.itemsize * math.prod(t.shape[1:]), len(t) - sends[group.rank]
    count_sent(rows, rows * size, group.hosts.far_total(sends) * size)
    if group.size == 1:
        out.copy_(t.detach())
    elif size:
        splits = [n * size for n in receives], [n * size for n in sends]
        work = dist.all_to_all_single(
            as_bytes(out), as_bytes(t), *splits, group.process_group, async_op=True
        )
    return _awaiting(group, work, out)


def _awaiting(group: Group, work: Any, out: Tensor) -> _Complete:
    if work is None:
        return lambda: out
    op = group.op
    group.transfers.add(work)

    def complete() -> Tensor:
        group.finish(work, out.device, op)
        group.transfers.discard(work)
        return out

    return complete
