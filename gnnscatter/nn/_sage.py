"""The GraphSAGE convolution of Hamilton, Ying and Leskovec."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..control import operation
from ..graph import DistGraph
from ..kernels import ACCUMULATOR
from ..mesh import _mesh
from ..ops._aggregate import aggregate_halo, in_degree
from ..ops._rows import rows_back, rows_first
from ._inputs import Sides, checked_sides, dense, fit, like_input
from ._linear import linear

_OP = "dist_aggregate"
_AGGREGATIONS = ("mean", "sum", "add", "max", "min")


class SAGEConv(nn.Module):
    """`y = aggr(neighbours' x) W_l^T + b + x W_r^T`, with PyG's options, results and state_dict.

    Calling it is collective over the graph group. A sum or mean is taken on the narrower side of
    `W_l`. As in PyG, the graph's weights are ignored.

    Args:
        in_channels: the input's width, a pair for sources and destinations, or -1 to take it from
            the first input.
        aggr: "mean", "sum", "max" or "min", or a list of these, whose results are concatenated.
        normalize: scale each output row to length 1.
        root_weight: add the node's own features through `W_r`.
        project: pass the sources through a linear layer and a ReLU first.

    Example:
        >>> y = gs.nn.SAGEConv(16, 32)(graph.shard(x), graph)
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: str | Sequence[str] = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self._ways = tuple(aggr) if isinstance(aggr, list | tuple) else (aggr,)
        if not self._ways or any(way not in _AGGREGATIONS for way in self._ways):
            raise NotImplementedError(
                f"SAGEConv's aggr must be one of {', '.join(_AGGREGATIONS)} or a list of them, but "
                f"is {aggr!r}; for others, use PyG's SAGEConv with gs.parallelize"
            )
        sources, targets = (in_channels,) * 2 if isinstance(in_channels, int) else in_channels
        if project and sources < 0:
            raise ValueError("project=True needs the sources' in_channels, but it is -1; give it")
        self.in_channels, self.out_channels, self.aggr = in_channels, out_channels, aggr
        self.normalize, self.root_weight, self.project = normalize, root_weight, project
        if project:
            self.lin = dense(sources, sources, True)
        self.lin_l = dense(sources * len(self._ways), out_channels, bias)
        if root_weight:
            self.lin_r = dense(targets, out_channels)

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does. Not collective."""
        for lin in self.children():
            lin.reset_parameters()  # type: ignore[operator]

    def forward(self, x: Sides, graph: DistGraph) -> Any:
        """`x` is `[rows, in_channels]` or `[B, rows, in_channels]`, or a pair of such.

        A pair holds the sources, and the destinations or None.
        """
        sources, targets, dim = self._checked(x, graph)
        if self.project:
            sources = linear(sources, self.lin.weight, self.lin.bias).relu()
        weight, bias = self.lin_l.weight, self.lin_l.bias
        own = None
        if self.root_weight and targets is not None:
            # First, so that its backward comes last, when the aggregation's buffers are free.
            own, bias = linear(targets, self.lin_r.weight, bias), None
        # On a tie, projecting first saves keeping the aggregate, unless nothing else needs the
        # aggregation's backward.
        narrows = weight.shape[0] < weight.shape[1] + sources.requires_grad
        if narrows and self._ways in [("mean",), ("sum",), ("add",)]:
            y = _aggregate(linear(sources, weight), dim, graph, self._ways[0])
            y = y if bias is None else y.add_(bias)
        else:
            parts = [_aggregate(sources, dim, graph, way) for way in self._ways]
            y = linear(parts[0] if len(parts) == 1 else torch.cat(parts, -1), weight, bias)
        y = y if own is None else y.add_(own)
        return like_input(x, F.normalize(y, dim=-1) if self.normalize else y, graph, dim)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, aggr={self.aggr}"

    @operation(_OP, calls=0)
    def _checked(self, x: Sides, graph: DistGraph) -> tuple[Tensor, Tensor | None, int]:
        mesh = _mesh()
        with mesh._graph.checking():
            sources, targets, dim = checked_sides(x, graph, mesh)
            fit(self, "x", self.lin_l, sources, len(self._ways))
            if self.root_weight and targets is not None:
                fit(self, "x[1]", self.lin_r, targets)
        return sources, targets, dim


@operation(_OP)
def _aggregate(x: Tensor, dim: int, graph: DistGraph, way: Any) -> Tensor:
    x, total = rows_first(x, dim), ACCUMULATOR[x.dtype]
    if way in ("max", "min"):
        return rows_back(aggregate_halo(_OP, x.to(total), graph, None, way).to(x.dtype), dim)
    if way == "mean":  # as weights, so that the backward has no pass of its own for the division
        matrix = graph._matrix(
            ("mean", total),
            lambda: (in_degree(graph, total).reciprocal()[graph.dst._gather.slots],),
        )
    else:
        matrix = graph._matrix(None, lambda: (None,))
    return rows_back(matrix.apply(_OP, x, False), dim)
