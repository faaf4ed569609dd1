"""The graph attention layer of Veličković and others."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import comm, ops
from ..graph import DistGraph
from ..ops import accumulator, dist_aggregate, dist_gather, dist_scatter, dist_softmax, linear
from ._dropout import attention_dropout, attention_mask
from ._inputs import Sides, check_one_of, checked_sides, dense, fit

_FILLS = {"mean": "mean", "sum": "sum", "add": "sum", "max": "amax", "min": "amin", "mul": "prod"}


class GATConv(nn.Module):
    """Attention over each node's incoming edges, with the options, results and state_dict of PyG's.

    Calling it is collective over the graph group. It keeps nothing per edge, or with dropout or
    `edge_dim` a number per edge and head. As in PyG, the graph's weights are ignored.

    Args:
        in_channels: the input's width, a pair for sources and destinations, or -1 to take it from
            the first input.
        concat: join the heads' results; otherwise average them.
        dropout: on the attention weights. As with `gs.nn.Dropout`, the mask goes by the edge's id.
        add_self_loops: replace the graph's self loops by one for each node.
        edge_dim: the width of `edge_attr`, if attention is to depend on it.
        fill_value: the `edge_attr` of those loops: a number, a tensor, or the "mean", "sum", "max",
            "min" or "mul" of the node's other incoming edges.
        residual: add a linear map of the node's own input.

    Example:
        >>> y = gs.nn.GATConv(16, 8, heads=4)(graph.shard(x), graph)
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str | None = "mean",
        bias: bool = True,
        residual: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(fill_value, str):
            check_one_of("fill_value", fill_value, _FILLS)
        self.in_channels, self.out_channels, self.heads = in_channels, out_channels, heads
        self.concat, self.negative_slope, self.residual = concat, negative_slope, residual
        self.add_self_loops, self.edge_dim, self.fill_value = add_self_loops, edge_dim, fill_value
        shared, width = isinstance(in_channels, int), heads * out_channels
        sources, targets = (in_channels,) * 2 if isinstance(in_channels, int) else in_channels
        self.lin = dense(sources, width) if shared else None
        self.lin_src = None if shared else dense(sources, width)
        self.lin_dst = None if shared else dense(targets, width)
        self.lin_edge = None if edge_dim is None else dense(edge_dim, width)
        self.res = dense(targets, width if concat else out_channels) if residual else None
        shape = (1, heads, out_channels)
        self.att_src, self.att_dst = (nn.Parameter(torch.empty(shape)) for _ in range(2))
        self.att_edge = None if edge_dim is None else nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(width if concat else out_channels)) if bias else None
        self.attention_dropout = attention_dropout(dropout)
        self.reset_parameters()

    @property
    def dropout(self) -> float:
        return self.attention_dropout.p

    @dropout.setter
    def dropout(self, p: float) -> None:
        self.attention_dropout.p = p

    def reset_parameters(self) -> None:
        """Glorot weights and a zero bias. Not collective."""
        for lin in self.lin, self.lin_src, self.lin_dst, self.lin_edge, self.res:
            if lin is not None and not nn.parameter.is_lazy(lin.weight):
                nn.init.xavier_uniform_(lin.weight)
        bound = math.sqrt(6 / (self.heads + self.out_channels))
        for att in self.att_src, self.att_dst, self.att_edge:
            if att is not None:
                nn.init.uniform_(att, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @ops.profiled("GATConv")
    @ops.takes_dist_tensors(x="nodes", edge_attr="edges")
    def forward(
        self,
        x: Sides,
        graph: DistGraph,
        edge_attr: Tensor | None = None,
        *,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """`x` is `[rows, in_channels]`, or a pair: the sources, and the destinations or None.

        `edge_attr` is `[E, edge_dim]`, in the order of `graph.edge_ids`. With
        `return_attention_weights` the result is `(y, (edge_index, weights))` for this rank's
        edges, added loops included, in the caller's node numbers.
        """
        with comm.checking():
            sources, targets, attributes = self._checked(x, graph, edge_attr)
        looped = ops.with_self_loops(graph) if self.add_self_loops else None
        edges = graph if looped is None else looped.graph
        values, by_source, by_target = self._project(sources, targets)
        if by_target is None:
            by_target = by_source.new_zeros(graph.node_ids.shape[0], self.heads)
        values = values.unflatten(1, self.att_src.shape[1:])
        by_edge, total = self._by_edge(attributes, graph, looped), accumulator(values.dtype)
        if return_attention_weights:
            logits = dist_gather(by_source, edges.src) + dist_gather(by_target, edges.dst)
            logits = logits if by_edge is None else logits + by_edge
            weights = dist_softmax(F.leaky_relu(logits, self.negative_slope), edges.dst)
            weights = self.attention_dropout(weights, edges.edge_ids)
            y = dist_aggregate(values, edges, weights, dtype=total)
        else:
            mask = attention_mask(self.attention_dropout, edges, self.heads, total)
            options: Any = {"negative_slope": self.negative_slope, "mask": mask, "dtype": total}
            y = ops.additive_attention(by_target, by_source, values, edges, edge=by_edge, **options)
        y = y if self.concat else y.mean(1)
        if self.res is not None and targets is not None:
            y += linear(targets, self.res.weight).unflatten(1, y.shape[1:])
        if self.bias is not None:
            y += self.bias.view(y.shape[1:])
        y = y.flatten(1).to(self.att_src.dtype)
        if not return_attention_weights:
            return y
        ends = (edges.src, edges.src_node_ids), (edges.dst, edges.node_ids)
        edge_index = torch.stack([dist_gather(ids, plan) for plan, ids in ends])
        return y, (edge_index, weights.to(y.dtype))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"

    def _project(
        self, sources: Tensor, targets: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The sources' messages, and each side's share of the logits."""
        lin: Any = self.lin or self.lin_src
        values = linear(sources, lin.weight)
        src_side, dst_side = (sources, lin), (targets, self.lin or self.lin_dst)
        if values.shape[1] < sources.shape[1]:  # start from the narrower rows
            src_side = (values.to(accumulator(lin.weight.dtype)), None)
            dst_side = src_side if targets is sources and self.lin else dst_side
        by_target = None if targets is None else attention_scores(*dst_side, self.att_dst)
        return values, attention_scores(*src_side, self.att_src), by_target

    def _by_edge(self, attributes: Tensor | None, graph: DistGraph, looped: Any) -> Tensor | None:
        """Collective. The edges' share of the logits, for those of `looped` if that is not None."""
        if attributes is None:
            return None
        scores = attention_scores(attributes, self.lin_edge, self.att_edge)
        if looped is None:
            return scores
        loops = loop_attributes(attributes, graph, looped, self.fill_value)
        return looped.arrange(scores, attention_scores(loops, self.lin_edge, self.att_edge))

    def _checked(
        self, x: Sides, graph: DistGraph, edge_attr: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        sources, targets, dim = checked_sides(x, graph)
        if dim or sources.dim() != 2:
            raise ValueError(
                f"GATConv needs x of the shape [rows, channels], as in PyG, but got "
                f"{list(sources.shape)}; call it for each sample"
            )
        attributes = None
        if edge_attr is not None and self.lin_edge is not None:
            edges, why = graph.edge_ids.shape[0], "as graph.edge_ids has"
            attributes, _ = ops.local_rows("edge_attr", edge_attr, 0, edges, why)
            attributes = attributes[:, None] if attributes.dim() == 1 else attributes.flatten(1)
        for name, lin, rows in (
            ("x", self.lin or self.lin_src, sources),
            ("x[1]", self.lin or self.lin_dst, targets),
            ("x[1]", self.res, targets),
            ("edge_attr", self.lin_edge, attributes),
        ):
            if lin is not None and rows is not None and fit(self, name, lin, rows):
                nn.init.xavier_uniform_(lin.weight)
        return sources, targets, attributes


def loop_attributes(attributes: Tensor, graph: DistGraph, looped: Any, fill: Any) -> Tensor:
    """Collective. The attributes of this rank's nodes' loops. Their edges are all here."""
    nodes, width = graph.node_ids.shape[0], attributes.shape[1]
    if fill is None or isinstance(fill, int | float):
        return attributes.new_full((), 1.0 if fill is None else fill).expand(nodes, width)
    if not isinstance(fill, str):
        value = torch.as_tensor(fill, dtype=attributes.dtype)
        return value.to(attributes.device).expand(nodes, width)
    wide = attributes.to(accumulator(attributes.dtype))
    if _FILLS[fill] in ("sum", "mean"):
        counted = torch.where(looped.kept[:, None], F.pad(wide, (0, 1), value=1), 0)
        sums, counts = dist_scatter(counted, graph.dst).split([width, 1], 1)
        return sums if _FILLS[fill] == "sum" else sums / counts.clamp(min=1)
    # Old loops go to a spare row.
    owner = dist_gather(torch.arange(nodes, device=wide.device), graph.dst)
    owner = owner.masked_fill(~looped.kept, nodes)
    start = wide.new_full((nodes + 1, width), fill == "mul")
    index = owner[:, None].expand_as(wide)
    return start.scatter_reduce(0, index, wide, _FILLS[fill], include_self=False)[:nodes]


def attention_scores(x: Any, lin: nn.Linear | None, att: Any) -> Tensor:
    """`<lin(x), att>` per head. Folding `att` into the weight skips the wide product."""
    att = att[0].to(accumulator(att.dtype))
    with torch.autocast(x.device.type, enabled=False):
        if lin is None:
            return linear(x, torch.block_diag(*att))
        return linear(x.to(att.dtype), (lin.weight.unflatten(0, att.shape) * att[..., None]).sum(1))
