"""Whole values in a rank-local program: the results of `mean_loss`, of `unshard` and of a pooling.

There a plain tensor gets a share of its gradient from each rank. These types keep that so when such
a value is differentiated itself, or has a penalty added to it. They only mark tensors that need a
gradient, and torch.compile and torch.func see through them.
"""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling

from .._backward import on_this_thread
from .._compat import (
    current_backward,
    is_forward_grad_enabled,
    let_graphs_take_subclasses,
    opaque,
    skip_frame,
    weighted_l1_loss,
    without_subclasses,
)
from .._gradients import adopt_below, check_equal, counted_once, note_shares, shared_again
from .._job import AT_INIT, current_job
from .._torchlib import Call
from ._tensor import DistTensor, HeldByAll, RowShardedTensor, WholeTensor
from ._trees import map_tensors, tensors_in, written_by

_ROOT = "whole loss"
_LOCAL_TERM = (
    "what is added to a whole loss must be equal on all ranks, as a penalty on the parameters is, "
    "but this differs between them; pass its unreduced entries through gs.mean_loss, or for a sum "
    "write gs.count_once(gs.comm.all_reduce(term))"
)
_LOCAL_ROOT = (
    "a loss that is computed from a whole value must be equal on all ranks, but this one differs "
    "between them, so it has a rank's own rows in it; pass its unreduced entries to gs.mean_loss, "
    "or for their sum write gs.count_once(gs.comm.all_reduce(term))"
)
_AS_THEY_ARE = ("grad", "_grad", "_base")
_IN_PLACE = frozenset(
    method
    for name in dir(Tensor)
    if callable(method := getattr(Tensor, name)) and written_by(method, (name,), {}) is name
)


class RankLocalWhole(HeldByAll):
    """All ranks of the axis `over` hold it. Its history expects the whole gradient on each of them
    if it is `counted`, and else a share."""

    # Read from the type, since torch.compile cannot follow them on an instance.
    over: ClassVar[str]
    counted: ClassVar[bool]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if RowShardedTensor in types or WholeTensor in types:
            return DistTensor.dispatch(func, args, kwargs)
        if (
            func is Tensor.backward
            or func is torch.autograd.backward
            or func is torch.autograd.grad
        ):
            return _differentiate(func, args, kwargs)
        if (loss := weighted_l1_loss(func, args, kwargs)) is not None:
            return loss
        with without_subclasses():
            return _computed(func, args, kwargs)

    @property
    def local(self) -> Tensor:
        return as_shares(self)

    def backward(self, *args: Any, **kwargs: Any) -> None:  # torch 2.11 cannot compile Tensor's
        _backward(self, *args, **kwargs)

    def full(self) -> Tensor:
        return self.plain()

    def plain(self) -> Tensor:
        with without_subclasses():
            return self.view_as(self)


skip_frame(RankLocalWhole.__torch_function__.__func__, callees=True)  # type: ignore[attr-defined]


class _GraphShares(RankLocalWhole):
    over, counted = "graph", False


class _DataShares(RankLocalWhole):
    over, counted = "data", False


class _WorldShares(RankLocalWhole):
    over, counted = "world", False


class _GraphLoss(RankLocalWhole):
    over, counted = "graph", True


class _DataLoss(RankLocalWhole):
    over, counted = "data", True


class _WorldLoss(RankLocalWhole):
    over, counted = "world", True


_SHARES = {"graph": _GraphShares, "data": _DataShares, "world": _WorldShares}
_LOSSES = {"graph": _GraphLoss, "data": _DataLoss, "world": _WorldLoss}
AT_INIT.append(lambda _, cleanup: let_graphs_take_subclasses(cleanup))


def rank_local_whole(y: Tensor, over: str, counted: bool) -> Tensor:
    """Make a new plain tensor, which all ranks of an axis hold, say so."""
    if type(y) is not Tensor or not (y.requires_grad or _will_get_a_history(y)):
        return y
    kind = _LOSSES[over] if counted else _SHARES[over]
    if is_dynamo_compiling():
        return y.as_subclass(kind)
    y.__class__ = kind
    return y


def _will_get_a_history(y: Tensor) -> bool:
    """As a result of an autograd.Function's forward does."""
    if is_dynamo_compiling() or is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return y.is_floating_point()


