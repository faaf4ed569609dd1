"""A dense layer over many rows, whose large results come from the recycled outputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernels import kernels_for
from .._torchlib import is_direct
from ..tensor import DistTensor

_FEW_ROWS, _NARROW = 4096, 16


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from .._kernels.cpu import dense  # Numba is slow to import

        # Only what F.linear saves: else ranks on the two paths would differ in what they recompute.
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        out = kernels_for(x.device).empty((*x.shape[:-1], len(weight)), x.dtype, x.device)
        dense(out.flatten(0, -2), x.flatten(0, -2), weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            linear(grad, weight.T) if for_x else None,
            outer_sum(rows, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. BLAS is several times slower if the right operand is the very narrow one."""
    if b.shape[1] < min(a.shape[1], _NARROW):
        return outer_sum(b, a).T
    if torch.is_grad_enabled() or not (_is_plain_call(a, b) and a.is_cpu and len(a) >= _FEW_ROWS):
        return a.T @ b
    from .._kernels import cpu

    return cpu.outer_sum(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, faster on a CPU for many narrow rows. Not collective."""
    if _is_plain_call(x, weight, bias) and x.is_cpu and x.shape[:-1].numel() >= _FEW_ROWS:
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def add_linear_(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`y + linear(x, weight)`, in the memory of `y` where that is possible. Not collective."""
    if _is_plain_call(y, x, weight) and y.dim() == x.dim() == 2:
        return _AddProduct.apply(y, x, weight)
    return linear(x, weight) + y


def _is_plain_call(x: Tensor, *others: Tensor | None) -> bool:
    return (
        not any(isinstance(t, DistTensor) for t in (x, *others))
        and is_direct(x, *others)
        and not torch.is_autocast_enabled(x.device.type)
    )


class _AddProduct(torch.autograd.Function):
    """`y += x W^T` with no temporary, and with the input's gradient in recycled memory."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.mark_dirty(y)
        ctx.save_for_backward(x, weight)
        return y.addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, for_x, for_weight = ctx.needs_input_grad
        return (
            grad,
            linear(grad, weight.T) if for_x else None,
            outer_sum(grad, x) if for_weight else None,
        )
