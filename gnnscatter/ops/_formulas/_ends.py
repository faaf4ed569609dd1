"""The nodes that an index names, and the tiles of its entries. Nothing here communicates."""

from __future__ import annotations

import weakref
from itertools import pairwise

import torch
from torch import Tensor

from ..._kernels import Ends, refuse_capture
from ..._plan import Plan, PlanState, state_of_plan
from ..._torchlib import new_handle

# Of a tile's widest tensor. On a CPU a few such tensors stay in the cache. On a GPU a pass over one
# takes several times as long as a launch.
_BYTES_PER_THREAD, _BYTES_ON_A_GPU = 1 << 20, 1 << 26
_FEWEST_EDGES = 512  # else the calls of a wide formula cost more than their work


def tile_bytes(device: torch.device) -> int:
    return _BYTES_ON_A_GPU if device.type == "cuda" else _BYTES_PER_THREAD


def tile_edges(row_bytes: int, device: torch.device) -> int:
    """A power of two, so that a plan keeps few tilings."""
    budget = tile_bytes(device) * (1 if device.type == "cuda" else torch.get_num_threads())
    return 1 << max(budget // max(row_bytes, 1), _FEWEST_EDGES).bit_length() - 1


class End:
    """One end of this rank's edges, as a table of the nodes there and a place in it for each edge.

    The table has each such node once, own or remote. It leaves out nodes without an edge here,
    whose NaN would otherwise reach the parameters' gradients.

    Attributes:
        handle: of the plan that gathers the table, and scatters one.
        gathering: the gather operator's arguments for that.
        nodes, own: the number of the table's rows, and of all nodes that this rank owns.
        crosses: whether any rank's edges name a remote node.
        tilings: those that this end's edges have been cut into.
    """

    def __init__(self, state: PlanState) -> None:
        refuse_capture(state.gather.slots.device)
        distinct, self.places = state.gather.distinct()
        self.handle = new_handle(state.by_distinct_rows(distinct))
        self.nodes, self.own = len(distinct.slots), distinct.own_rows
        self.gathering = self.handle, self.nodes, False
        self.crosses = bool(distinct.routes[0].largest_inbox)
        self.degree = torch.bincount(self.places, minlength=self.nodes)
        self.tilings: dict[tuple[int, bool], Tiling] = {}

    @staticmethod
    def of(plan: Plan) -> End:
        if (state := state_of_plan(plan)).end is None:
            with torch.inference_mode(False):
                state.end = End(state)
        return state.end

    def tiling(self, size: int, whole_nodes: bool = False) -> Tiling:
        """With `whole_nodes`, the edges of a node at this end are all in one tile."""
        if (size, whole_nodes) not in self.tilings:
            refuse_capture(self.places.device)
            with torch.inference_mode(False):
                self.tilings[size, whole_nodes] = (
                    self._by_node(size) if whole_nodes else Tiling.even(len(self.places), size)
                )
        return self.tilings[size, whole_nodes]

    def _by_node(self, size: int) -> Tiling:
        if not self.nodes:
            return Tiling([])
        stops, places = self.degree.cumsum(0), self.places
        wanted = torch.tensor([span.stop for span in Tiling.even(len(places), size).tiles])
        cuts = stops[torch.searchsorted(stops, wanted.to(stops.device))].unique_consecutive()
        spans = [slice(*pair) for pair in pairwise([0, *cuts.tolist()])]
        if (places.diff() >= 0).all():
            return Tiling(spans)
        order = places.argsort(stable=True)
        return Tiling([order[span] for span in spans])


class Tiling:
    """`tiles` has the edges of each tile: a range of them, or their places."""

    def __init__(self, tiles: list) -> None:
        self.tiles = tiles
        self._ends: weakref.WeakKeyDictionary[End, list[Ends]] = weakref.WeakKeyDictionary()

    @classmethod
    def even(cls, edges: int, size: int) -> Tiling:
        count = -(-edges // size)
        return cls([slice(i * edges // count, (i + 1) * edges // count) for i in range(count)])

    def ends(self, end: End) -> list[Ends]:
        """For each tile, the places in that end's table."""
        if end not in self._ends:
            with torch.inference_mode(False):
                self._ends[end] = [Ends(end.places[tile]) for tile in self.tiles]
        return self._ends[end]


def rows_in(tile: slice | Tensor, rows: Tensor, axis: int) -> Tensor:
    if isinstance(tile, slice):
        return rows.narrow(axis, tile.start, tile.stop - tile.start)
    return rows.index_select(axis, tile)
