"""`dist_message`: a gather, the user's function and a scatter, with formulas between them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._checks import differ
from .._control import INPUT_ERRORS, operation
from .._plan import Plan, planned
from .._torchlib import Call, checking, is_direct, raise_on_all_ranks
from ..comm import all_reduce_op
from ..graph import DistGraph, check_graph, topology_of
from ..tensor import DistTensor, Layout, RowShardedTensor, aligned, run_rule, split, splits_in
from ._formulas import gather_rows, is_reduced_in_tiles, reduce_rows
from ._indexed import dist_gather, dist_scatter
from ._rows import checked_reduction, local_rows
from ._whole_graph import on_local_rows, with_rule

_OP = "dist_message"
_Ends = list[tuple[Tensor | None, Plan]]  # this rank's sources and destinations, with their plans


def _of_dist_tensors(_: Callable, given: dict[str, Any]) -> Any:
    @operation(_OP)
    def on_rows(given: dict[str, Any]) -> Any:
        with _compat.without_torch_function():
            return _pass_messages(**given)

    return on_local_rows({"x": "nodes", "edge_rows": "edges"}, on_rows, given | {"edges": None})


@with_rule(_of_dist_tensors)
@operation(_OP, traceable=True)
def dist_message(
    fn: Callable[..., Tensor],
    x: Any,
    graph: DistGraph,
    *edge_rows: Tensor,
    reduce: str = "sum",
    dim: int = 0,
    return_messages: bool = False,
) -> Any:
    """`y[v] = reduce(fn(x[u], x[v], *edge_rows)[e] for each edge e = u -> v)`.

    Collective over the graph group. `fn` is called once, with DistTensors that have a row for every
    edge of the graph. What it computes for each edge alone stays a formula, which runs on a tile of
    edges at a time, and again in the backward. Gradients reach `x`, `edge_rows` and whatever `fn`
    closes over. The graph's own weights are ignored.

    Args:
        fn: a function or module, written as for one process.
        x: this rank's nodes, `[rows, ...]`, or `[B, rows, ...]` with `dim=1`. Or a pair: the
            sources, and the destinations or None.
        edge_rows: each with a row along `dim` for each edge, in the order of `graph.edge_ids`.
        reduce: as in `dist_scatter`.
        return_messages: return `(y, messages)`, with `fn`'s result for each of this rank's edges.

    Returns:
        This rank's destination nodes, of the same kind as `x`.

    Example:
        >>> y = gs.dist_message(lambda u, v, e: mlp(torch.cat([u, v, e], 1)), x, graph, edge_attr)
    """
    if torch.compiler.is_dynamo_compiling() and not _compat.needs_one_graph():
        _compat.break_graph()  # the tiles are quicker than what the compiler makes of the formula
    return _pass_messages(fn, x, graph, edge_rows, reduce, dim, return_messages)


_compat.skip_frame(inspect.unwrap(dist_message), callees=True)


def _pass_messages(
    fn: Callable[..., Tensor],
    x: Any,
    graph: DistGraph,
    edge_rows: tuple[Tensor, ...] = (),
    reduce: str = "sum",
    dim: int = 0,
    return_messages: bool = False,
    edges: Layout | None = None,
) -> Any:
    """Collective. On this rank's plain rows. A call on the whole-graph level gives `edges`."""
    with checking():
        reduce = checked_reduction(reduce)
        ends, rows, dim = _checked(fn, x, graph, edge_rows, dim)
    if torch.compiler.is_compiling() or _compat.transforms_active() or _compat.in_forward_mode():
        messages = _on_all_edges(fn, ends, rows, graph, dim)
        y = dist_scatter(messages, graph.dst, dim=dim, reduce=reduce)
        return (y, messages) if return_messages else y
    layout = edges or topology_of(graph).layouts.edges

    def lifted(nodes: Tensor, plan: Plan) -> RowShardedTensor:
        if is_direct(nodes):
            return gather_rows(nodes, plan, layout, dim, when_used=True)
        return split(dist_gather(nodes, plan, dim=dim), layout, dim)

    def reduced(messages: Tensor) -> None:
        messages = aligned(messages, layout, dim)
        kept = messages.own if return_messages else None
        if not return_messages and is_reduced_in_tiles(messages, is_a_message=True):
            y = reduce_rows(messages, graph.dst, reduce)
        else:
            with _compat.without_torch_function():
                y = dist_scatter(messages.own, graph.dst, dim=dim, reduce=reduce)
        results.extend((y, kept))

    results: list[Any] = []
    arguments = [None if nodes is None else lifted(nodes, plan).settled() for nodes, plan in ends]
    arguments += [split(each, layout, dim).settled() for each in rows]
    for argument in splits_in(arguments):
        argument.gives_shares = edges is None and argument.outline.requires_grad
    with DistTensor.dispatch("as a model's code", (edges is None,), {}):
        try:
            messages = _checked_messages(fn(*arguments), layout.total, dim)
        except INPUT_ERRORS as error:
            if hasattr(error, "is_on_all_ranks"):
                raise
            raise_on_all_ranks(error)
        run_rule(reduced, (messages,), {})
    return tuple(results) if return_messages else results[0]


