"""The derivative of a linear map."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._control import operation
from .._kernels import ACCUMULATOR
from ._stages import PLAIN, Copy, Epilogue


class Differentiable:
    def apply(
        self: Any, op: str, x: Tensor, transposed: bool, finish: Epilogue = PLAIN, origin: int = 0
    ) -> Tensor:
        grad = x.requires_grad and torch.is_grad_enabled()
        y = self.run(op, x, transposed, finish, origin, grad)
        if grad or (finish.bias is not None and finish.bias.requires_grad):
            return _attach(
                x, finish.bias, (y, self, op, transposed, finish.divisor, self.job.graph.calls)
            )
        return y

    def start(
        self: Any, op: str, x: Tensor, transposed: bool, finish: Epilogue = PLAIN, origin: int = 0
    ) -> Callable[[], Tensor]:
        grad = x.requires_grad and torch.is_grad_enabled()
        end = self.begin(op, x, transposed, finish, origin, grad)
        call = self, op, transposed, finish.divisor, self.job.graph.calls
        return (lambda: _attach(x, None, (end(), *call))) if grad else end


class _Adjoint(torch.autograd.Function):
    """Gives a finished result its derivative: the transposed map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: tuple) -> Tensor:
        ctx.call = call[1:]
        return call[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_x, for_bias, _ = ctx.needs_input_grad
        grad_x = _backward_of(ctx.call[1])(grad, *ctx.call) if for_x else None
        return grad_x, grad.sum(0, dtype=ACCUMULATOR[grad.dtype]) if for_bias else None, None


_attach = _Adjoint.apply


@functools.cache
def _backward_of(op: str) -> Callable[..., Tensor]:
    name = op.removesuffix(".backward") + ".backward"

    @operation(name)
    def backward(
        grad: Tensor, operator: Any, _: str, transposed: bool, by: Tensor | None, origin: int
    ) -> Tensor:
        if by is None:
            return operator.apply(name, grad, not transposed, PLAIN, origin)
        shares = grad / by.view(-1, *[1] * (grad.dim() - 1))
        if isinstance(
            operator.stage(not transposed, grad.dtype), Copy
        ):  # nothing is summed: round at once
            shares = shares.to(grad.dtype)
        return operator.apply(name, shares, not transposed, PLAIN, origin).to(grad.dtype)

    return backward
