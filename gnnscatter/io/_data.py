"""A whole graph in one process, and the rules that hold whichever file it came from."""

from __future__ import annotations

import dataclasses
import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_NODES = 2**32
MAX_EDGES = 2**36
# A node costs memory even if no edge names it, so a short file must not imply billions of them.
FREE_NODES = 100_000_000
NODES_PER_EDGE = 16
SPLITS = ("train_idx", "val_idx", "test_idx")


@dataclasses.dataclass(frozen=True, eq=False)
class GraphData:
    """What `gs.read_graph` returns: CPU tensors, or None for what the file lacks. Not collective.

    Attributes:
        edge_index: int64 `[2, E]`, sources then destinations.
        num_nodes: a count, or `(sources, destinations)` for a bipartite graph.
        edge_weight: `[E]` or `[E, H]`.
        x, y: features and labels, a row per (destination) node.
        train_idx, val_idx, test_idx: int64 node numbers.
        original_ids: after `relabel=True`, the file's id of each (destination) node.
        src_original_ids: the same for the sources of a bipartite graph.
    """

    edge_index: Tensor
    num_nodes: int | tuple[int, int]
    edge_weight: Tensor | None = None
    x: Tensor | None = None
    y: Tensor | None = None
    train_idx: Tensor | None = None
    val_idx: Tensor | None = None
    test_idx: Tensor | None = None
    original_ids: Tensor | None = None
    src_original_ids: Tensor | None = None


def sides(num_nodes: int | tuple[int, int]) -> tuple[int, int]:
    return (num_nodes[0], num_nodes[1]) if isinstance(num_nodes, tuple | list) else (num_nodes,) * 2


def node_limit(edges: int) -> int:
    """The most nodes that a file with so many edges, and no row per node, may have."""
    return min(max(FREE_NODES, NODES_PER_EDGE * edges), MAX_NODES)


def check_size(where: str, nodes: int, edges: int, rows_per_node: bool = False) -> None:
    """Refuse declared counts beyond the limits."""
    if not 0 <= edges <= MAX_EDGES:
        raise ValueError(
            f"{where}: the limit is 0 to {MAX_EDGES:,} edges, but {edges:,} are declared; "
            "correct the count, or give each rank's share to gs.DistGraph"
        )
    limit = MAX_NODES if rows_per_node else node_limit(edges)
    if not 0 <= nodes <= limit:
        raise ValueError(
            f"{where}: the limit for {edges:,} edges is 0 to {limit:,} nodes, but {nodes:,} are "
            "declared; correct the count, or number the nodes without gaps"
        )
    check_memory(where, f"{edges:,} edges", 16 * edges)


def check_memory(where: str, what: str, size: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise ValueError(
            f"{where}: the limit is this machine's {memory / 2**30:,.1f} GiB of memory, but {what} "
            f"would take {size / 2**30:,.1f} GiB; correct the size, or run `gnnscatter partition` "
            "on a larger machine"
        )


def lacks_reverse(edge_index: NDArray, nodes: int) -> NDArray[np.bool_]:
    """For each edge u -> v, whether there is no v -> u."""
    src, dst = edge_index.view(np.uint64)  # MAX_NODES squared just fits
    present, wanted = np.sort(src * np.uint64(nodes) + dst), dst * np.uint64(nodes) + src
    return present.take(np.searchsorted(present, wanted), mode="clip") != wanted


def with_reverses(data: GraphData, which: NDArray[np.bool_], sign: int = 1) -> GraphData:
    """Append the reverse of the chosen edges, with their weights times `sign`."""
    chosen, edges, weight = torch.from_numpy(which), data.edge_index, data.edge_weight
    return dataclasses.replace(
        data,
        edge_index=torch.cat([edges, edges[:, chosen].flip(0)], dim=1),
        edge_weight=None if weight is None else torch.cat([weight, sign * weight[chosen]]),
    )
