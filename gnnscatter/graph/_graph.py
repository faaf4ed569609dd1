"""DistGraph: nodes and edges, each on the rank that owns it."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._checks import (
    check_choice,
    check_count,
    check_dim,
    check_index,
    check_range,
    check_rows,
    check_tensor,
)
from .._compat import opaque, without_torch_function
from .._control import Group, header, operation
from .._engine import owners_of
from .._job import current_job
from .._kernels import kernels_for, plain
from .._level import inside_rule
from .._plan import Plan, check_plan_job
from .._torchlib import new_handle, size_marker, target_of
from ..partition import Partition, order_of
from ..tensor import (
    DistTensor,
    Layout,
    RowShardedTensor,
    WholeTensor,
    as_shares,
    rank_local_whole,
    run_rule,
    split,
    traced,
)
from ..tensor import whole as all_rows
from ._partitioners import Nodes, Partitioner, assign, checksum, describe, has_two_sides, is_metis
from ._points import neighbours
from ._topology import Topology


class DistGraph:
    """A graph spread over a graph group. Building one is collective over that group.

    Each rank passes any share of the edges, so no rank needs the whole graph. The caller's number
    of an edge is its place in the shares, joined in rank order. An edge lives with its destination.
    A graph does not change: treat its attributes as read-only.

    Args:
        edge_index: `[2, E]`, sources then destinations, int32 or int64.
        num_nodes: a count, or `(sources, destinations)` for a bipartite graph.
        edge_weight: `[E]` or `[E, H]`, constant. Pass learned weights to each call instead.
        partitioner: "even", "balanced" (ranges with equal sums of in-degree + 1), a `Partition`,
            a tensor that names each node's rank, or another graph, to place the nodes as it or its
            `partition` does. A bipartite graph also takes a pair of these.
            "metis" makes equal sums with few edges between ranks; for that, the group's first rank
            holds all edges for a while. `gnnscatter partition` does the same ahead of the job.

    Attributes:
        partition, node_ids: the split of the (destination) nodes, and the caller's numbers of
            this rank's.
        src_partition, src_node_ids: the same for the sources; they differ only if bipartite.
        edge_ids, edge_weight: the caller's numbers of this rank's edges, and their weights or None.
        edge_index: the edges as a DistTensor, for code that is written for one process.
        src, dst: plans over this rank's edges, for `dist_gather` and `dist_scatter`.
        num_nodes, num_edges: of the whole graph.
        is_bipartite: whether the sources are other nodes than the destinations.
        shifts, unit_shifts: see `from_points`; None for other graphs.
    """

    shifts: Tensor | None = None
    unit_shifts: Tensor | None = None

    @operation("plan")
    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        edge_weight: Tensor | None = None,
        partitioner: _Placement | tuple[_Placement, _Placement] = "balanced",
    ) -> None:
        group = current_job().graph
        with group.checking():
            counts = checked_graph(edge_index, num_nodes, edge_weight)
            ways = tuple(map(_like, _per_side(partitioner, num_nodes), counts, (0, 1)))
            described = tuple(describe(*side, group) for side in zip(ways, counts, strict=True))
        weights = None if edge_weight is None else (edge_weight.dtype, *edge_weight.shape[1:])
        sides = 1 + has_two_sides(num_nodes, described)
        group.check_collective(
            header("DistGraph", nodes=counts, sides=sides, weights=weights, partitioner=described)
        )
        shares = Partition(group.all_gather_json(edge_index.shape[1]))
        with torch.inference_mode(False):  # a graph may be used for training later
            src, dst = (plain(ends).to(group.device, torch.int64) for ends in edge_index)
            layouts = assign(ways[:sides], counts[:sides], src, dst, group)
            (sources, src_numbers), (targets, numbers) = layouts[0], layouts[-1]
            src, dst = src_numbers(src), numbers(dst)
            ids = torch.arange(*shares.offsets[group.rank : group.rank + 2], device=group.device)
            columns = [src, dst, ids]
            if edge_weight is not None:
                columns.append(plain(edge_weight.detach().to(group.device)))
            del src, dst, ids, layouts, src_numbers, numbers
            _deliver(columns, targets.partition, group)
            self._adopt(_topology(num_nodes, sources, targets, *columns))

    @classmethod
    def from_global(
        cls,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        edge_weight: Tensor | None = None,
        partitioner: _Placement | tuple[_Placement, _Placement] = "balanced",
    ) -> DistGraph:
        """Build from the whole edge list, which all ranks pass. Collective over the group."""
        group = current_job().graph
        with group.checking():
            checked_graph(edge_index, num_nodes, edge_weight)
        edges = edge_index.shape[1]
        sums = checksum(edge_index.long()), None if edge_weight is None else checksum(edge_weight)
        group.check_collective(header("DistGraph.from_global", edges=edges, checksums=sums))
        mine = slice(*Partition.even(edges, group.size).offsets[group.rank : group.rank + 2])
        weight = None if edge_weight is None else edge_weight[mine]
        return cls(edge_index[:, mine], num_nodes, weight, partitioner)

    @classmethod
    @operation("plan")
    def from_points(
        cls,
        pos: Tensor,
        *,
        radius: float | None = None,
        k: int | None = None,
        batch: Tensor | None = None,
        cell: Tensor | ArrayLike | None = None,
        pbc: Tensor | ArrayLike | None = None,
    ) -> DistGraph:
        """Join points to their neighbours, placing them by position. Collective over the group.

        Each rank passes any share of the points, and a point's id is its place in the shares,
        joined in rank order. So `gs.dist_gather(share, graph.node_ids)` brings the positions, or
        any other rows, to their nodes. The edges and their ids are the same at any rank count.

        Args:
            pos: `[points, D]`.
            radius: join every pair of points that are at most this far apart, in both directions.
            k: join each point, as the destination, to its `k` nearest. Lower ids win a tie. With
                `radius`, only those of them that are within it.
            batch: `[points]`, integers. Only points with the same number are joined.
            cell: `[D, D]`, with a lattice vector in each row, for periodic space. Then a pair may
                be joined through several images, and a point to its own. `[samples, D, D]` gives
                each number in `batch` a cell. All ranks pass the same.
            pbc: which of the cell's vectors are periodic: a boolean, `[D]` or `[samples, D]`. By
                default all are. The others are not used, and may be zero.

        Returns:
            A graph in which `pos[src] - pos[dst] + graph.shifts` is each edge's vector. `shifts` is
            `[E, D]` and constant. It equals `graph.unit_shifts @ cell`, with each edge's own cell.
        """
        with torch.inference_mode(False):
            found = neighbours(pos, radius, k, batch, cell, pbc)
            nodes, graph = found.nodes, object.__new__(cls)
            plans = Plan(found.src, nodes.partition), Plan(found.dst, nodes.partition)
            parts = plans, (nodes, nodes), found.starts, found.ids, None
            graph._adopt(Topology(nodes.partition.total, *parts))
        graph.shifts, graph.unit_shifts = found.shifts, found.unit_shifts
        return graph

    def shard(self, whole: Tensor, dim: int = 0, side: str | None = None) -> Tensor:
        """This rank's rows of a tensor with a row per node, on its device. Not collective.

        `side` is "src" or "dst". A bipartite graph needs it only if the row count can't tell.
        A sparse tensor gives sparse rows.
        """
        if isinstance(whole, DistTensor) and whole.partition is None:
            whole = whole.local
        if not (sparse := isinstance(whole, Tensor) and whole.layout is not torch.strided):
            check_tensor("whole", whole, dual=True)
        dim = check_dim("whole", whole, dim)
        fitting = [n for n in self._sides(side) if n.partition.total == whole.shape[dim]]
        if not fitting:
            raise ValueError(
                f"whole must have a row for each of the graph's {self.num_nodes} nodes in "
                f"dimension {dim}, but has the shape {list(whole.shape)}"
            )
        ids, device = _only(fitting).ids.to(whole.device), current_job().device
        if sparse:  # only COO can be indexed
            return whole.to_sparse_coo().index_select(dim, ids).coalesce().to(device)
        return whole.index_select(dim, ids).to(device)

    @operation("DistGraph.unshard")
    def unshard(self, rows: Tensor | DistTensor, dim: int = 0, side: str | None = None) -> Tensor:
        """All ranks' rows, in the caller's order. Collective over the graph group; differentiable.

        `side` is as in `shard`.
        """
        if isinstance(rows, WholeTensor):
            return rows
        is_plain = not isinstance(rows, RowShardedTensor)
        with inside_rule():
            spread: Any = DistTensor(as_shares(rows), dim=dim) if is_plain else rows
        with current_job().graph.checking():
            sides, layout = self._sides(side), spread.rows
            fitting = [nodes for nodes in sides if nodes.partition == layout.partition]
            if not fitting and not (layout.knows_ids and layout.total in self._totals()):
                why = "one for each of this rank's nodes"
                check_rows("rows", spread.own, spread.axis, len(sides[-1].ids), why)
            if not layout.knows_ids:
                layout = Layout.of(_only(fitting or sides[-1:]).partition)

        def joined(x: RowShardedTensor) -> Tensor:
            return all_rows(split(x.own, layout, x.axis))

        if not is_plain:
            return run_rule(joined, (spread,), {})
        with inside_rule():
            return rank_local_whole(joined(spread), "graph", False)

    @property
    @opaque
    def edge_index(self) -> DistTensor:
        """A new DistTensor of `[2, num_edges]`, as it was given. Collective at its first use."""
        topology = topology_of(check_graph(self))
        with without_torch_function():
            index = split(traced(Tensor.clone, topology.edge_index), topology.layouts.edges, 1)
        index.graph = self
        return index

    @operation("DistGraph.row_of")
    def row_of(self, ids: Tensor, side: str | None = None) -> Tensor:
        """The row numbers of nodes, as an index takes them. Collective over the graph group.

        They differ from the ids under "metis", owners, shards and `from_points`. Each rank passes
        any ids, in any shape; -1 stays. No rank holds a table of all nodes.

        Args:
            side: "src" or "dst", for a bipartite graph.

        Example:
            >>> picked = gs.dist_gather(x, graph.row_of(ids))
        """
        group = current_job().graph
        with group.checking():
            partition = _only(check_graph(self)._sides(side)).partition
        number = topology_of(self).src.number
        group.check_collective(header("DistGraph.row_of", graph=number, order=order_of(partition)))
        numbers = topology_of(self).directory(partition).rows(ids)
        vars(numbers)["are_row_numbers"] = True  # which `dist_gather` of a DistTensor must know
        return numbers

    def size(self, *_: Any) -> NoReturn:
        """Raises. It is the first thing that PyG's code asks of an `edge_index`."""
        raise TypeError(
            "a DistGraph stands for an edge_index only in code that gs.parallelize has been given; "
            "pass it the module that takes the graph, as in Explainer(model, "
            "gs.parallelize(GNNExplainer()), ...), or use the tensors of gs.distribute"
        )

    def __deepcopy__(self, memo: dict) -> DistGraph:
        return self  # it does not change

    def __copy__(self) -> DistGraph:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a DistGraph belongs to a running job and cannot be pickled; save the state_dict of a "
            "model that holds one, or use gs.save, and build the graph again"
        )

    def __repr__(self) -> str:
        return (
            f"DistGraph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"partition={self.partition})"
        )

    def _adopt(self, topology: Topology) -> None:
        sources, targets = topology.sources, topology.targets
        self.num_nodes, self.num_edges = topology.num_nodes, topology.num_edges
        self.src_node_ids, self.node_ids = sources.ids, targets.ids
        self.src_partition, self.partition = (plan.partition for plan in topology.plans)
        self.edge_ids, self.edge_weight = topology.edge_ids, topology.weight
        (self.src, self.dst), self.is_bipartite = topology.plans, sources is not targets
        self._handle, self._halo = new_handle(topology), size_marker(topology.src.all_rows)
        current_job().graphs.add(self)

    def _totals(self) -> tuple[int, int]:
        return self.src_partition.total, self.partition.total

    def _sides(self, side: str | None) -> list[Nodes]:
        sources = Nodes(self.src_partition, self.src_node_ids)
        targets = Nodes(self.partition, self.node_ids)
        if side is not None:
            check_choice("side", side, ("src", "dst"))
            return [sources if side == "src" else targets]
        return [sources, targets] if self.is_bipartite else [targets]


