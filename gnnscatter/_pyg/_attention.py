"""PyG's attention layers on the fused kernels. Any call that these don't cover is PyG's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat import has_hooks, without_torch_function
from .._parallel import Override
from ..graph import DistGraph
from ..nn import attention_scores, loop_attributes
from ..ops import (
    additive_attention,
    dist_attention,
    dist_message,
    drop,
    random_seed,
    with_self_loops,
)
from ..tensor import RowShardedTensor, graph_of, rows_of, run_with_parameters, split
from ._fused import pyg_owner, reduction_of

#: Takes the layer, this rank's sources and destinations, the graph and its edges' attributes.
_Local = Callable[[Any, Tensor, Tensor, DistGraph, Any], Tensor]


def attention_forward(call: Override, *args: Any, **kwargs: Any) -> Any:
    layer: Any = call.module
    (name,), given = call.options, call.signature.bind(*args, **kwargs).arguments
    x, edge_index, attributes = given["x"], given["edge_index"], given.get("edge_attr")
    pair, graph = tuple(x) if isinstance(x, tuple | list) else (x, x), graph_of(edge_index)
    if (
        graph is None
        or given.get("size") is not None
        or given.get("return_attention_weights") is not None
        or not _is_unchanged(layer, name)
        or any(map(nn.parameter.is_lazy, layer.parameters()))
        or len(pair) != 2
        or not all(map(_is_matrix, pair))
        or (attributes is None) != (layer.lin_edge is None)
        or (attributes is not None and (attributes.dim() != 2 or graph.is_bipartite))
        or not all(
            t.rows.same(end) for t, end in zip(pair[::-1], edge_index.rows.ends, strict=True)
        )
    ):
        return call.original(*args, **kwargs)

    def on_rows(sources: Any, targets: Any, attributes: Tensor | None) -> Tensor:
        attributes = None if attributes is None else rows_of(attributes, edge_index.rows, 0)
        with without_torch_function():
            y = LAYERS[name](layer, sources.own, targets.own, graph, attributes)
        return split(y, targets.rows, 0)

    return run_with_parameters(layer, on_rows, (*pair, attributes))


def _is_matrix(x: object) -> bool:
    return isinstance(x, RowShardedTensor) and (x.axis, x.dim()) == (0, 2)


def _is_unchanged(layer: Any, name: str) -> bool:
    """Whether the layer computes what PyG's class of that name does, with nobody watching."""
    return (
        (layer.flow, reduction_of(layer)) == ("source_to_target", "sum")
        and (pyg_owner(layer, "message"), pyg_owner(layer, "update")) == (name, "MessagePassing")
        and pyg_owner(layer, "edge_update") in (name, "MessagePassing")
        and all(map(_is_a_plain_part, layer.children()))
    )


def _is_a_plain_part(part: nn.Module) -> bool:
    """Those are called on this rank's plain rows, so each must be known to treat a row alone."""
    is_linear = type(part).forward is nn.Linear.forward or pyg_owner(part, "forward") == "Linear"
    is_known = is_linear or pyg_owner(part, "forward") == "SumAggregation"
    return is_known and not has_hooks(part) and "forward" not in vars(part)


def _gat(layer: Any, sources: Tensor, targets: Tensor, graph: DistGraph, attributes: Any) -> Tensor:
    values = _heads(layer, (layer.lin or layer.lin_src)(sources))
    own = values
    if targets is not sources or layer.lin is None:
        own = _heads(layer, (layer.lin or layer.lin_dst)(targets))
    graph, attributes = _with_loops(layer, graph, attributes)
    if attributes is not None:
        attributes = _scores(layer, attributes, layer.lin_edge, layer.att_edge)
    scores = _scores(layer, own, None, layer.att_dst), _scores(layer, values, None, layer.att_src)
    options = {"negative_slope": layer.negative_slope, "mask": _mask(layer, graph, values)}
    return _finish(
        layer, additive_attention(*scores, values, graph, edge=attributes, **options), targets
    )


