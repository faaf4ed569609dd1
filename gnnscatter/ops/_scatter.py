"""Scatter's reductions, on checked rows that lie along dimension 0."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._control import operation
from .._engine import PLAIN, Epilogue, Gather, Plan
from .._kernels import ACCUMULATOR
from ._rows import per_row


def start_scatter(op: str, src: Tensor, plan: Plan, reduce: Any) -> Callable[[], Tensor]:
    """Collective. Send this rank's partial results; the function returned gives its rows."""
    gather = plan._gather
    if reduce == "sum":
        return gather.start(op, src, True)
    if reduce == "mean":
        counts = plan._divisor(op, src.dtype)
        if src.is_floating_point():
            return gather.start(op, src, True, Epilogue(divisor=counts))
        sums = gather.start(op, src, True)
        return lambda: sums() // per_row(counts, src)
    if not (src.requires_grad and torch.is_grad_enabled()):
        return gather.start(op, src, True, Epilogue(reduce))
    extremes = gather.start(f"{op} (with a gradient)", src.detach(), True, Epilogue(reduce))
    origin = gather.job.graph.calls
    return lambda: _Extreme.apply(src, extremes(), gather, origin)


class _Extreme(torch.autograd.Function):
    """Gives finished maxima or minima their derivative."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, y: Tensor, gather: Gather, origin: int) -> Tensor:
        ctx.gather, ctx.origin = gather, origin
        ctx.save_for_backward(src, y)
        return y.clone()  # which the caller may change in place

    @staticmethod
    @operation("dist_scatter.backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def apply(rows: Tensor, transposed: bool) -> Tensor:
            return ctx.gather.apply("dist_scatter.backward", rows, transposed, PLAIN, ctx.origin)

        src, y = ctx.saved_tensors
        with torch.no_grad():
            chosen = apply(y, False)
            tied = (src == chosen) | (src.isnan() & chosen.isnan())
            del chosen
            ties = apply(tied.to(ACCUMULATOR[src.dtype]), True).clamp_(min=1)
        shares = apply((grad / ties).to(grad.dtype), False)
        return torch.where(tied, shares, 0), None, None, None