_Placement = Partitioner | DistGraph


def _like(way: _Placement, count: int, side: int) -> Partitioner:
    """A graph stands for the partition of its side of this size, or else of the same side."""
    if not isinstance(way, DistGraph):
        return way
    sides = way.src_partition, way.partition
    return sides[side] if sides[side].total == count else sides[1 - side]


def _topology(
    num_nodes: int | tuple[int, int],
    sources: Nodes,
    targets: Nodes,
    src: Tensor,
    dst: Tensor,
    edge_ids: Tensor,
    weight: Tensor | None = None,
) -> Topology:
    """Collective. Of this rank's own edges, whose ends are in the partitions' numbering."""
    group = current_job().graph
    first = targets.partition.offsets[group.rank]
    by_target = kernels_for(group.device).group(dst - first, len(targets.ids))
    order = by_target.col
    plans = (
        Plan(src.index_select(0, order), sources.partition),
        Plan(dst.index_select(0, order), targets.partition),
    )
    weight = None if weight is None else weight.index_select(0, order)
    edge_ids = edge_ids.index_select(0, order)
    return Topology(num_nodes, plans, (sources, targets), by_target.ptr, edge_ids, weight)


def assembled(*parts: Any) -> DistGraph:
    """Collective. A graph of edges that are in place already. The arguments are `_topology`'s."""
    return graph_for(_topology(*parts))


