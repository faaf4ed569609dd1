"""Gather and scatter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_count, check_index, check_partition, check_rows
from .._operator import PLAIN, Finish
from .._routing import Gather
from ..control import INPUT_ERRORS, Group, header, operation
from ..kernels import ACCUMULATOR
from ..mesh import _mesh
from ..partition import Partition
from ..plan import _OUT_OF_RANGE, Plan
from ..tensor import DistTensor
from ._rows import REDUCTIONS, Rows, per_row, rewrap, rows_back, rows_first, summable, unwrap


@operation("dist_gather")
def dist_gather(
    x: Rows, index: Tensor | Plan, *, dim: int = 0, out_of_range: str = "raise"
) -> Rows:
    """`y[i] = x[index[i]]`, over the rows of all ranks. Collective over the graph group.

    Args:
        x: this rank's rows, `[rows, ...]`, or `[B, rows, ...]` with `dim=1`.
        index: global row numbers, `[E]`, or `[B, E]` with `dim=1`; -1 gives a row of zeros. A
            `Plan` saves working out the routes in every call.
        out_of_range: "raise" or "ignore", for an index that is a tensor.

    Returns:
        `[E, ...]` or `[B, E, ...]`, of the same kind as `x`.

    Example:
        >>> # rank 0 holds [10, 20] and rank 1 holds [30]
        >>> gs.dist_gather(x, torch.tensor([2, 0, -1]))
        tensor([30, 10, 0])
    """
    mesh = _mesh()
    group = mesh._graph
    try:
        rows, dim = unwrap("x", x, dim, mesh.device)
        _check_index("x", rows, dim, index, out_of_range)
        if isinstance(index, Plan):
            index._check_mesh(mesh)
            check_rows("x", rows, dim, index._rows, "as the plan's partition says")
    except INPUT_ERRORS as error:
        group.refuse(error)
    if not isinstance(index, Plan):
        group.agree(header("dist_gather", index="a tensor"))
        index = Plan(index, Partition(group.share(rows.shape[dim])), out_of_range)
    y = index._gather.apply("dist_gather", rows_first(rows, dim, index._samples), False)
    return rewrap(x, rows_back(y, dim, index._samples, index.shape[-1]), index._entries, dim)


@operation("dist_scatter")
def dist_scatter(
    src: Rows,
    index: Tensor | Plan,
    dim_size: int | Partition | None = None,
    *,
    dim: int = 0,
    reduce: str = "sum",
    out_of_range: str = "raise",
) -> Rows:
    """`y[r] = reduce(src[i] for index[i] == r)`, over all ranks. Collective over the graph group.

    A row that receives nothing is 0. Tied maxima and minima share the gradient equally, and NaN
    propagates. The mean of integers is rounded down.

    Args:
        src: a row per entry of this rank's index, `[E, ...]`, or `[B, E, ...]` with `dim=1`.
        index: global row numbers, `[E]`, or `[B, E]` with `dim=1`, or a `Plan`; -1 drops the row.
        dim_size: the result's global row count, split evenly, or its `Partition`. A plan knows it.
        reduce: "sum", "mean", "max" or "min".
        out_of_range: "raise" or "ignore", for an index that is a tensor.

    Returns:
        This rank's rows of the result, of the same kind as `src`.

    Example:
        >>> # each of two ranks holds src = [1, 2] and index = [0, 1]
        >>> gs.dist_scatter(src, index, 2)
        tensor([2])  # on rank 0; tensor([4]) on rank 1
    """
    rows, dim, plan = planned_entries(src, index, dim_size, dim, out_of_range, reduce)
    y = scatter("dist_scatter", rows_first(rows, dim, plan._samples), plan, reduce)
    return rewrap(src, rows_back(y, dim, plan._samples, plan._rows), plan.partition, dim)


def planned_entries(
    src: Tensor | DistTensor,
    index: Tensor | Plan,
    dim_size: int | Partition | None,
    dim: int,
    out_of_range: str = "raise",
    reduce: str = "sum",
) -> tuple[Tensor, int, Plan]:
    """Collective. Check the arguments of an operation that takes a row per entry of an index."""
    mesh = _mesh()
    try:
        rows, dim = unwrap("src", src, dim, mesh.device)
        check_choice("reduce", reduce, REDUCTIONS)
        _check_index("src", rows, dim, index, out_of_range)
        check_rows("src", rows, dim, index.shape[-1], "one for each entry of the index")
        if isinstance(index, Plan):
            index._check_mesh(mesh)
            if dim_size is not None and dim_size not in (index.partition, index.partition.total):
                raise ValueError(
                    f"dim_size must agree with the plan's {index.partition}, but is {dim_size}; "
                    "omit it"
                )
            return rows, dim, index
        partition = _partition_of(dim_size, mesh._graph)
    except INPUT_ERRORS as error:
        mesh._graph.refuse(error)
    return rows, dim, Plan(index, partition, out_of_range)


def scatter(op: str, src: Tensor, plan: Plan, reduce: Any) -> Tensor:
    """Collective. `dist_scatter` of checked rows that lie along dimension 0."""
    rows, gather = summable(src), plan._gather
    if reduce == "sum":
        y = gather.apply(op, rows, True, PLAIN)
    elif reduce != "mean":
        y = _Extreme.apply(rows, gather, reduce, op, torch.is_grad_enabled())
    elif rows.is_floating_point():
        y = gather.apply(op, rows, True, Finish(divisor=plan._divisor(op, rows.dtype)))
    else:
        counts = plan._divisor(op, rows.dtype)
        y = gather.apply(op, rows, True) // per_row(counts, rows)
    return y if rows is src else y.to(src.dtype)


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, src: Tensor, gather: Gather, how: Any, op: str, recording: bool
    ) -> Tensor:
        name = f"{op} (with grad)" if recording and src.requires_grad else op
        y = gather.apply(name, src, True, Finish(how))
        ctx.gather, ctx.origin = gather, gather.mesh._graph.calls
        # A copy, so that the caller may change the result in place.
        ctx.save_for_backward(src, y.clone() if name is not op else None)
        return y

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
        return torch.where(tied, shares, 0), None, None, None, None


def _check_index(name: str, rows: Tensor, dim: int, index: object, out_of_range: str) -> None:
    if out_of_range != "raise":
        check_choice("out_of_range", out_of_range, _OUT_OF_RANGE)
    shape = (index if isinstance(index, Plan) else check_index("index", index)).shape
    if len(shape) != 1 and (len(shape) != 2 or dim != 1 or shape[0] != rows.shape[0]):
        raise ValueError(
            f"index must have the shape [E], or [B, E] with dim=1 and {name} of [B, rows, ...], "
            f"but has {list(shape)} with dim={dim} and {name} of {list(rows.shape)}"
        )


def _partition_of(dim_size: int | Partition | None, group: Group) -> Partition:
    if dim_size is None:
        raise ValueError(
            "dim_size is needed when index is a tensor, but is None; pass the result's global row "
            "count or its gs.Partition"
        )
    if isinstance(dim_size, Partition):
        return check_partition(dim_size, group)
    return Partition.even(check_count("dim_size", dim_size), group.size)
