"""Being inside a parallelized model: in its call, and when a checkpoint runs its code again."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from .. import _compat
from .._gradients import PLAIN, SHARE, WHOLE, convert, is_wrapped
from .._level import in_model_code, level, running
from .._rules import RowShardingMode, call_script, forward_of_graph, naming_unseen_code, own_rule
from ..tensor import RowShardedTensor, as_whole, map_tensors, split, splits_in
from ._arguments import Tables
from ._row_wise import declaring_functions
from ._sharded import ShardedParameter

_NO_MODEL = nn.Module()


class Scope(RowShardingMode):
    """One call of a model.

    Args:
        attributes: `(dict, key, value)` for each attribute that looks otherwise from inside.
        as_rows: gives a ShardedParameter as a tensor of all ranks' rows. Collective.
        row_wise: the autograd.Functions that the user has declared so.
        given: the call's arguments, whose numbers of rows its code may use as sizes.
    """

    def __init__(
        self,
        model: nn.Module,
        is_rank_local: bool,
        attributes: list[tuple[dict, str, Any]],
        as_rows: Callable[[Any], RowShardedTensor],
        row_wise: tuple[type, ...],
        given: Iterable[Any] = (),
    ) -> None:
        super().__init__()
        self.is_rank_local, self.model, self.gives_shares = is_rank_local, model, False
        for x in given:
            if isinstance(x, RowShardedTensor):
                self.layouts.update((rows.total, rows) for rows in (*x.rows.ends[::-1], x.rows))
        self._attributes, self._row_wise = attributes, row_wise
        self._in_hooks, self._hooked = 0, list[weakref.ref[RowShardedTensor]]()
        self._for_rows: dict[int, tuple[Tensor, Tensor]] = {}
        self._graphs = [each for each in model.modules() if isinstance(each, fx.GraphModule)]
        parameters = list(model.parameters())
        self._stand_ins: dict[int, Tensor] = {
            id(p): as_rows(p) for p in parameters if isinstance(p, ShardedParameter)
        }
        if torch.is_grad_enabled():
            self._share([p for p in parameters if type(p) is nn.Parameter and p.requires_grad])

    def _share(self, parameters: list[Any]) -> None:
        """Let them pass one step of the backward together, so that one all-reduce serves all."""
        if not parameters:
            return
        _check_that_checkpoints_are_seen()
        for_rows = convert(parameters, PLAIN, SHARE)
        self._for_rows = {id(p): (p, ours) for p, ours in zip(parameters, for_rows, strict=True)}
        # An autograd.Function that we do not see gives a parameter its whole gradient. After a
        # rank-local loss that is not what it needs, so then the model's code gets a whole tensor.
        if self.is_rank_local or is_wrapped(parameters[0]):
            for p, whole in zip(parameters, convert(parameters, PLAIN, WHOLE), strict=True):
                as_whole(whole).stands_for = p  # type: ignore[attr-defined]
                self._stand_ins[id(p)] = whole
                self._for_rows[id(whole)] = self._for_rows[id(p)]

    def for_rows(self, parameter: Tensor) -> Tensor | None:
        """With torch functions off."""
        if (found := self._for_rows.get(id(parameter))) is None:
            return None
        return found[1] if found[0].data_ptr() == found[1].data_ptr() else None  # `.data` was set

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Not collective. It may be entered again, also from within itself."""
        outside = [(holder, key, holder[key]) for holder, key, _ in self._attributes]
        for holder, key, value in self._attributes:
            holder[key] = value
        graphs = [module for module in self._graphs if "forward" not in vars(module)]
        for module in graphs:
            vars(module)["forward"] = functools.partial(forward_of_graph, module)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(_compat.replacing_parameters(self.model, self._stand_ins))
                stack.enter_context(_compat.intercepting(_repeatable, call_script))
                stack.enter_context(declaring_functions(self._row_wise))
                stack.enter_context(_compat.replaying_views())
                stack.enter_context(_compat.with_torch_function())
                stack.enter_context(running(self))
                stack.enter_context(_compat.running_eagerly())  # for compiled parts
                stack.enter_context(naming_unseen_code())
                if not any(mode is self for mode in _compat.function_modes()):
                    stack.enter_context(self)
                yield
        finally:
            self.settle_new_tensors()
            for module in graphs:
                del vars(module)["forward"]
            for (holder, key, value), (*_, inside) in zip(outside, self._attributes, strict=True):
                if holder.get(key) is inside:  # else the model has assigned to it
                    holder[key] = value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_function__(func, types, args, kwargs)
        if self._in_hooks:
            self._hooked += map(weakref.ref, splits_in(results))
        return results

    @contextlib.contextmanager
    def watching_hooks(self, as_plain_rows: Callable[[RowShardedTensor], Tensor]) -> Iterator[None]:
        """What forward hooks get or make, and may keep, is afterwards this rank's plain rows."""

        def twin(x: Tensor) -> Tensor:
            if not isinstance(x, RowShardedTensor):
                return x
            same = split(x.settled().own, x.rows, x.axis)
            same.graph = x.graph
            return same.settled()

        def passed_on(given: tuple, count: int) -> Any:
            """Hooks get tensors of their own, so that the model's stay what they are."""
            self._in_hooks = 0
            twins = map_tensors(twin, given if len(given) == 2 else given[2])
            self._in_hooks = count
            return twins

        def begin(_: nn.Module, *given: Any) -> Any:
            twins = passed_on(given, self._in_hooks + 1)
            self._hooked += map(weakref.ref, splits_in(twins, given[:2] if len(given) > 2 else ()))
            return twins

        def end(_: nn.Module, *given: Any) -> Any:
            return passed_on(given, self._in_hooks - 1)

        with contextlib.ExitStack() as handles:
            for layer in filter(_compat.has_forward_hooks, list(self.model.modules())[1:]):
                for register in layer.register_forward_pre_hook, layer.register_forward_hook:
                    handles.enter_context(register(begin, prepend=True, with_kwargs=True))
                    handles.enter_context(register(end, with_kwargs=True))
            yield
        with torch.enable_grad():
            for x in {id(x): x for ref in self._hooked if (x := ref()) is not None}.values():
                _compat.swap_contents(x, as_plain_rows(x).as_subclass(Tensor))