def _scores(layer: Any, rows: Tensor, lin: Any, att: Tensor) -> Tensor:
    """`<lin(rows), att>` for each head. Halves are rounded where PyG rounds them."""
    is_wide = rows.dtype is att.dtype and rows.itemsize > 2
    is_wide = is_wide and not torch.is_autocast_enabled(rows.device.type)
    if is_wide and (lin is None or lin.bias is None):
        return attention_scores(rows.flatten(1), lin, att)
    return ((rows if lin is None else _heads(layer, lin(rows))) * att).sum(2)


def _gatv2(
    layer: Any, sources: Tensor, targets: Tensor, graph: DistGraph, attributes: Any
) -> Tensor:
    values = _heads(layer, layer.lin_l(sources))
    shared = layer.share_weights and targets is sources
    own = values if shared else _heads(layer, layer.lin_r(targets))
    graph, attributes = _with_loops(layer, graph, attributes)

    def logit(u: Tensor, v: Tensor, *edge: Tensor) -> Tensor:
        total = u + v + _heads(layer, layer.lin_edge(*edge)) if edge else u + v
        return (F.leaky_relu(total, layer.negative_slope) * layer.att).sum(2)

    edge_rows = () if attributes is None else (attributes,)
    _, logits = dist_message(logit, (values, own), graph, *edge_rows, return_messages=True)
    nothing = [t.new_zeros(t.shape[:2]) for t in (own, values)]
    options: Any = {"edge": logits, "negative_slope": 1, "mask": _mask(layer, graph, values)}
    return _finish(
        layer, additive_attention(nothing[0], nothing[1], values, graph, **options), targets
    )


def _transformer(
    layer: Any, sources: Tensor, targets: Tensor, graph: DistGraph, attributes: Any
) -> Tensor:
    query = _heads(layer, layer.lin_query(targets))
    key, value = _heads(layer, layer.lin_key(sources)), _heads(layer, layer.lin_value(sources))
    edge = None if attributes is None else _heads(layer, layer.lin_edge(attributes))
    y = dist_attention(query, key, value, graph, edge=edge, mask=_mask(layer, graph, value))
    y = y.flatten(1) if layer.concat else y.mean(1)
    if not layer.root_weight:
        return y
    own = layer.lin_skip(targets)
    if layer.lin_beta is None:
        return y + own
    gate = layer.lin_beta(torch.cat([y, own, y - own], 1)).sigmoid()
    return gate * own + (1 - gate) * y


LAYERS: dict[str, _Local] = {"GATConv": _gat, "GATv2Conv": _gatv2, "TransformerConv": _transformer}


def _heads(layer: Any, rows: Tensor) -> Tensor:
    return rows.unflatten(1, (layer.heads, layer.out_channels))


def _with_loops(layer: Any, graph: DistGraph, attributes: Any) -> tuple[DistGraph, Any]:
    if not layer.add_self_loops:
        return graph, attributes
    looped = with_self_loops(graph)
    if attributes is not None:
        loops = loop_attributes(attributes, graph, looped, layer.fill_value)
        attributes = looped.arrange(attributes, loops.to(attributes.dtype))
    return looped.graph, attributes


def _mask(layer: Any, graph: DistGraph, like: Tensor) -> Tensor | None:
    F.dropout(torch.empty(0), layer.dropout, layer.training)  # checks it
    if not layer.training or not layer.dropout:
        return None
    ids, dtype = graph.edge_ids, torch.promote_types(like.dtype, torch.float32)
    return drop(ids.new_ones(len(ids), layer.heads, dtype=dtype), layer.dropout, ids, random_seed())


def _finish(layer: Any, y: Tensor, targets: Tensor) -> Tensor:
    y = y.flatten(1) if layer.concat else y.mean(1)
    y = y if layer.res is None else y + layer.res(targets)
    return y if layer.bias is None else y + layer.bias