def graph_for(topology: Topology) -> DistGraph:
    graph = object.__new__(DistGraph)
    graph._adopt(topology)
    return graph


def graph_from(
    like: DistGraph,
    handle: Tensor,
    halo: int,
    plans: tuple[Plan, Plan],
    edge_ids: Tensor,
    num_edges: int,
) -> DistGraph:
    """Not collective. A graph without weights on the nodes of `like`, in compiled code."""
    graph = object.__new__(DistGraph)
    graph.num_nodes, graph.is_bipartite = like.num_nodes, like.is_bipartite
    graph.src_partition, graph.src_node_ids = like.src_partition, like.src_node_ids
    graph.partition, graph.node_ids = like.partition, like.node_ids
    graph.edge_ids, graph.edge_weight, graph.num_edges = edge_ids, None, num_edges
    (graph.src, graph.dst), graph._handle, graph._halo = plans, handle, size_marker(halo)
    return graph


def graph_handle(graph: DistGraph) -> Tensor:
    """What operators are given for the graph."""
    return graph._handle


def topology_of(graph: DistGraph) -> Topology:
    return target_of(graph._handle)


def halo_rows(graph: DistGraph) -> int:
    """How many source slots this rank has: its own sources, and the remote ones that it reads."""
    return graph._halo.shape[0]


