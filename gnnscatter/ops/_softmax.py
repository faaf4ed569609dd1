"""Softmax over the entries of an index that name the same row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._control import operation
from .._engine import PLAIN, Epilogue, Gather, Plan
from .._job import current_job
from .._kernels import ACCUMULATOR, kernels_for
from ..partition import Partition
from ._indexed import planned_entries
from ._rows import Rows, per_row, rewrap, rows_back, rows_first

_OP = "dist_softmax"


@operation(_OP)
def dist_softmax(
    src: Rows,
    index: Tensor | Plan,
    dim_size: int | Partition | None = None,
    *,
    dim: int = 0,
    out_of_range: str = "raise",
) -> Rows:
    """`y[i] = exp(src[i]) / sum(exp(src[j]) for index[j] == index[i])`, over all ranks' entries.

    Collective over the graph group. Each group is shifted by its own maximum, so no logit is too
    large. Padding gives 0, and so does -inf, even if its whole group is -inf. NaN spreads over its
    group.

    Args:
        src: a row per entry of this rank's index, `[E, ...]`, or `[B, E, ...]` with `dim=1`.
        index: global group numbers, `[E]`, or `[B, E]` with `dim=1`, or a `Plan`; -1 is padding.
        dim_size: the global number of groups, or their `Partition`. A plan knows it.
        out_of_range: "raise" or "ignore", for an index that is a tensor.

    Returns:
        Rows of the same shape, kind and dtype as `src`.

    Example:
        >>> attention = gs.dist_softmax(scores, graph.dst)  # sums to 1 over each node's edges
    """
    rows, dim, plan = planned_entries(src, index, dim_size, dim, out_of_range)
    if not rows.is_floating_point():
        current_job().graph.refuse(
            TypeError(f"src must be floating point, but is {rows.dtype}; use .float()")
        )
    wide = rows_first(rows, dim, plan._samples).to(ACCUMULATOR[rows.dtype])
    y = softmax(wide, plan._gather).to(rows.dtype)
    return rewrap(src, rows_back(y, dim, plan._samples, plan.shape[-1]), plan._entries, dim)


def softmax(src: Tensor, groups: Gather) -> Tensor:
    """Collective. `src` has an accumulator's type, and its entries lie along dimension 0."""
    grad = src.requires_grad and torch.is_grad_enabled()
    return _Softmax.apply(src, groups, f"{_OP} (with a gradient)" if grad else _OP)


class _Softmax(torch.autograd.Function):
    """Keeps only its result, and works in place: each direction holds one more tensor at most."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, groups: Gather, op: str) -> Tensor:
        peaks = groups.apply(op, src, True, Epilogue("max"))
        ctx.groups, ctx.origin = groups, groups.job.graph.calls
        y = groups.apply(op, peaks.clamp_(min=torch.finfo(src.dtype).min), False)
        torch.sub(src, y, out=y).exp_()
        # The peak contributes 1, so only a group that is all -inf sums to less.
        y /= groups.apply(op, groups.apply(op, y, True).clamp_(min=1), False)
        if groups.padding:
            y.masked_fill_(per_row(groups.slots < 0, y), 0)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @operation(f"{_OP}.backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        def apply(rows: Tensor, transposed: bool) -> Tensor:
            return ctx.groups.apply(f"{_OP}.backward", rows, transposed, PLAIN, ctx.origin)

        (y,) = ctx.saved_tensors
        empty = kernels_for(y.device).empty
        means = apply(empty(y.shape, y.dtype, y.device).copy_(grad).mul_(y), True)
        return apply(-means, False).add_(grad).mul_(y), None, None
