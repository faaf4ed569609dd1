"""A rank's edges, cut into tiles. Building them is not collective, and a graph keeps them."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import Ends, refuse_capture
from ...graph import Topology

# Of a tile's widest tensor. On a CPU a few such tensors stay in the cache. On a GPU a pass over one
# takes several times as long as a launch.
_BYTES_PER_THREAD, _BYTES_ON_A_GPU = 1 << 20, 1 << 26
_FEWEST_EDGES = 256


def tile_edges(row_bytes: int, device: torch.device) -> int:
    """A power of two, so that a graph keeps few tilings."""
    budget = (
        _BYTES_ON_A_GPU if device.type == "cuda" else _BYTES_PER_THREAD * torch.get_num_threads()
    )
    return 1 << max(budget // max(row_bytes, 1), _FEWEST_EDGES).bit_length() - 1


class Side(NamedTuple):
    """The nodes at one end of the edges, without those of this rank's that have no edge there.

    Work on the nodes must skip those: a NaN in one would reach the parameters' gradients.
    """

    used: Tensor | None  # the places of the others among the rank's nodes; None if all
    nodes: int  # the number of this rank's nodes
    own: int  # how many of them are used; the ghosts' slots follow theirs
    slots: Tensor

    def compact(self, rows: Tensor, dim: int = 0) -> Tensor:
        return rows if self.used is None else rows.index_select(dim, self.used)

    def expand(self, rows: Tensor) -> Tensor:
        if self.used is None:
            return rows
        return rows.new_zeros(self.nodes, *rows.shape[1:]).index_copy_(0, self.used, rows)


class Tile(NamedTuple):
    """`ends` are the sources' and the destinations'. A local tile reads no ghost."""

    edges: slice
    ends: tuple[Ends, Ends]
    is_local: bool


class Tiling:
    def __init__(self, topology: Topology) -> None:
        refuse_capture(topology.edge_ids.device)
        ends = topology.src, topology.dst
        self.sides = [_side(end.slots, end.own_rows, end.all_rows) for end in ends]
        self._starts = topology.incoming.ptr
        self.degree = self.sides[1].compact(self._starts.diff())
        self._tiles: dict[tuple[int, bool], list[Tile]] = {}

    def tiles(self, size: int, whole_nodes: bool) -> list[Tile]:
        """In the edges' order. With `whole_nodes`, no destination's edges are in two tiles."""
        if (size, whole_nodes) not in self._tiles:
            refuse_capture(self._starts.device)
            with torch.inference_mode(False):
                self._tiles[size, whole_nodes] = self._cut(size, whole_nodes)
        return self._tiles[size, whole_nodes]

    def _cut(self, size: int, whole_nodes: bool) -> list[Tile]:
        sources, targets = self.sides
        if not (edges := len(sources.slots)):
            return []
        count = -(-edges // size)
        cuts = torch.arange(count + 1, device=self._starts.device) * edges // count
        if whole_nodes:
            cuts = self._starts[torch.searchsorted(self._starts, cuts)].unique_consecutive()
        ranges = [slice(*pair) for pair in pairwise(cuts.tolist())]
        local = (torch.stack([sources.slots[each].max() for each in ranges]) < sources.own).tolist()
        return [
            Tile(each, (Ends(sources.slots[each]), Ends(targets.slots[each])), is_local)
            for each, is_local in zip(ranges, local, strict=True)
        ]


def tiling_of(topology: Topology) -> Tiling:
    if topology.tiling is None:
        with torch.inference_mode(False):
            topology.tiling = Tiling(topology)
    return topology.tiling


def _side(slots: Tensor, count: int, with_ghosts: int) -> Side:
    is_used = torch.zeros(with_ghosts, dtype=torch.bool, device=slots.device)
    is_used[slots] = True
    used = is_used[:count].nonzero().view(-1)
    if len(used) == count:
        return Side(None, count, count, slots)
    numbers = is_used.cumsum(0).sub_(1).to(slots.dtype)
    return Side(used, count, len(used), numbers.index_select(0, slots))
