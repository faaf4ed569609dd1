"""From a call with this rank's rows and a DistGraph to one with whole tensors, and back."""

from __future__ import annotations

import copy
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import pyg_store_type
from .._control import header
from .._engine import routing_of
from .._job import current_job
from ..graph import DistGraph, check_graph, checksum
from ..ops import dist_gather
from ..partition import Partition
from ..tensor import DistTensor
from ._layout import OP, Layout, share
from ._provenance import constant, traced
from ._tensor import RowShardedTensor, rows_of, split

KINDS = ("nodes", "sources", "destinations", "edges", "whole")
# Where sizes fit several kinds, PyG's customary names decide.
_CUSTOMS = {
    "edges": "edge",
    "sources": "src|source",
    "destinations": "dst|target",
    "nodes": r"node|^(x|h|z|pos|normal|batch)(_|\d|$)",
}


class _Spread(NamedTuple):
    """A graph's layouts, and this rank's columns of its edge_index."""

    sources: Layout
    destinations: Layout
    edges: Layout
    edge_index: Tensor


_spreads: weakref.WeakKeyDictionary[DistGraph, _Spread] = weakref.WeakKeyDictionary()


def _spread(graph: DistGraph) -> _Spread:
    """Collective at a graph's first use, which is a checked call."""
    if graph not in _spreads:
        destinations = sources = Layout(graph.partition, graph.node_ids)
        if graph.is_bipartite:
            sources = Layout(graph.src_partition, graph.src_node_ids)
        edges = Layout(routing_of(graph.dst).entries, graph.edge_ids, (destinations, sources))
        ends = [(sources, graph.src), (destinations, graph.dst)]
        with torch.inference_mode(False):
            index = torch.stack([dist_gather(nodes.ids, plan) for nodes, plan in ends])
        for (nodes, plan), positions in zip(ends, index, strict=True):
            edges.know(nodes, positions, plan)
        _spreads[graph] = _Spread(sources, destinations, edges, constant(index))
    return _spreads[graph]


