"""Letting code that is written for this rank's plain rows take DistTensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._checks import check_choice, check_dim
from .._compat import opaque, skip_frame, without_torch_function
from .._gradients import note_running_wrapper
from .._level import in_model_code
from .._torchlib import checking
from ..graph import DistGraph, check_graph, graph_between, topology_of
from ..partition import Partition, order_of
from ..tensor import (
    DistTensor,
    Layout,
    RankLocalWhole,
    RowShardedTensor,
    as_shares,
    claim_operand,
    from_all_ranks,
    graph_of,
    map_tensors,
    must_be_equal,
    rows_of,
    run_rule,
    run_with_parameters,
    shape_of,
    split,
    tensors_in,
)

_F = TypeVar("_F", bound=Callable[..., Any])
_KINDS = ("nodes", "sources", "destinations", "edges", "rows")


def with_rule(rule: Callable[[Callable, dict[str, Any]], Any]) -> Callable[[_F], _F]:
    """A decorator. On the whole-graph level, a call is `rule(function, its arguments by name)`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)

        @opaque
        def by_the_rule(args: tuple, kwargs: dict[str, Any]) -> Any:
            def call(given: dict[str, Any]) -> Any:
                bound = inspect.BoundArguments(signature, given)  # type: ignore[arg-type]
                with without_torch_function():
                    return function(*bound.args, **bound.kwargs)

            return rule(call, signature.bind(*args, **kwargs).arguments)

        @functools.wraps(function)
        def on_either_level(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                note_running_wrapper()
                if in_model_code():
                    return by_the_rule(args, kwargs)
            if not (_has_dist_tensor(args) or (kwargs and _has_dist_tensor(kwargs.values()))):
                return function(*args, **kwargs)
            spread = [x for x in tensors_in((args, kwargs)) if isinstance(x, DistTensor)]
            if not all([isinstance(x, RankLocalWhole) for x in spread]):
                return by_the_rule(args, kwargs)
            args, kwargs = map_tensors(as_shares, (args, kwargs))
            return function(*args, **kwargs)

        return skip_frame(on_either_level, callees=False)

    return decorate


def _has_dist_tensor(values: Any) -> bool:
    for value in values:
        if isinstance(value, DistTensor):
            return True
        if isinstance(value, (tuple, list)) and _has_dist_tensor(value):
            return True
    return False


def takes_dist_tensors(**kinds: str) -> Callable[[_F], _F]:
    """A decorator for a function, or a layer's `forward`, that computes on this rank's plain rows.

    It then takes DistTensors too, and an `edge_index` for its argument `graph`. It gets their rows
    and a DistGraph, and its result becomes a DistTensor: of the destination nodes, or without a
    graph of the first argument's rows. Its other tensors and a layer's parameters count as whole,
    and get their whole gradients. A call is collective as the function is.

    Args:
        kinds: for each argument with rows: "sources", "destinations", "edges", "rows" for any, or
            "nodes" for one tensor or a pair of sources and destinations.

    Example:
        >>> @gs.ops.takes_dist_tensors(x="nodes", edge_attr="edges")
        ... def forward(self, x, graph, edge_attr=None): ...
    """
    for name, kind in kinds.items():
        check_choice(name, kind, _KINDS)
    return with_rule(functools.partial(on_local_rows, kinds))


class Own:
    """Plain rows of this rank, in a form that is not taken for a whole tensor."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = as_shares(rows)


def on_local_rows(kinds: dict[str, str], function: Callable, given: dict[str, Any]) -> Any:
    """Collective as the function is."""
    has_graph = isinstance(given.get("graph"), DistGraph) and not in_model_code()
    if has_graph:  # beside a DistGraph, plain rows are this rank's

        def marked(x: Tensor) -> Any:
            return x if isinstance(x, DistTensor) and not isinstance(x, RankLocalWhole) else Own(x)

        given |= {name: map_tensors(marked, given[name]) for name in kinds.keys() & given.keys()}
    rule = functools.partial(_on_local_rows, kinds, function, has_graph)
    layer = given.get("self")
    if not isinstance(layer, nn.Module):
        return _unwrapped(run_rule(rule, (given,), {}))
    return _unwrapped(run_with_parameters(layer, rule, (given,)))


def _unwrapped(results: Any) -> Any:
    if type(results) is tuple:
        return tuple(map(_unwrapped, results))
    return results.rows if isinstance(results, Own) else results


def _on_local_rows(
    kinds: dict[str, str], function: Callable, has_graph: bool, given: dict[str, Any]
) -> Any:
    with checking():
        slots = _slots(kinds, given)
        lead = next((x for _, _, x in slots if isinstance(x, RowShardedTensor)), None)
        axis = given.get("dim", 0) if lead is None else lead.axis
        if (
            lead is not None
            and given.get("dim", 0) != 0
            and check_dim("x", lead, given["dim"]) != axis
        ):
            raise ValueError(f"x is partitioned along {axis}, but dim is {given['dim']}; omit dim")
    if "graph" in given:
        given["graph"], layouts = _graph_and_layouts(given["graph"], slots, axis)
    elif lead is None:
        return function(given)
    else:
        layouts = {"rows": lead.rows, "destinations": lead.rows}
    if "edges" in given and "fn" in given:  # dist_message's function sees the caller's order
        given["edges"] = layouts["edges"]
    rows: dict[str, list] = {}
    for name, kind, x in slots:
        along = axis if kind != "edges" or name == "edge_rows" else 0
        rows.setdefault(name, []).append(rows_for(name, x, layouts[kind], along))
    for name, found in rows.items():
        given[name] = tuple(found) if isinstance(given[name], tuple | list) else found[0]
    if "dim" in given or (axis and "query" not in given and "self" not in given):
        given["dim"] = axis
    results = function(given)
    y, *others = results if isinstance(results, tuple) else (results,)
    y = split(y, layouts["destinations"], axis)
    if lead is not None and lead.order and (has_graph or "graph" not in given):
        y.order = "ranks" if has_graph else lead.order
    if others and "graph" in given and (not has_graph or lead is None or not lead.order):
        others = map_tensors(lambda x: _per_edge(x, layouts["edges"], axis), others)
    elif others and has_graph:
        others = map_tensors(Own, others)
    return (y, *others) if others else y


def _slots(kinds: dict[str, str], given: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """The name, the kind and the value of each argument with rows, and of each part of a pair."""
    slots = []
    for name, kind in kinds.items():
        if isinstance(value := given.get(name), tuple | list):
            parts = [kind] * len(value) if kind != "nodes" else ["sources", *["destinations"] * 9]
            slots += [(name, part, x) for part, x in zip(parts, value, strict=False)]
        elif value is not None:
            slots.append((name, "sources" if kind == "nodes" else kind, value))
    return slots


def _graph_and_layouts(
    graph: Any, slots: list[tuple[str, str, Any]], axis: int
) -> tuple[DistGraph, dict[str, Layout]]:
    """Collective. For a DistGraph, its own edge_index, or edges that have been made otherwise."""
    if not isinstance(graph, Tensor) or graph_of(graph) is not None:
        with checking():
            graph = check_graph(graph_of(graph) or graph)
        return graph, topology_of(graph).layouts._asdict()
    with checking():
        if graph.dim() != 2 or len(graph) != 2 or graph.is_floating_point():
            raise TypeError(
                "graph must be a gs.DistGraph or an edge_index of [2, E] integers, but is "
                f"{graph.dtype} of {list(graph.shape)}"
            )
    if not isinstance(graph, RowShardedTensor) or graph.axis != 1:
        even = Layout.even(graph.shape[1])
        graph = split(rows_of(graph, even, 1), even, 1)
    layouts = {}
    for _, kind, x in slots:
        if kind != "edges" and kind not in layouts and isinstance(x, Tensor):
            own = x.rows if isinstance(x, RowShardedTensor) else graph.rows.end_with(x.shape[axis])
            layouts[kind] = own or Layout.even(x.shape[axis])
    ends = graph.rows.ends
    is_bipartite = (
        bool(ends) and ends[0] is not ends[1] and ends[1].total == layouts["sources"].total
    )
    layouts.setdefault("destinations", ends[0] if is_bipartite else layouts["sources"])
    graph, layouts["edges"] = graph_between(graph, layouts["sources"], layouts["destinations"])
    return graph, layouts


def rows_for(name: str, x: Any, layout: Layout, axis: int) -> Any:
    """Collective, in a rule. This rank's plain rows of an argument, as `layout` has them."""
    if not isinstance(x, Tensor):
        return x.rows if isinstance(x, Own) else x
    with checking():
        if isinstance(x, RowShardedTensor):
            if not x.rows.knows_ids and (x.order or x.rows.partition == layout.partition):
                return x.own
            axis = x.axis
        if x.dim() <= axis or shape_of(x)[axis] != layout.total:
            raise ValueError(
                f"{name} must have {layout.total} rows in dimension {axis}, but has the shape "
                f"{list(shape_of(x))}; beside DistTensors, a plain tensor has the rows of all ranks"
            )
        if isinstance(x, RowShardedTensor) and x.order and not layout.ends:
            check_numbering(name, x, layout)
    if must_be_equal(x):
        claim_operand(x, f"the argument {name}")
    return rows_of(x, layout, axis)


def check_numbering(name: str, x: RowShardedTensor, nodes: Layout) -> None:
    """Not collective. Rows that are known to be other nodes' are an error, whatever their count."""
    ours, theirs = x.rows.partition_with_ids(), nodes.partition_with_ids()
    if x.rows.knows_ids and (ours, order_of(ours)) != (theirs, order_of(theirs)):
        raise ValueError(
            f"{name} must hold the rows of this rank's nodes, but its partition places the "
            f"nodes otherwise than the graph's; use {name}.repartition(graph.partition)"
        )


def _per_edge(x: Tensor, edges: Layout, axis: int) -> Tensor:
    """Collective. A further result: messages, attention weights, or the edges of those."""
    axis = axis if x.is_floating_point() else 1
    partition = Partition(from_all_ranks("counting edges", x.shape[axis]))
    return split(x, edges if partition == edges.partition else Layout.of(partition), axis)