def check_graph(graph: object) -> DistGraph:
    if not isinstance(graph, DistGraph):
        raise TypeError(
            f"graph must be a gs.DistGraph, but is a {type(graph).__name__}; build one with "
            "gs.DistGraph.from_global(edge_index, num_nodes)"
        )
    check_plan_job(graph.src, current_job())
    return graph


def _only(sides: list[Nodes]) -> Nodes:
    if len(sides) > 1:
        raise ValueError(
            "these rows fit both the sources and the destinations, which are partitioned "
            'differently; pass side="src" or side="dst"'
        )
    return sides[0]


def _per_side(partitioner: object, num_nodes: object) -> tuple:
    if not isinstance(partitioner, tuple | list):
        return partitioner, partitioner
    if len(partitioner) != 2 or not isinstance(num_nodes, tuple | list):
        raise ValueError(
            "a pair of partitioners needs num_nodes=(sources, destinations), but there are "
            f"{len(partitioner)} for num_nodes={num_nodes}; pass owners as a tensor"
        )
    if is_metis(partitioner[0]) != is_metis(partitioner[1]):
        raise ValueError(
            '"metis" places the sources and the destinations together, but is given for one side; '
            'pass "metis" alone, or a tensor of owners for that side'
        )
    return tuple(partitioner)


def checked_graph(edge_index: Tensor, num_nodes: object, weight: Tensor | None) -> tuple[int, ...]:
    sides = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
    counts = tuple(check_count("num_nodes", count) for count in sides)
    if len(counts) != 2:
        raise ValueError(f"num_nodes must be a count or a pair of counts, but is {num_nodes}")
    if check_index("edge_index", edge_index).dim() != 2 or len(edge_index) != 2:
        raise ValueError(
            f"edge_index must have the shape [2, E], but has {list(edge_index.shape)}; "
            "transpose a list of pairs, and use [2, 0] for no edges"
        )
    for side, count in enumerate(counts):
        fix = "number the nodes from 0, or raise num_nodes"
        check_range(f"edge_index[{side}]", edge_index[side], 0, count, fix)
    if weight is not None:
        edges = edge_index.shape[1]
        if check_tensor("edge_weight", weight).dim() not in (1, 2) or len(weight) != edges:
            raise ValueError(
                f"edge_weight must have the shape [{edges}] or [{edges}, H], a row per edge, but "
                f"has {list(weight.shape)}"
            )
        if weight.requires_grad:
            raise ValueError(
                "a graph's own edge_weight is constant, but this one requires grad; detach it, or "
                "pass weight[graph.edge_ids] to each call to learn it"
            )
    return counts


def _deliver(columns: list[Tensor], partition: Partition, group: Group) -> None:
    """Collective. Replace each column, one at a time, by that of the edges which this rank owns."""
    if group.size == 1:
        return
    by_owner = kernels_for(group.device).group(owners_of(columns[1], partition), group.size)
    sends = by_owner.ptr.diff().tolist()
    receives = group.all_to_all_json(sends)
    for i in range(len(columns)):
        columns[i] = group.all_to_all(columns[i].index_select(0, by_owner.col), sends, receives)