def mapped(value: Any, fn: Callable[[Any, tuple], Any], path: tuple = ()) -> Any:
    """`value` with `fn(leaf, path)` for each leaf of its tuples, lists, dicts and PyG Data."""
    from torch_geometric.data.data import BaseData

    if isinstance(value, BaseData):
        value = copy.copy(value)
        for store in value.stores:
            for name, item in list(store.items()):
                store[name] = mapped(item, fn, (name, *filter(None, [pyg_store_type(store)])))
        return value
    if isinstance(value, dict):
        value = copy.copy(value)
        value.update({key: mapped(item, fn, (*path, key)) for key, item in value.items()})
        return value
    if isinstance(value, tuple | list):
        places = ("sources", "destinations") if len(value) == 2 else range(len(value))
        items = [mapped(item, fn, (*path, p)) for p, item in zip(places, value, strict=True)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    return fn(value, path)


def leaves(arguments: dict[str, Any]) -> list[tuple[Any, tuple]]:
    found: list[tuple[Any, tuple]] = []

    def note(leaf: Any, path: tuple) -> Any:
        found.append((leaf, path))
        return leaf

    mapped(arguments, note)
    return found


class Call:
    """One call of a model. Building it and both methods are collective.

    `inward` must get the leaves in the order of `found`. `note` is a small JSON value that travels
    with the arguments' shapes, and `notes` has every rank's.
    """

    def __init__(self, found: list[tuple[Any, tuple]], kinds: Mapping[str, str], note: Any) -> None:
        job, self._kinds = current_job(), {"ptr": "whole", **kinds}
        graphs = [(leaf, path) for leaf, path in found if isinstance(leaf, DistGraph)]
        with job.graph.checking():
            for graph, _ in graphs:
                check_graph(graph)
        numbers = tuple(routing_of(graph.src).gather.number for graph, _ in graphs)
        tensors = tuple(path for leaf, path in found if isinstance(leaf, Tensor | DistTensor))
        job.graph.check_collective(header(OP, graphs=numbers, tensors=tensors))
        shapes = [list(leaf.shape) for leaf, _ in found if isinstance(leaf, Tensor)]
        self.notes, every = zip(*job.graph.all_gather_json([note, shapes]), strict=True)
        self._shapes = zip(*every, strict=True)
        self._records = any(isinstance(leaf, DistTensor) for leaf, _ in found)
        self._has_graph, self._given = bool(graphs), list[Layout]()
        self._labels: dict[Layout, set] = {}
        for graph, (name, *keys) in graphs:
            spread = _spread(graph)
            for kind in ("destinations", "sources", "edges"):
                labels = self._labels.setdefault(getattr(spread, kind), set())
                for each in (kind, "edges" if kind == "edges" else "nodes"):
                    labels |= {each, f"{name}.{each}"}
                for key in keys:
                    if isinstance(key, tuple):  # an edge type: (source, relation, destination)
                        labels.add({"sources": key[0], "destinations": key[-1]}.get(kind, key))

    def inward(self, leaf: Any, path: tuple) -> Any:
        if isinstance(leaf, DistGraph):
            spread = _spread(leaf)
            edge_index = split(traced(Tensor.clone, spread.edge_index), spread.edges, 1)
            edge_index.graph = leaf
            return edge_index
        if isinstance(leaf, DistTensor):
            fitting = [rows for rows in self._labels if rows.partition == leaf.partition]
            fitting = self._hinted(fitting, path) or fitting or [Layout.ranges(leaf.partition)]
            return self._split(leaf.local, fitting, leaf.dim, path)
        return self._tensor(leaf, path) if isinstance(leaf, Tensor) else leaf

    def outward(self, leaf: Any, _: tuple) -> Any:
        if not isinstance(leaf, RowShardedTensor):
            return leaf
        known = [*self._given, *self._labels]
        rows = leaf.rows
        if rows not in known:  # made on the way: give it the caller's split, if one fits
            fitting = [each for each in known if each.total == rows.total]
            rows = next((each for each in fitting if each.same(rows)), (*fitting, rows)[0])
        local = rows_of(leaf, rows, leaf.axis)
        if not local.is_floating_point():
            local = local.clone()  # the model may keep this index, and rely on its provenance key
        return DistTensor(local, rows.partition, leaf.axis) if self._records else local

    def _tensor(self, x: Tensor, path: tuple) -> Tensor:
        shapes = list(next(self._shapes))
        axis, fitting, kind = 0, [], self._kinds.get(path[0])
        if x.dim() and kind != "whole" and all(len(shape) == x.dim() for shape in shapes):
            if not self._labels:  # with no graph, the first tensor says how rows are split
                self._labels[Layout.ranges(Partition(shape[0] for shape in shapes))] = set(KINDS)
            for axis in dict.fromkeys([0, max(x.dim() - 2, 0)]):
                sizes = tuple(shape[axis] for shape in shapes)
                if fitting := [rows for rows in self._labels if rows.partition.sizes == sizes]:
                    break
        if hinted := self._hinted(fitting, path):
            return self._split(x, hinted, axis, path)
        alike = shapes.count(shapes[0]) == len(shapes)
        if alike and len(shapes) > 1:
            alike = len(set(share("comparing an argument", checksum(x.to_dense())))) == 1
        if kind is None and fitting:
            if not alike or (len(shapes) == 1 and not self._hints(path)):
                return self._split(x, fitting, axis, path)
            if self._has_graph and not self._hints(path):
                raise ValueError(
                    self._unclear(path, "could be this rank's rows or whole; to settle it")
                )
            if not self._has_graph:
                return self._split(x, fitting, axis, path)
        # A single rank can't tell all edges from its own, reordered ones, so no job takes them.
        all_edges = any(rows.ends and x.shape[:1] == (rows.total,) for rows in self._labels)
        if alike and (kind == "whole" or (kind is None and not all_edges)):
            return x
        if alike and kind is None:
            why = "has a row for every edge, so select [graph.edge_ids]; if it is meant whole"
            raise ValueError(self._unclear(path, why))
        wanted = f"one row for each of this rank's {kind or 'nodes or edges'}"
        rule = {None: f"have {wanted}, or be equal on all ranks", "whole": "be equal on all ranks"}
        raise ValueError(
            f"{path[0]} must {rule.get(kind, f'have {wanted}')}, but has the shapes {shapes} on "
            "the ranks; select rows with graph.shard(whole) or whole[graph.edge_ids]"
        )

    def _hints(self, path: tuple) -> list:
        """Labels that the argument's name and keys suggest, the strongest first."""
        if path[0] in self._kinds:
            return [self._kinds[path[0]], *path[1:]]
        customs = [kind for kind, pattern in _CUSTOMS.items() if re.search(pattern, path[0])]
        return [*customs[:1], *(key for key in path[1:] if customs or key not in KINDS)]

    def _hinted(self, fitting: list[Layout], path: tuple) -> list[Layout]:
        if not (hints := self._hints(path)):
            return []
        fitting = [rows for rows in fitting if hints[0] in self._labels[rows]]
        for hint in hints[1:]:
            fitting = [rows for rows in fitting if hint in self._labels[rows]] or fitting
        return fitting

    def _split(self, x: Tensor, fitting: list[Layout], axis: int, path: tuple) -> RowShardedTensor:
        rows, *others = fitting
        if not all(rows.same(other) for other in others):
            raise ValueError(self._unclear(path, "fits several kinds of rows; to settle it"))
        self._given.append(rows)
        return split(x, rows, axis)

    @staticmethod
    def _unclear(path: tuple, why: str) -> str:
        return (
            f"{path[0]} {why}, use gs.parallelize(model, rows={{{path[0]!r}: kind}}), "
            f"where kind is one of {', '.join(KINDS)}"
        )
