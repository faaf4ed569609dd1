"""A graph whose self loops are replaced by one for each node, as attention layers want it."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from .._control import operation
from .._engine import Plan
from .._job import current_job
from ..graph import DistGraph
from ..partition import Partition

_OP = "GATConv (adding self loops)"


class Looped:
    """Old edges keep their ids and order. Node i's loop follows them, with the id `num_edges + i`.

    As in PyG, the loops of a bipartite graph join the nodes of equal id.

    Attributes:
        graph: with the new loops.
        kept: for each of this rank's old edges, whether it was no self loop.
    """

    def __init__(self, graph: DistGraph, kept: Tensor, old_edges: int) -> None:
        self.graph, self.kept, self._old_edges = graph, kept, old_edges

    def arrange(self, per_old_edge: Tensor, per_node: Tensor) -> Tensor:
        """A row for each of this rank's new edges. A loop takes its node's. Not collective."""
        return torch.cat([per_old_edge, per_node]).index_select(0, self._places)

    @functools.cached_property
    def _places(self) -> Tensor:
        with torch.inference_mode(False):
            places = self.graph.dst._gather.slots.long() + len(self.kept)
            places[self.graph.edge_ids < self._old_edges] = self.kept.nonzero().view(-1)
        return places


_looped: weakref.WeakKeyDictionary[DistGraph, Looped] = weakref.WeakKeyDictionary()


def with_self_loops(graph: DistGraph) -> Looped:
    """Collective at the first call for a graph. That is safe because each use is a checked call."""
    if graph not in _looped:
        with torch.inference_mode(False), torch.no_grad():
            _looped[graph] = _build(graph)
    return _looped[graph]


@operation("plan", calls=0)
def _build(graph: DistGraph) -> Looped:
    group = current_job().graph

    def numbers(partition: Partition) -> Tensor:
        return torch.arange(*partition.offsets[group.rank : group.rank + 2], device=group.device)

    sources, targets, ids = numbers(graph.src_partition), numbers(graph.partition), graph.node_ids
    twins = sources  # for each destination, the source of the same id, or -1
    if graph._sources is not graph._targets:
        by_id = Partition.even(graph.src_partition.total, group.size)
        table = Plan(graph.src_node_ids, by_id)._gather.apply(_OP, sources + 1, True)
        twins = Plan(ids, by_id, "ignore")._gather.apply(_OP, table, False) - 1
    # A gather per edge would leave its buffer idle among the recycled outputs.
    src = graph.src._gather.halo.apply(_OP, sources, False).index_select(0, graph.src._gather.slots)
    dst = graph.dst._gather.slots
    kept, looping = src != twins.index_select(0, dst), twins >= 0
    src = torch.cat([src[kept], twins[looping]])
    dst = torch.cat([targets.index_select(0, dst[kept]), targets[looping]])
    edge_ids = torch.cat([graph.edge_ids[kept], ids[looping] + graph.num_edges])
    looped = DistGraph.__new__(DistGraph)
    looped._assemble(graph.num_nodes, graph._sources, graph._targets, src, dst, edge_ids)
    return Looped(looped, kept, graph.num_edges)
