"""Rules for differentiating inside the model, as a potential does for its forces.

Outside, the ranks' gradients of a whole tensor are shares that add up to it. So a whole result is
differentiated with a share of its gradient, and the shares that reach a whole input are summed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._compat import tree_map_only, without_torch_function
from ..._engine import counted_right, leaves_below
from ..._job import current_job
from ...comm import all_reduce
from ...ops import recomputing
from .._tensor import (
    ALWAYS,
    RowShardedTensor,
    current_mode,
    on_mesh,
    refuse,
    rows_of,
    rule,
    shape_of,
    split,
    whole,
)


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
    # The inputs must be the tensors themselves, which their local aliases are not.
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        seeds = _seeds(outputs, grad_outputs)
        with without_torch_function(), counted_right():
            shares = func(outputs, inputs, seeds, **options)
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
        if not recomputing():
            refuse("backward on rows that a parallelized model has kept")
        # A reentrant checkpoint, on its recomputed results.
        with torch.enable_grad():
            outputs = tree_map_only(RowShardedTensor, lambda x: x.local, outputs)
        return func(outputs, *args, **options) or NotImplemented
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
        for x, grad in zip(leaves, grads, strict=True):
            if grad is not None:
                grad = grad.local if isinstance(grad, RowShardedTensor) else grad
                x.grad = grad.clone() if x.grad is None else x.grad + grad
    return NotImplemented


def _leaves(outputs: tuple) -> list[Tensor]:
    """Those that the model can see: a plain leaf below a split tensor is a caller's own rows."""
    with without_torch_function():
        found = {id(x): x for y in outputs if y.grad_fn for x in leaves_below(y.grad_fn)}.values()
    return [
        x
        for x in found
        if isinstance(x, RowShardedTensor | torch.nn.Parameter) and not hasattr(x, "row_ids")
    ]


@rule("grad")
def _gradient_so_far(func: Any, x: RowShardedTensor) -> Tensor | None:
    with without_torch_function():
        grad = x.grad
    return grad if grad is None or current_mode() is None else split(grad, x.rows, x.axis)


@rule("set grad")
def _set_gradient(func: Any, x: Any, grad: Tensor | None) -> None:
    if grad is not None:
        grad = rows_of(grad, x.rows, x.axis) if isinstance(x, RowShardedTensor) else whole(grad)
    with without_torch_function():
        x.grad = grad


@rule("untyped_storage")
def _storage(func: Any, x: RowShardedTensor) -> Any:
    """A reversible layer frees its input, and puts it back by `set_` in its backward."""
    with without_torch_function():
        return _Storage(func(x))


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
    rows = rows_of(source, x.rows, x.axis)
    with without_torch_function():
        if x.untyped_storage().nbytes():
            refuse("set_ of a tensor that still has its memory")
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        x.untyped_storage().resize_(
            int(x.storage_offset() + last + 1) * x.itemsize * bool(x.numel())
        )
        x.data.copy_(rows)  # other aliases of that memory get the values too
    return x
