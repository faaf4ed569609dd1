"""Being inside a parallelized model: in its call, and whenever a backward runs its code again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from .. import _compat
from .._compat import CHECKPOINT_OPTIONS, tree_map_only
from .._parallel import ShardedParameter
from ._function import apply_to_rows, as_kind, kind_of
from ._row_wise import on_local_rows
from ._script import interpret
from ._tensor import (
    Count,
    RowShardedTensor,
    Splitting,
    in_model_code,
    refuse,
    refusing_unseen_code,
    ruling,
    splits_in,
    standing_for,
)


class Scope(Splitting):
    """One call of a model.

    Args:
        stand_ins: `(dict, key, value)` for each attribute that looks otherwise from inside.
        as_rows: gives a ShardedParameter as a tensor of all ranks' rows. Collective.
        row_wise: the autograd.Functions that the user has declared so.
    """

    def __init__(
        self,
        stand_ins: list[tuple[dict, str, Any]],
        as_rows: Callable[[Any], RowShardedTensor],
        row_wise: tuple[type, ...],
    ) -> None:
        super().__init__(as_rows)
        self._stand_ins, self.row_wise = stand_ins, row_wise

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Not collective. It may be entered again, also from within itself."""
        outside = [(holder, key, holder[key]) for holder, key, _ in self._stand_ins]
        for holder, key, value in self._stand_ins:
            holder[key] = value
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(_compat.intercepting(_apply, _begin_checkpoint, _call_script))
                stack.enter_context(_compat.replaying_views())
                stack.enter_context(_compat.with_torch_function())
                stack.enter_context(ruling(False))
                stack.enter_context(_compat.running_eagerly())  # for compiled parts
                stack.enter_context(refusing_unseen_code())
                if not any(mode is self for mode in _compat.function_modes()):
                    stack.enter_context(self)
                yield
        finally:
            for (holder, key, value), (*_, inside) in zip(outside, self._stand_ins, strict=True):
                if holder.get(key) is inside:  # else the model has assigned to it
                    holder[key] = value

    def repeatable(self, function: Callable, args: tuple) -> Callable:
        """`function`, to be run in this scope on what autograd has saved: `_unsplit(args)`."""
        kinds = [kind_of(x) for x in args]

        def again(*saved: Any, **options: Any) -> Any:
            with self.entered():
                return function(*map(as_kind, saved, kinds), **options)

        return again


def _unsplit(values: Sequence) -> tuple:
    """For autograd, which needs memory, and does not look into containers."""
    return tuple(x.local if isinstance(x, RowShardedTensor) else x for x in values)


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of each `autograd.Function.apply`."""
    scope: Any = in_model_code()
    if scope is None or not issubclass(kind, torch.autograd.Function):
        return _compat.apply_function(kind, *args, **kwargs)
    if kind is CheckpointFunction:
        return _reentrant_checkpoint(scope, *args)
    if kind.__module__.startswith("torch."):
        if kind is not _compat.CHECKPOINT_INPUTS and splits_in(args):
            return _marker(kind, args)
        return _compat.apply_function(kind, *args, **kwargs)
    args, kwargs = tree_map_only(ShardedParameter, scope.as_rows, (args, kwargs))
    if issubclass(kind, scope.row_wise):
        return on_local_rows(kind.__name__, kind.apply, args, kwargs)
    return apply_to_rows(kind, scope, args, kwargs)


def _reentrant_checkpoint(scope: Scope, function: Callable, option: bool, *args: Any) -> Any:
    again, kinds = scope.repeatable(function, args), list[Any]()

    def on_own_rows(*saved: Any) -> Any:
        results = again(*saved)
        several = results if isinstance(results, tuple) else (results,)
        kinds[:] = map(kind_of, several)
        # Autograd forbids changing a result in place if it is a view, as all local rows are.
        plain = tuple(
            y.detach() if kind and not torch.is_grad_enabled() else y
            for y, kind in zip(_unsplit(several), kinds, strict=True)
        )
        return plain if several is results else plain[0]

    results = _compat.apply_function(CheckpointFunction, on_own_rows, option, *_unsplit(args))
    if isinstance(results, tuple):
        return tuple(map(as_kind, results, kinds))
    return as_kind(results, kinds[0])


def _marker(kind: Any, args: tuple) -> tuple:
    """One of torch's own that passes its tensors on, to learn when their backward runs."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    results = _compat.apply_function(kind, *_unsplit(args))
    if not isinstance(results, tuple) or len(results) != len(tensors):
        refuse(f"the autograd.Function {kind.__name__}")
    marked = []
    for x, y in zip(tensors, results, strict=True):
        if isinstance(x, RowShardedTensor):
            if y.untyped_storage() is not x.local.untyped_storage():
                refuse(f"the autograd.Function {kind.__name__}")
            y = standing_for(y, x.rows, x.axis)  # torch puts its hooks on this very `grad_fn`
            y.graph = x.graph
        marked.append(y)
    return tuple(marked)


def _begin_checkpoint(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    if (scope := in_model_code()) is not None:
        function = scope.repeatable(function, args[CHECKPOINT_OPTIONS:])  # type: ignore[attr-defined]
        args = _unsplit(args)
    return _compat.begin_checkpoint(function, *args, **kwargs)


def _call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (scope := in_model_code()) is not None:
        args, kwargs = tree_map_only(ShardedParameter, scope.as_rows, (args, kwargs))
        leaves = _compat.tree_leaves((args, kwargs))
        if splits_in(leaves) or any(isinstance(leaf, Count) for leaf in leaves):
            return interpret(script, args, kwargs)
    return _compat.call_script(script, *args, **kwargs)
