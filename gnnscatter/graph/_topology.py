"""This rank's edges, in the forms that kernels read. Each form is built at its first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import without_torch_function
from .._control import operation
from .._kernels import Csr, refuse_capture
from .._plan import Directory, Plan, state_of_plan
from ..partition import Partition, order_of
from ..tensor import Layout, constant, gathered
from ._matrix import Matrix
from ._partitioners import Nodes
from ._pulling import Pulling, choose_pulled


class Layouts(NamedTuple):
    """How DistTensors with a row for each of a graph's nodes or edges are spread."""

    sources: Layout
    destinations: Layout
    edges: Layout


class Topology:
    """What a graph's handle stands for.

    Attributes:
        plans: as `DistGraph.src` and `dst`.
        src, dst: their maps from the two kinds of nodes to the edges.
        sources, targets: the nodes of each kind; one object, unless the graph is bipartite.
        incoming: a row for each destination. Its entries are the edges in order, and name source
            slots: this rank's sources, and then the halo, the remote ones that it reads.
        num_nodes, num_edges, edge_ids, weight: as a DistGraph has them.
        with_self_loops: kept here by `gs.ops.with_self_loops`.
    """

    def __init__(
        self,
        num_nodes: int | tuple[int, int],
        plans: tuple[Plan, Plan],
        nodes: tuple[Nodes, Nodes],
        starts: Tensor,
        edge_ids: Tensor,
        weight: Tensor | None,
    ) -> None:
        self.plans, (self.sources, self.targets) = plans, nodes
        self.src, self.dst = (state_of_plan(plan).gather for plan in plans)
        self.num_nodes, self.num_edges = num_nodes, state_of_plan(plans[1]).entries.total
        self.incoming = Csr(starts, self.src.slots)
        self.edge_ids, self.weight = edge_ids, weight
        self.layouts = self._layouts()
        self.with_self_loops: Any = None
        self._matrices: dict[Hashable, Matrix] = {}
        self._directories: dict[Hashable, Directory] = {}
        self._in_degrees: dict[torch.dtype, Tensor] = {}

    def _layouts(self) -> Layouts:
        sources = targets = Layout.of(self.targets.partition)
        if self.sources is not self.targets:
            sources = Layout.of(self.sources.partition)
        entries = state_of_plan(self.plans[1]).entries
        edges = Layout(entries, self.edge_ids, ("edges", self.dst.number), (targets, sources))
        for plan, nodes in zip(self.plans, (sources, targets), strict=True):
            state_of_plan(plan).layouts = edges.without_memory(), nodes  # that will hold the plan
        return Layouts(sources, targets, edges)

    @functools.cached_property
    @operation("plan")
    def edge_index(self) -> Tensor:
        """Collective. This rank's edges, by the ids of their ends."""
        ends = list(zip(self.layouts[:2], self.plans, strict=True))
        with torch.inference_mode(False), without_torch_function():
            index = constant(torch.stack([gathered(nodes.ids, plan) for nodes, plan in ends]))
            for (nodes, plan), positions in zip(ends, index, strict=True):
                self.layouts.edges.know(nodes, positions, plan)
        return index

    def matrix(self, key: Hashable, weights: Callable[[], tuple[Tensor | None, ...]]) -> Matrix:
        """Collective. The linear map for fixed edge weights and, optionally, a diagonal.

        It is built at the first use of `key`. That is safe because each use is a checked call.
        """
        if key not in self._matrices:
            with torch.inference_mode(False), torch.no_grad():
                self._matrices[key] = self._build_matrix(weights)
        return self._matrices[key]

    def directory(self, partition: Partition) -> Directory:
        """Collective, after a checked call. For one of the graph's own partitions."""
        if (key := (partition, order_of(partition))) not in self._directories:
            self._directories[key] = Directory(partition)
        return self._directories[key]

    def in_degree(self, dtype: torch.dtype) -> Tensor:
        """At least 1, to divide by."""
        if dtype not in self._in_degrees:
            refuse_capture(self.edge_ids.device)
            with torch.inference_mode(False):
                self._in_degrees[dtype] = self.incoming.ptr.diff().clamp_(min=1).to(dtype)
        return self._in_degrees[dtype]

    @functools.cached_property
    def outgoing(self) -> tuple[Csr, Tensor]:
        """The transpose of `incoming`, and the edge behind each of its entries."""
        refuse_capture(self.edge_ids.device)
        edges = self.src.by_slot
        return Csr(edges.ptr, self.dst.slots.index_select(0, edges.col)), edges.col

    @functools.cached_property
    def self_loops(self) -> tuple[Tensor, Tensor]:
        """Which edges are self loops; each node's last one, or else the number of edges."""
        with torch.inference_mode(False):
            is_loop = self.src.slots == self.dst.slots
            loops = is_loop.nonzero().view(-1)
            nodes, counts = self.dst.slots[loops].unique_consecutive(return_counts=True)
            last = loops.new_full((self.dst.own_rows,), len(is_loop))
            return is_loop, last.index_put_((nodes,), loops[counts.cumsum(0) - 1])

    @operation("plan", calls=0)
    def _build_matrix(self, weights: Callable[[], tuple[Tensor | None, ...]]) -> Matrix:
        if (found := weights())[0] is None and None in self._matrices:
            return self._matrices[None]
        matrix = Matrix(self.src, self.dst, self._pulling, *found)
        return matrix if found[0] is not None else self._matrices.setdefault(None, matrix)

    @functools.cached_property
    def _pulling(self) -> Pulling:
        """Collective."""
        return choose_pulled(self.src, self.dst)
