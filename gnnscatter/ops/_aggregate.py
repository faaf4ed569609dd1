"""Gather, weight and scatter along a graph's edges, with no edges x features tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_rows, check_tensor
from .._control import INPUT_ERRORS, header, operation
from .._engine import PLAIN, WIDENED, Epilogue
from .._job import Job, current_job
from .._kernels import ACCUMULATOR, refuse_capture
from ..graph import DistGraph
from ._edgewise import Form, G, extreme, partial
from ._rows import REDUCTIONS, Rows, per_row, rewrap, rows_back, summable, unwrap

_OP = "dist_aggregate"


@operation(_OP)
def dist_aggregate(
    x: Rows,
    graph: DistGraph,
    edge_weight: Tensor | None = None,
    *,
    dim: int = 0,
    reduce: str = "sum",
) -> Rows:
    """`y[v] = reduce(w[e] * x[u] for each edge e = u -> v)`. Collective over the graph group.

    It equals `dist_scatter(w * dist_gather(x, graph.src), graph.dst, reduce=reduce)`, but builds
    no row per edge, forward or backward. A sum or mean with the graph's own weights is the fastest
    form; the first such call plans it.

    Args:
        x: this rank's source nodes, `[rows, ...]`, or `[B, rows, ...]` with `dim=1`.
        edge_weight: `[E]`, or `[E, H]` for rows of `[H, ...]`, in the order of `graph.edge_ids`.
            It may require grad. Default: the graph's own weights, or ones.
        reduce: "sum", "mean" (over the incoming edges), "max" or "min".

    Returns:
        This rank's destination nodes, of the same kind and dtype as `x`.

    Example:
        >>> neighbours = gs.dist_aggregate(x, graph, reduce="mean")
    """
    job = current_job()
    try:
        check_choice("reduce", reduce, REDUCTIONS)
        rows, dim = checked_sources(x, graph, edge_weight, dim, job)
    except INPUT_ERRORS as error:
        job.graph.refuse(error)
    weight = graph.edge_weight if edge_weight is None else edge_weight
    heads = weight is not None and weight.dim() == 2
    # The batch joins the rows' width, behind the heads if there are any.
    front = (dim, dim + 1) if heads else (dim,)
    wide = summable(rows.movedim(front, tuple(range(len(front)))) if dim else rows)
    total = ACCUMULATOR[wide.dtype]
    fused_mean = reduce == "mean" and wide.is_floating_point()
    if edge_weight is None and not heads and (reduce == "sum" or fused_mean):
        key = None if weight is None else total
        matrix = graph._matrix(key, lambda: (None if weight is None else weight.to(total),))
        y = matrix.apply(
            _OP, wide, False, Epilogue(divisor=in_degree(graph, total)) if fused_mean else PLAIN
        )
    else:
        y = aggregate_halo(_OP, wide, graph, weight, reduce)
    y = y.to(rows.dtype)
    y = y.movedim((0, 1), front).contiguous() if heads and dim else rows_back(y, dim)
    return rewrap(x, y, graph.partition, dim)


def in_degree(graph: DistGraph, dtype: torch.dtype) -> Tensor:
    """At least 1, to divide by."""
    if dtype not in graph._in_degrees:
        refuse_capture(graph.node_ids.device)
        with torch.inference_mode(False):
            graph._in_degrees[dtype] = graph._incoming.ptr.diff().clamp_(min=1).to(dtype)
    return graph._in_degrees[dtype]


def aggregate_halo(
    op: str, x: Tensor, graph: DistGraph, weight: Tensor | None, reduce: Any = "sum"
) -> Tensor:
    """Collective. Fetch the distinct remote sources, then aggregate locally with any weights.

    The result has the accumulator's type. Halves travel as they are, and their gradient's partial
    sums in that type.
    """
    heads = () if weight is None else tuple(weight.shape[1:])
    learned = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    weights = None if weight is None else ("E", *heads)
    current_job().graph.check_collective(
        header(op, reduce=reduce, weights=weights, weights_require_grad=learned)
    )
    sources = graph.src._gather.halo.apply(op, x, False, WIDENED if x.itemsize == 2 else PLAIN)
    form, weight = Form(graph, heads), None if weight is None else weight.to(sources.dtype)
    if reduce in ("max", "min"):
        return extreme(form, reduce, sources, weight)
    y = partial(form, G, sources, weight, None)
    if reduce == "sum":
        return y
    degree = per_row(in_degree(graph, y.dtype), y)
    return y / degree if y.is_floating_point() else y // degree


def checked_sources(
    x: object, graph: DistGraph, edge_weight: Tensor | None, dim: int, job: Job
) -> tuple[Tensor, int]:
    """Check the arguments that every operation on a graph's source nodes has."""
    if not isinstance(graph, DistGraph):
        raise TypeError(
            f"graph must be a gs.DistGraph, but is a {type(graph).__name__}; build one with "
            "gs.DistGraph.from_global(edge_index, num_nodes)"
        )
    graph.src._check_job(job)
    rows, dim = unwrap("x", x, dim, job.device)
    check_rows("x", rows, dim, graph.src._rows, "one for each of this rank's source nodes")
    weight = graph.edge_weight
    if edge_weight is not None:
        weight = check_tensor("edge_weight", edge_weight, job.device)
    if weight is None:
        return rows, dim
    shapes = [graph.src.shape, (*graph.src.shape, *rows.shape[dim + 1 : dim + 2])]
    if weight.shape not in shapes:
        allowed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(
            f"edge_weight must have the shape {allowed}, a row for each of this rank's edges, "
            f"but has {list(weight.shape)}; select them with weight[graph.edge_ids]"
        )
    if weight.is_complex() or (weight.is_floating_point() and not rows.is_floating_point()):
        raise TypeError(
            f"x of {rows.dtype} cannot hold sums with weights of {weight.dtype}; use x.float() and "
            "real weights"
        )
    return rows, dim