def as_shares(x: Tensor) -> Tensor:
    """Not collective. As a plain tensor, to which each rank gives a share of the gradient."""
    if not isinstance(x, RankLocalWhole):
        return x
    if type(x).counted and current_job().world.size > 1:
        return shared_again(Call("mean_loss", type(x).over), x.plain())
    return x.plain()


def _once(x: Tensor, over: str, problem: str, name: str) -> Tensor:
    """Collective. A plain tensor that gets its whole gradient, for one that must be whole."""
    x = x.plain() if isinstance(x, RankLocalWhole) else x
    if current_job().world.size == 1:
        return x
    check_equal(Call(name, over), x.detach(), over, problem)
    once = counted_once(Call(name, over), x)
    if not is_dynamo_compiling():
        adopt_below(once)  # such as a loss's learned weight, which no wrapper may have
    return once


def _computed(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    operands = tensors_in((args, kwargs))
    marked = [x for x in operands if isinstance(x, RankLocalWhole)]
    if not marked or (not is_dynamo_compiling() and _getter_of(func) in _AS_THEY_ARE):
        return func(*args, **kwargs)
    over = (
        type(marked[0]).over
        if all([type(x).over == type(marked[0]).over for x in marked])
        else "world"
    )
    counted, target = any([type(x).counted for x in marked]), None
    others = [x for x in operands if not (isinstance(x, RankLocalWhole) and type(x).counted)]
    if counted and others and torch.is_grad_enabled():
        target = _written(func, args, kwargs)
        if isinstance(target, RankLocalWhole):
            counted = type(target).counted
        elif any([x.dim() > 0 for x in others]):  # perhaps this rank's own rows
            counted = False

        def prepared(x: Tensor) -> Tensor:
            is_counted = isinstance(x, RankLocalWhole) and type(x).counted
            if not counted:
                return as_shares(x) if is_counted else x
            if is_counted or not x.requires_grad:
                return x
            if x is target:
                return x.copy_(_once(x.clone(), over, _LOCAL_TERM, _ROOT))
            return _once(x, over, _LOCAL_TERM, _ROOT)

        args, kwargs = map_tensors(prepared, (args, kwargs))
    elif torch.is_grad_enabled():
        target = _written(func, args, kwargs)
    results = func(*args, **kwargs)
    if isinstance(target, Tensor) and not is_dynamo_compiling():  # also where the result is dropped
        rank_local_whole(target, over, counted)

    def result(y: Tensor) -> Tensor:
        if not is_dynamo_compiling() and any(y is x for x in operands):
            return y
        return rank_local_whole(y, over, counted)

    return map_tensors(result, results)


def _written(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if is_dynamo_compiling():  # which cannot read a function's name
        return args[0] if func in _IN_PLACE else None
    return written_by(func, args, kwargs)


def _getter_of(func: Any) -> str | None:
    return getattr(getattr(func, "__self__", None), "__name__", None)


@opaque
def _backward(y: Tensor, *args: Any, **kwargs: Any) -> None:
    Tensor.backward(y, *args, **kwargs)


@opaque
def _differentiate(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Collective. In a backward within a backward, the given gradients are shares already."""
    nested = current_backward() != -1
    over = next((type(y).over for y in tensors_in(args[0]) if isinstance(y, RankLocalWhole)), "")

    def root(y: Tensor) -> Tensor:
        if not isinstance(y, RankLocalWhole):  # such as a penalty, beside a whole loss
            return y if nested or y.dim() or not over else _once(y, over, _LOCAL_TERM, _ROOT)
        if not (type(y).counted or nested):
            return _once(y, type(y).over, _LOCAL_ROOT, _ROOT)
        # Not a view: after `torch.func.vjp` has returned, that would have no history.
        marks.callback(setattr, y, "__class__", kind := type(y))
        y.__class__ = Tensor  # type: ignore[assignment]
        if not nested:
            note_shares(y, kind.over, tensors_in(args[1]) if func is torch.autograd.grad else ())
        return y

    def plain(x: Tensor) -> Any:
        return x.plain() if isinstance(x, RankLocalWhole) else x

    def edge(x: Tensor) -> Any:
        with without_subclasses():
            return get_gradient_edge(x) if isinstance(x, RankLocalWhole) else x

    with on_this_thread(), contextlib.ExitStack() as marks:
        with torch.enable_grad():
            kwargs = {k: map_tensors(edge if k == "inputs" else plain, kwargs[k]) for k in kwargs}
            inputs, outputs = map_tensors(edge, args[1:]), map_tensors(root, args[0])
        return func(outputs, *inputs, **kwargs)
