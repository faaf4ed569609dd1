"""Gather and scatter."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._checks import check_choice, check_count, check_index, check_partition, check_rows
from .._control import INPUT_ERRORS, Group, header, operation
from .._engine import _OUT_OF_RANGE, Plan
from .._job import current_job
from ..comm import Handle
from ..partition import Partition
from ..tensor import DistTensor
from ._rows import REDUCTIONS, rewrap, rows_back, rows_first, summable, unwrap
from ._scatter import start_scatter
from ._unplanned import fetch


@operation("dist_gather")
def dist_gather(
    x: Tensor | DistTensor,
    index: Tensor | Plan,
    *,
    dim: int = 0,
    out_of_range: str = "raise",
    async_op: bool = False,
) -> Any:
    """`y[i] = x[index[i]]`, over the rows of all ranks. Collective over the graph group.

    Args:
        x: this rank's rows, `[rows, ...]`, or `[B, rows, ...]` with `dim=1`.
        index: global row numbers, `[E]`, or `[B, E]` with `dim=1`; -1 gives a row of zeros. A
            `Plan` saves working out the routes in every call.
        out_of_range: "raise" or "ignore", for an index that is a tensor.
        async_op: return a handle whose `wait()` gives the result. Keep the rows as they are
            until then.

    Returns:
        `[E, ...]` or `[B, E, ...]`, of the same kind as `x`.

    Example:
        >>> # rank 0 holds [10, 20] and rank 1 holds [30]
        >>> gs.dist_gather(x, torch.tensor([2, 0, -1]))
        tensor([30, 10, 0])
    """
    job = current_job()
    group = job.graph
    try:
        rows, dim = unwrap("x", x, dim, job.device)
        _check_index("x", rows, dim, index, out_of_range)
        if isinstance(index, Plan):
            index._check_job(job)
            check_rows("x", rows, dim, index._rows, "as the plan's partition says")
    except INPUT_ERRORS as error:
        group.refuse(error)
    if isinstance(index, Plan):
        plan = index
    else:
        group.check_collective(header("dist_gather", index="a tensor", index_dims=index.dim()))
        sizes, entries = map(
            Partition, zip(*group.all_gather_json((rows.shape[dim], len(index))), strict=True)
        )
        if job.transports.transport.fetch is not None and index.dim() == 1:
            y = rows_back(fetch(job, rows_first(rows, dim), index, sizes, out_of_range), dim)
            result = rewrap(x, y, entries, dim)
            return Handle(lambda: result, "dist_gather") if async_op else result
        plan = Plan(index, sizes, out_of_range)
    if x is rows and not dim and not async_op:
        return plan._gather.apply("dist_gather", rows, False)
    arrived = plan._gather.start("dist_gather", rows_first(rows, dim, plan._samples), False)

    def finish() -> Any:
        return rewrap(
            x, rows_back(arrived(), dim, plan._samples, plan.shape[-1]), plan._entries, dim
        )

    return Handle(finish, "dist_gather") if async_op else finish()


@operation("dist_scatter")
def dist_scatter(
    src: Tensor | DistTensor,
    index: Tensor | Plan,
    dim_size: int | Partition | None = None,
    *,
    dim: int = 0,
    reduce: str = "sum",
    out_of_range: str = "raise",
    async_op: bool = False,
) -> Any:
    """`y[r] = reduce(src[i] for index[i] == r)`, over all ranks. Collective over the graph group.

    A row that receives nothing is 0. Tied maxima and minima share the gradient equally, and NaN
    propagates. The mean of integers is rounded down.

    Args:
        src: a row per entry of this rank's index, `[E, ...]`, or `[B, E, ...]` with `dim=1`.
        index: global row numbers, `[E]`, or `[B, E]` with `dim=1`, or a `Plan`; -1 drops the row.
        dim_size: the result's global row count, split evenly, or its `Partition`. A plan knows it.
        reduce: "sum", "mean", "max" or "min".
        out_of_range: "raise" or "ignore", for an index that is a tensor.
        async_op: return a handle whose `wait()` gives the result. Keep the rows as they are
            until then.

    Returns:
        This rank's rows of the result, of the same kind as `src`.

    Example:
        >>> # each of two ranks holds src = [1, 2] and index = [0, 1]
        >>> gs.dist_scatter(src, index, 2)
        tensor([2])  # on rank 0; tensor([4]) on rank 1
    """
    rows, dim, plan = planned_entries(src, index, dim_size, dim, out_of_range, reduce)
    if src is rows and not dim and not async_op and reduce == "sum" and rows.is_floating_point():
        return plan._gather.apply("dist_scatter", rows, True)
    arrived = start_scatter(
        "dist_scatter", summable(rows_first(rows, dim, plan._samples)), plan, reduce
    )

    def finish() -> Any:
        y = arrived()
        y = rows_back(
            y if y.dtype is rows.dtype else y.to(rows.dtype), dim, plan._samples, plan._rows
        )
        return rewrap(src, y, plan.partition, dim)

    return Handle(finish, "dist_scatter") if async_op else finish()


def planned_entries(
    src: Tensor | DistTensor,
    index: Tensor | Plan,
    dim_size: int | Partition | None,
    dim: int,
    out_of_range: str = "raise",
    reduce: str = "sum",
) -> tuple[Tensor, int, Plan]:
    """Collective. Check the arguments of an operation that takes a row per entry of an index."""
    job = current_job()
    try:
        rows, dim = unwrap("src", src, dim, job.device)
        check_choice("reduce", reduce, REDUCTIONS)
        _check_index("src", rows, dim, index, out_of_range)
        check_rows("src", rows, dim, index.shape[-1], "one for each entry of the index")
        if isinstance(index, Plan):
            index._check_job(job)
            if dim_size is not None and dim_size not in (index.partition, index.partition.total):
                raise ValueError(
                    f"dim_size must agree with the plan's {index.partition}, but is {dim_size}; "
                    "omit it"
                )
            return rows, dim, index
        partition = _partition_of(dim_size, job.graph)
    except INPUT_ERRORS as error:
        job.graph.refuse(error)
    return rows, dim, Plan(index, partition, out_of_range)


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
