"""Message passing on the fused kernels, which build no row per edge."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat import PYG_CACHES, PYG_MATRIX_CACHE, version, without_torch_function
from .._level import level
from .._parallel import Override
from ..graph import graph_between
from ..nn import propagate as gcn_propagate
from ..ops import dist_aggregate
from ..tensor import (
    Layout,
    RowShardedTensor,
    everywhere,
    graph_of,
    rows_of,
    run_rule,
    split,
)

# PyG's layers whose message is x_j, times the argument named here if that is given.
_WEIGHTS = (
    dict.fromkeys(["MessagePassing", "GINConv", "MFConv", "SAGEConv", "SignedConv", "RGCNConv"], "")
    | dict.fromkeys(["APPNP", "ARMAConv", "ClusterGCNConv", "GatedGraphConv"], "edge_weight")
    | dict.fromkeys(["GCNConv", "GCN2Conv", "GraphConv", "LGConv", "MixHopConv"], "edge_weight")
    | dict.fromkeys(["PDNConv", "SGConv", "SimpleConv", "SSGConv", "TAGConv"], "edge_weight")
    | {"WLConvContinuous": "edge_weight", "ChebConv": "norm"}
    | {"GATConv": "alpha", "GATv2Conv": "alpha"}
)
_REDUCTIONS = {f"{how.title()}Aggregation": how for how in ("sum", "mean", "max", "min")}


def pyg_owner(layer: Any, method: str) -> str | None:
    """The class of PyG's from which the layer has this method."""
    function = getattr(layer, method)
    ours = str(getattr(function, "__module__", "")).startswith("torch_geometric.")
    return function.__qualname__.partition(".")[0] if ours else None


def reduction_of(layer: Any) -> str | None:
    """How the layer combines messages, if it does so as PyG does and nobody watches."""
    steps = ("propagate", "message", "aggregate", "edge_update")
    hooks = [f"_{step}_forward{when}_hooks" for step in steps for when in ("", "_pre")]
    if (
        layer.explain
        or any(getattr(layer, name) for name in hooks)
        or pyg_owner(layer, "aggregate") != "MessagePassing"
        or not str(type(layer).propagate.__module__).endswith(
            ("_propagate", "conv.message_passing")
        )
    ):
        return None
    return _REDUCTIONS.get(pyg_owner(layer.aggr_module, "forward") or "") if layer.aggr else None


def _reduction(layer: Any) -> str | None:
    """The same, if the layer also only weights its sources."""
    weighted = pyg_owner(layer, "message") in _WEIGHTS
    return (
        reduction_of(layer) if weighted and pyg_owner(layer, "update") == "MessagePassing" else None
    )


class _FirstGraph:
    """What `cached=True` keeps on the fused path. A pickle has an empty tuple in its place."""

    def __init__(self, edge_index: Tensor) -> None:
        self.edge_index = edge_index

    def __deepcopy__(self, memo: dict) -> _FirstGraph:
        return self

    def __reduce__(self) -> tuple:
        return tuple, ()


