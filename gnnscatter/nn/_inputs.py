"""What the convolutions with a source and a destination side share: their inputs' checks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._checks import check_rows
from .._job import Job
from ..graph import DistGraph
from ..ops import checked_sources, unwrap
from ..tensor import DistTensor
from ._gcn import check_features

Features = Tensor | DistTensor
Sides = Features | tuple[Features, Features | None]


def dense(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """With -1 inputs, as in PyG, the width is taken from the first call."""
    return nn.Linear(inputs, outputs, bias) if inputs >= 0 else nn.LazyLinear(outputs, bias)


def fit(layer: nn.Module, name: str, lin: nn.Linear, x: Tensor, copies: int = 1) -> bool:
    """Check that `lin` takes `copies` of `x` side by side. Returns whether it got its shape now."""
    lazy = nn.parameter.is_lazy(lin.weight)
    if lazy:
        lin(torch.empty(0, copies * x.shape[-1], dtype=lin.weight.dtype, device=lin.weight.device))
    try:
        check_features(layer, x, lin.weight[:, : lin.weight.shape[1] // copies])
    except (TypeError, ValueError) as error:
        raise type(error)(name + str(error).removeprefix("x")) from None
    return lazy


def checked_sides(x: Sides, graph: DistGraph, job: Job) -> tuple[Tensor, Tensor | None, int]:
    """This rank's source rows, its destination rows if given, and the dimension of the rows."""
    paired = isinstance(x, tuple | list)
    sources, targets = x if isinstance(x, tuple | list) else (x, x)
    # These layers ignore the graph's weights, so stand-ins of the right shape are checked.
    edges = graph.src.shape if isinstance(graph, DistGraph) else ()
    ones = torch.ones((), dtype=torch.bool, device=job.device).expand(edges)
    source_rows, dim = checked_sources(sources, graph, ones, -2, job)
    if not paired and graph._sources is not graph._targets:
        raise ValueError(
            f"a bipartite graph ({graph.num_nodes} nodes) needs x as a pair; pass "
            "(x_sources, x_destinations) or (x_sources, None)"
        )
    if targets is None:
        return source_rows, None, dim
    target_rows = unwrap("x[1]", targets, -2, job.device)[0]
    why = "one for each of this rank's destination nodes"
    check_rows("x[1]", target_rows, -2, len(graph.node_ids), why)
    if source_rows.shape[:-2] != target_rows.shape[:-2]:
        raise ValueError(
            f"both sides of x must have the same batch, but have the shapes "
            f"{list(source_rows.shape)} and {list(target_rows.shape)}"
        )
    return source_rows, target_rows, dim


def like_input(x: Sides, y: Tensor, graph: DistGraph, dim: int) -> Features:
    spread = isinstance(x[0] if isinstance(x, tuple | list) else x, DistTensor)
    return DistTensor(y, graph.partition, dim) if spread else y
