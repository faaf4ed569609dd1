"""The graph convolution of Kipf and Welling."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._control import INPUT_ERRORS, operation
from .._engine import Epilogue
from .._job import current_job
from .._kernels import ACCUMULATOR
from ..graph import DistGraph
from ..ops import Rows, aggregate_halo, checked_sources, per_row, rewrap, rows_back, rows_first
from ..tensor import DistTensor
from ._linear import linear

_OP = "dist_aggregate"


class GCNConv(nn.Module):
    """`y = D^-1/2 (A + I) D^-1/2 x W^T + b`, with the options, results and state_dict of PyG's.

    Calling it is collective over the graph group. It aggregates on the narrower side of `W`.

    Args:
        in_channels: the input's width, or -1 to take it from the first input.
        improved: added self loops weigh 2. As in PyG, this applies only to a graph with weights.
        cached: has no effect. The normalisation of a graph's own weights is always kept with the
            graph, and weights passed to a call are always normalised anew.
        add_self_loops: give each node exactly one self loop; an existing one keeps its weight.
            Default: as `normalize`.
        normalize: scale by the in-degrees, as above.

    Example:
        >>> y = gs.nn.GCNConv(16, 32)(graph.shard(x), graph)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if add_self_loops and not normalize:
            raise ValueError(
                "add_self_loops=True needs normalize=True, as in PyG; add the loops to the graph"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.improved, self.cached, self.normalize = improved, cached, normalize
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.lin: nn.Linear = (
            nn.Linear(in_channels, out_channels, bias=False)
            if in_channels >= 0
            else nn.LazyLinear(out_channels, bias=False)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot weights and a zero bias. Not collective."""
        if not nn.parameter.is_lazy(self.lin.weight):
            nn.init.xavier_uniform_(self.lin.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Rows, graph: DistGraph, edge_weight: Tensor | None = None) -> Rows:
        """`x` is `[rows, in_channels]` or `[B, rows, in_channels]`; `edge_weight` is `[E]`."""
        rows, dim = self._checked(x, graph, edge_weight)
        weight = self.lin.weight
        if torch.is_autocast_enabled(rows.device.type):  # round where PyG does
            y = self._propagate(linear(rows, weight), dim, graph, edge_weight, None)
            y = y if self.bias is None else y + self.bias
        elif weight.shape[1] <= weight.shape[0]:
            # On a tie too: if x needs no gradient, the backward then has nothing to aggregate.
            y = linear(self._propagate(rows, dim, graph, edge_weight, None), weight, self.bias)
        else:
            y = self._propagate(linear(rows, weight), dim, graph, edge_weight, self.bias)
        return rewrap(x, y, graph.partition, dim)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"

    @operation(_OP, calls=0)
    def _checked(
        self, x: Tensor | DistTensor, graph: DistGraph, edge_weight: Tensor | None
    ) -> tuple[Tensor, int]:
        job = current_job()
        try:
            rows, dim = checked_sources(x, graph, edge_weight, -2, job)
            if nn.parameter.is_lazy(self.lin.weight):
                self.lin(rows.detach().narrow(dim, 0, 0).to(self.lin.weight.dtype))
                nn.init.xavier_uniform_(self.lin.weight)
            check_features(self, rows, self.lin.weight)
            weight = graph.edge_weight if edge_weight is None else edge_weight
            if weight is not None and weight.dim() != 1:
                raise ValueError(f"GCNConv needs one weight per edge, but got {list(weight.shape)}")
            if self.normalize and graph._sources is not graph._targets:
                raise ValueError(
                    f"GCNConv cannot normalise a bipartite graph ({graph.num_nodes} nodes); "
                    "pass normalize=False, or use gs.dist_aggregate"
                )
        except INPUT_ERRORS as error:
            job.graph.refuse(error)
        return rows, dim

    @operation(_OP)
    def _propagate(
        self, x: Tensor, dim: int, graph: DistGraph, edge_weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        x, total = rows_first(x, dim), ACCUMULATOR[x.dtype]
        given = graph.edge_weight if edge_weight is None else edge_weight
        loop = (2.0 if self.improved and given is not None else 1.0) * self.add_self_loops

        def weights() -> tuple[Tensor | None, Tensor | None]:
            weight = None if given is None else given.to(total)
            return _normalised(graph, weight, loop, total) if self.normalize else (weight, None)

        if edge_weight is None:
            key = ("gcn", loop, total) if self.normalize else None if given is None else total
            bias = None if bias is None else bias.to(total).expand(x.shape[1:]).contiguous()
            return rows_back(
                graph._matrix(key, weights).apply(_OP, x, False, Epilogue(bias=bias)), dim
            )
        weight, diagonal = weights()
        y = aggregate_halo(_OP, x, graph, weight)
        y = y if diagonal is None else torch.addcmul(y, per_row(diagonal, y), x.to(total))
        return rows_back((y if bias is None else y + bias).to(x.dtype), dim)


def check_features(layer: nn.Module, x: Tensor, weight: Tensor) -> None:
    """Check `x` against a linear layer's weight before one rank fails alone in the product."""
    name = type(layer).__name__
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must have {name}'s {weight.shape[1]} input channels in its last dimension, but has "
            f"the shape {list(x.shape)}"
        )
    mixed = torch.is_autocast_enabled(x.device.type) and x.is_floating_point()
    if (x.dtype != weight.dtype and not mixed) or x.device != weight.device:
        raise TypeError(
            f"x must be like {name}'s parameters, {weight.dtype} on {weight.device}, but is "
            f"{x.dtype} on {x.device}; convert one of them with .to()"
        )


def _normalised(
    graph: DistGraph, weight: Tensor | None, loop: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Collective. The edges' normalised weights, and the diagonal that stands for self loops."""
    src, dst, op = graph.src._gather, graph.dst._gather, "GCNConv (normalising)"
    if weight is None:
        weight = torch.ones_like(src.slots, dtype=dtype)
    diagonal = weight.new_full((dst.own_rows,), loop)
    if loop:
        is_loop, nodes, last = graph._loops
        diagonal = diagonal.index_put((nodes,), weight.index_select(0, last))  # as in PyG
        weight = weight.masked_fill(is_loop, 0)
    degree = dst.apply(op, weight, True) + diagonal
    scale = degree.masked_fill(degree == 0, 1).rsqrt().masked_fill(degree == 0, 0)
    weight = src.apply(op, scale, False) * weight * dst.apply(op, scale, False)
    return weight, scale * diagonal * scale if loop else None