def gcn_forward(call: Override, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
    """PyG's GCNConv on gs.nn.GCNConv's path, which keeps the normalisation with the graph."""
    layer: Any = call.module
    caches, first = layer.cached and layer.normalize, getattr(layer, PYG_MATRIX_CACHE)
    if caches and isinstance(first, _FirstGraph) and isinstance(x, RowShardedTensor):
        is_on_plain_rows = level.call is not None and level.call.is_rank_local
        if is_on_plain_rows and graph_of(edge_index) is not graph_of(first.edge_index):
            raise ValueError(
                "GCNConv with cached=True keeps the graph of its first call, but has got plain "
                "rows of another one; pass cached=False, which is as fast here"
            )
        edge_index, edge_weight = first.edge_index, None
    graph = graph_of(edge_index)
    if (
        graph is None
        or not isinstance(x, RowShardedTensor)
        or x.axis != x.dim() - 2
        or (layer.flow, layer.node_dim, _reduction(layer)) != ("source_to_target", -2, "sum")
        or any(getattr(layer, cache, None) is not None for cache in PYG_CACHES)
        or (layer.cached and edge_weight is not None)  # PyG would keep the first call's weights
        or (edge_weight is None and graph.edge_weight is not None)
        or (edge_weight is not None and (edge_weight.dim(), edge_weight.dtype) != (1, x.dtype))
        # PyG also gives a gradient to the weight of a self loop that a later one replaces.
        or (edge_weight is not None and edge_weight.requires_grad)
        or not all(x.rows.same(end) for end in edge_index.rows.ends)
        or graph.is_bipartite
    ):
        return call.original(x, edge_index, edge_weight)
    if caches and not first:
        setattr(layer, PYG_MATRIX_CACHE, _FirstGraph(graph.edge_index))

    def on_rows(x: RowShardedTensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight = None if weight is None else rows_of(weight, edge_index.rows, 0)
        with without_torch_function():
            if weight is not None and graph.edge_weight is not None:
                own = _known_equal(weight, graph.edge_weight)
                weight = None if everywhere("comparing weights", own) else weight
            y = gcn_propagate(layer, x.own, x.axis, graph, weight)
            return split(y if bias is None else y + bias, x.rows, x.axis)

    return run_rule(on_rows, (layer.lin(x), edge_weight, layer.bias), {})


def _known_equal(weight: Tensor, own: Tensor) -> bool:
    """Whether `weight` is what the graph's kept normalisation was computed from.

    On a GPU, reading the values would stall the host, so only the same memory counts.
    """
    changed = not own.is_inference() and version(own)
    if changed or (weight.dtype, weight.device) != (own.dtype, own.device):
        return False
    same = (weight.data_ptr(), weight.stride()) == (own.data_ptr(), own.stride())
    return same or not len(own) or (own.device.type == "cpu" and torch.equal(weight, own))


def propagate(call: Override, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
    layer: Any = call.module
    if not isinstance(edge_index, RowShardedTensor):
        return call.original(edge_index, *args, **kwargs)
    out = None if args else run_rule(_aggregate, (layer, edge_index, kwargs), {})
    if out is None:
        out = call.original(edge_index, *args, **kwargs)
    if (
        isinstance(out, RowShardedTensor)
        and graph_of(edge_index)
        and layer.flow == "source_to_target"
    ):
        # Told no size, PyG shapes the result like the senders; as many receivers may lie otherwise.
        to, senders = edge_index.rows.ends
        if senders is not to and senders.total == to.total and out.rows.same(senders):
            return run_rule(lambda y: split(rows_of(y, to, y.axis), to, y.axis), (out,), {})
    return out


def _aggregate(layer: Any, edge_index: RowShardedTensor, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of `propagate`, or None if the kernels don't cover it."""
    if (reduce := _reduction(layer)) is None or kwargs.get("edge_type_ptr") is not None:
        return None
    j, i = (0, 1) if layer.flow == "source_to_target" else (1, 0)
    pair, size = kwargs.get("x"), kwargs.get("size") or (None, None)
    x, like = (pair[j], pair[i]) if isinstance(pair, tuple | list) else (pair, None)
    if j and isinstance(pair, tuple | list) and like is not x:  # PyG reads such a pair in two ways
        return None
    name = _WEIGHTS[pyg_owner(layer, "message") or ""]
    weight, edges = kwargs.get(name), edge_index.rows
    if (
        not (
            isinstance(x, RowShardedTensor)
            and x.is_floating_point()
            and x.axis == layer.node_dim % x.dim()
        )
        or (edge_index.axis, edge_index.shape[0], edge_index.dim()) != (1, 2, 2)
        or size[j] not in (None, x.rows.total)
    ):
        return None
    if weight is not None:
        heads = x.shape[1:2] if name == "alpha" else ()
        if weight.shape != (edges.total, *heads) or x.dim() - x.axis != 2 + len(heads):
            return None
    target: Layout | None
    if isinstance(like, RowShardedTensor) and like.axis == layer.node_dim % like.dim():
        target = like.rows
    elif like is None:
        target = x.rows if size[i] in (None, x.rows.total) else edges.end_with(size[i] or 0)
    else:
        return None
    if target is None or size[i] not in (None, target.total):
        return None
    with without_torch_function():
        graph, edges = graph_between(edge_index, x.rows, target, bool(j))
        weight = None if weight is None else rows_of(weight, edges, 0)
        if weight is None and (graph.edge_weight is not None or graph is not edge_index.graph):
            # Neither the graph's own weights, nor the planning that pays only for a lasting graph.
            weight = x.own.new_ones(len(graph.edge_ids))
        rows = x.own if weight is None else x.own.to(torch.result_type(x.own, weight))
        y = dist_aggregate(rows, graph, weight, dim=x.axis, reduce=reduce)
        return split(y, target, x.axis)