@own_rule("as a model's code")
def _for_a_message(is_on_plain_rows: bool) -> contextlib.AbstractContextManager:
    """The scope of `dist_message`'s function: that of the running model, or one of its own."""
    scope: Any = level.call
    if scope is None or is_on_plain_rows:
        scope = Scope(_NO_MODEL, False, [], Tables([]), scope._row_wise if scope else ())
        scope.gives_shares = is_on_plain_rows
    return scope.entered()


def _repeatable(function: Callable) -> Callable:
    """For an activation checkpoint, which calls the function again during the backward."""
    if not in_model_code():
        return function
    scope: Any = level.call

    def again(*args: Any, **kwargs: Any) -> Any:
        with scope.entered():
            return function(*args, **kwargs)

    return again


@functools.cache
def _check_that_checkpoints_are_seen() -> None:
    """That takes private names of torch's, which a release may leave in place and stop using."""
    repeats: list[Callable] = []

    def counted(function: Callable) -> Callable:
        return lambda *args, **kwargs: repeats.append(function) or function(*args, **kwargs)  # type: ignore[func-returns-value]

    def step(reentrant: bool) -> None:
        x = torch.zeros(1, device="cpu", requires_grad=True)
        checkpoint(torch.sin, x, use_reentrant=reentrant, preserve_rng_state=False).backward()

    # On a thread of its own, since the caller may be inside a checkpoint or a compiled function.
    with _compat.intercepting(counted, call_script), ThreadPoolExecutor(1) as thread:
        list(thread.map(step, [True, False]))
    if len(repeats) != 3:  # a reentrant one's first run counts too
        raise RuntimeError(
            "gs.parallelize must see what an activation checkpoint repeats, but on torch "
            f"{torch.__version__} it does not; install a torch that gnnscatter admits"
        )