def _on_all_edges(
    fn: Callable[..., Tensor], ends: _Ends, rows: list[Tensor], graph: DistGraph, dim: int
) -> Tensor:
    """Collective. This rank's messages, by operators that a compiler or a transform can see.

    There no DistTensor can tell whether `fn` mixes rows, so each rank gives it those of all edges.
    """

    def of_all_ranks(own: Tensor) -> Tensor:
        zeros = own.new_zeros(*own.shape[:dim], graph.num_edges, *own.shape[dim + 1 :])
        return all_reduce_op(Call(_OP), zeros.index_copy(dim, graph.edge_ids, own), "sum")

    own = [None if nodes is None else dist_gather(nodes, plan, dim=dim) for nodes, plan in ends]
    messages = fn(*(None if each is None else of_all_ranks(each) for each in (*own, *rows)))
    with checking():
        return _checked_messages(messages, graph.num_edges, dim).index_select(dim, graph.edge_ids)


def _checked(
    fn: Any, x: Any, graph: DistGraph, edge_rows: tuple, dim: int
) -> tuple[_Ends, list[Tensor], int]:
    if not callable(fn):
        raise TypeError(
            f"fn must be a function or a module, but is a {type(fn).__name__}; the call is "
            "dist_message(fn, x, graph, *edge_rows)"
        )
    paired, sources = isinstance(x, tuple | list), planned(check_graph(graph).src)
    if len(x) != 2 if paired else graph.is_bipartite:
        raise ValueError(
            "x must be (sources, destinations), (sources, None) or, unless the graph is bipartite, "
            f"one tensor, but is {len(x) if paired else 'one'} for {graph.num_nodes} nodes"
        )
    first, second = x if paired else (x, x)
    why = "one for each of this rank's"
    first, dim = local_rows(
        "x[0]" if paired else "x", first, dim, sources.rows, f"{why} source nodes"
    )

    def alike(name: str, given: object, count: int, what: str) -> Tensor:
        return local_rows(name, given, dim, count, f"{why} {what}")[0]

    rows = [
        alike(f"edge_rows[{i}]", each, sources.entries, "edges; select them with graph.edge_ids")
        for i, each in enumerate(edge_rows)
    ]
    if second is not None:
        second = alike("x[1]", second, planned(graph.dst).rows, "destination nodes")
    return [(first, graph.src), (second, graph.dst)], rows, dim


def _checked_messages(messages: object, count: int, dim: int) -> Tensor:
    if not isinstance(messages, Tensor):
        raise TypeError(
            f"fn must return a tensor, but returned a {type(messages).__name__}; join several "
            "results with torch.cat"
        )
    if messages.dim() <= dim or differ(messages.shape[dim], count):
        raise ValueError(
            f"fn must return a row for each edge in dimension {dim}, but returned the shape "
            f"{list(messages.shape)} for {count} edges"
        )
    return messages
