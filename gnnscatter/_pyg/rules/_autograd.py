"""Rules for differentiating inside the model, as a potential does for its forces.

Outside, the ranks' gradients of a whole tensor are shares that add up to it. So a whole result is
differentiated with a share of its gradient, and the shares that reach a whole input are summed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._compat import without_torch_function
from ..._engine import counted_right, leaves_below
from ..._job import current_job
from ...comm import all_reduce
from .._tensor import (
    ALWAYS,
    RowShardedTensor,
    current_mode,
    locals_in,
    on_mesh,
    refuse,
    rows_of,
    rule,
    shape_of,
    split,
    standing_for,
    whole,
)

# The layout and the axis of the local rows of each split tensor that the model has made a leaf.
_split_leaves = WeakIdKeyDictionary()


@rule("requires_grad_")
@rule("set requires_grad")
def _make_leaf(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    result = func(x.local, *args, **kwargs)
    if x.local.requires_grad and x.local.is_leaf:
        _split_leaves[x.local] = x.rows, x.axis
    return None if result is None else x


def _as_tuple(tensors: Any) -> tuple:
    return (tensors,) if tensors is None or isinstance(tensors, Tensor) else tuple(tensors)


def _seeds(outputs: tuple, given: Any) -> list[Tensor]:
    """Collective. This rank's part of the gradient of each output."""
    seeds = []
    for y, grad in zip(
        outputs, [None] * len(outputs) if given is None else _as_tuple(given), strict=True
    ):
        if grad is None:
            if shape_of(y).numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            grad = torch.ones_like(y)
        if isinstance(y, RowShardedTensor):
            seeds.append(rows_of(grad, y.rows, y.axis))
        else:
            seeds.append(whole(grad) / current_job().graph.size)
    return seeds


@rule("autograd.grad", ALWAYS)
def _grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple:
    if options.get("is_grads_batched"):
        refuse("autograd.grad with is_grads_batched")
    outputs, inputs = _as_tuple(outputs), _as_tuple(inputs)
    if not all(isinstance(x, Tensor) for x in (*outputs, *inputs)):
        refuse("autograd.grad with a GradientEdge")
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        seeds = _seeds(outputs, grad_outputs)
        with without_torch_function(), counted_right():
            shares = func(*locals_in((outputs, inputs)), seeds, **options)
        return tuple(map(_gradient, inputs, shares))


def _gradient(x: Tensor, share: Tensor | None) -> Tensor | None:
    if share is None:
        return None
    return (
        split(share, x.rows, x.axis)
        if isinstance(x, RowShardedTensor)
        else on_mesh(all_reduce, share)
    )


@rule("backward", ALWAYS)
def _backward(func: Any, outputs: Any, *args: Any, **options: Any) -> Any:
    """For an explainer, which trains its masks. Each `.grad` then is the full gradient."""
    if (mode := current_mode()) is None:
        refuse("backward on rows that a parallelized model has kept")
    if not mode.may_train or args or any(options.get(name) for name in ("inputs", "create_graph")):
        refuse("backward (autograd.grad is exact)")
    outputs, given = _as_tuple(outputs), options.get("gradient", options.get("grad_tensors"))
    leaves = _leaves(outputs)
    grads = _grad(
        torch.autograd.grad,
        outputs,
        leaves,
        given,
        retain_graph=options.get("retain_graph"),
        allow_unused=True,
    )
    with torch.no_grad(), without_torch_function():
        for x, grad in zip(*locals_in((leaves, grads)), strict=True):
            if grad is not None:
                x.grad = grad.clone() if x.grad is None else x.grad + grad
    return NotImplemented


def _leaves(outputs: tuple) -> list[Tensor]:
    """Those that the model can see: a plain leaf below a split tensor is a caller's own rows."""
    with without_torch_function():
        nodes = [y.grad_fn for y in locals_in(outputs) if y.grad_fn]
    return [
        standing_for(x, *_split_leaves[x]) if x in _split_leaves else x
        for x in {id(x): x for node in nodes for x in leaves_below(node)}.values()
        if x in _split_leaves or (isinstance(x, torch.nn.Parameter) and not hasattr(x, "row_ids"))
    ]


@rule("grad")
def _gradient_so_far(func: Any, x: RowShardedTensor) -> Tensor | None:
    grad = x.local.grad
    return grad if grad is None or current_mode() is None else split(grad, x.rows, x.axis)


@rule("set grad")
def _set_gradient(func: Any, x: Any, grad: Tensor | None) -> None:
    if grad is not None:
        grad = rows_of(grad, x.rows, x.axis) if isinstance(x, RowShardedTensor) else whole(grad)
    with without_torch_function():
        locals_in(x).grad = grad


@rule("untyped_storage")
def _storage(func: Any, x: RowShardedTensor) -> Any:
    """A reversible layer frees its input, and puts it back by `set_` in its backward."""
    return _Storage(func(x.local))


class _Storage:
    """Of this rank's rows. It can only be freed, since `set_` finds its size again."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def resize_(self, size: int) -> _Storage:
        if not size:
            self._storage.resize_(0)
        return self

    def __getattr__(self, name: str) -> Any:
        refuse(f"{name} of a tensor's storage")


@rule("set_")
def _refill(func: Any, x: Any, source: Tensor) -> Tensor:
    if not isinstance(x, RowShardedTensor) or not isinstance(source, Tensor):
        refuse("set_ with these arguments")
    rows, own = rows_of(source, x.rows, x.axis), x.local
    if own.untyped_storage().nbytes():
        refuse("set_ of a tensor that still has its memory")
    last = sum((size - 1) * step for size, step in zip(own.shape, own.stride(), strict=True))
    own.untyped_storage().resize_(
        int(own.storage_offset() + last + 1) * own.itemsize * bool(own.numel())
    )
    own.data.copy_(rows)  # other aliases of that memory get the values too
    return x
