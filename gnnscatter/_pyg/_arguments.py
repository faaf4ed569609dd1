"""From a call with this rank's rows and a DistGraph to one with whole tensors, and back."""

from __future__ import annotations

import copy
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import pyg_store_type
from .._control import header
from .._engine import Mark, ids_of, mark, routing_of
from .._job import current_job
from .._parallel import ShardedParameter
from ..graph import DistGraph, check_graph, checksum
from ..ops import dist_gather
from ..partition import Partition
from ..tensor import DistTensor, knows_its_ids
from ._layout import OP, Layout, share
from ._provenance import constant, traced
from ._tensor import RowShardedTensor, outside_the_model, rows_of, split

KINDS = ("nodes", "sources", "destinations", "edges", "whole")
# Where sizes fit several kinds, PyG's customary names decide.
_CUSTOMS = {
    "edges": "edge",
    "sources": "src|source",
    "destinations": "dst|target",
    "nodes": r"node|^(x|h|z|pos|normal|batch)(_|\d|$)",
}
# These say so beyond doubt. Another name that fits a custom, such as pos_weight, only suggests it.
_CERTAIN = re.compile(
    r"(x|h|z|pos|normal|batch)(_?(src|dst|\d+|dict|s|t|0))?|edge_(attr|weight|type)s?(_dict)?"
    r"|node_(attr|feat|feature|type)s?"
)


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


# The layout and the axis of each result, while the caller has that very tensor.
_results = WeakIdKeyDictionary()
_tables = WeakIdKeyDictionary()  # the job and the layout of each ShardedParameter


def is_result(x: Tensor) -> bool:
    return x in _results or isinstance(x, RowShardedTensor)


class _Parameters:
    """Gives each ShardedParameter as one split tensor. Collective at a parameter's first use."""

    def __init__(self, layouts: list[Layout]) -> None:
        self._layouts, self._known = layouts, dict[int, RowShardedTensor]()

    def __call__(self, parameter: ShardedParameter) -> RowShardedTensor:
        if id(parameter) not in self._known:
            with outside_the_model(), torch.inference_mode(False), torch.enable_grad():
                own = self._layout(parameter)
                fitting = (rows for rows in self._layouts if rows.same(own))
                self._known[id(parameter)] = split(parameter, next(fitting, own), 0)
        return self._known[id(parameter)]

    @staticmethod
    def _layout(parameter: ShardedParameter) -> Layout:
        job = current_job()
        if _tables.get(parameter, (None,))[0] is not job:
            partition = Partition(share("reading a ShardedParameter", len(parameter)))
            if partition.total != parameter.num_rows:
                raise ValueError(
                    f"the ranks must hold each of a ShardedParameter's {parameter.num_rows} rows "
                    f"once, but hold {partition.total} together; give each rank its own rows only"
                )
            _tables[parameter] = job, Layout(partition, parameter.row_ids.to(job.device))
        return _tables[parameter][1]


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
    with the arguments' shapes, and `notes` has every rank's. If there is no graph among the leaves,
    rows may be those of an `earlier` one.
    """

    def __init__(
        self,
        found: list[tuple[Any, tuple]],
        kinds: Mapping[str, str],
        note: Any,
        earlier: list[DistGraph],
        records: bool,
    ) -> None:
        job, self._kinds = current_job(), {"ptr": "whole", **kinds}
        graphs = [(leaf, path) for leaf, path in found if isinstance(leaf, DistGraph)]
        with job.graph.checking():
            for graph, _ in graphs:
                check_graph(graph)
        numbers = tuple(routing_of(graph.src).gather.number for graph, _ in graphs)
        tensors = tuple(path for leaf, path in found if isinstance(leaf, Tensor | DistTensor))
        job.graph.check_collective(header(OP, graphs=numbers, tensors=tensors))
        plain = [leaf for leaf, _ in found if _is_plain(leaf)]
        alive = {
            routing_of(graph.src).gather.number: graph
            for graph in ([] if graphs else earlier)
            if routing_of(graph.src).gather.job is job
        }
        mine = [note, [list(x.shape) for x in plain], list(alive), [is_result(x) for x in plain]]
        self.notes, every, living, tagged = zip(*job.graph.all_gather_json(mine), strict=True)
        shapes = list(zip(*every, strict=True))
        self._shapes = iter(shapes)
        self._masks = [(x, s) for x, s in zip(plain, shapes, strict=True) if x.dtype is torch.bool]
        # Results of earlier calls tell their own rows, unless there is a graph to tell them.
        self._known = {
            id(x): _results[x]
            for x, *flags in zip(plain, *tagged, strict=True)
            if all(flags) and not graphs
        }
        # A rank may not have freed a graph yet that another has.
        graphs = graphs or [
            (alive[n], ("graph",)) for n in sorted(set(alive).intersection(*living))
        ]
        self._records = records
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
        self.parameters = _Parameters(list(self._labels))

    def inward(self, leaf: Any, path: tuple) -> Any:
        if isinstance(leaf, DistGraph):
            spread = _spread(leaf)
            edge_index = split(traced(Tensor.clone, spread.edge_index), spread.edges, 1)
            edge_index.graph = leaf
            return edge_index
        if isinstance(leaf, ShardedParameter):
            self._given.append((table := self.parameters(leaf)).rows)
            return table
        if isinstance(leaf, DistTensor):
            fitting = [rows for rows in self._labels if rows.partition == leaf.partition]
            own = Layout(leaf.partition, ids_of(leaf.partition))
            if knows_its_ids(leaf):
                fitting = [rows for rows in fitting if rows.same(own)]
            fitting = self._hinted(fitting, path) or fitting or [own]
            return self._split(leaf.local, fitting, leaf.dim, path)
        if not _is_plain(leaf):
            return leaf
        shapes = list(next(self._shapes))
        if id(leaf) in self._known and _name(path, self._kinds) not in self._kinds:
            rows, axis = self._known[id(leaf)]
            if tuple(shape[axis] for shape in shapes) == rows.partition.sizes:
                self._labels.setdefault(rows, set(KINDS))
                return self._split(leaf, [rows], axis, path)
        return self._tensor(leaf, shapes, path)

    def outward(self, leaf: Any, _: tuple) -> Any:
        if not isinstance(leaf, RowShardedTensor):
            several = isinstance(leaf, Tensor) and current_job().graph.size > 1
            return mark(leaf, Mark.WHOLE) if several else leaf
        known = [*self._given, *self._labels]
        rows = leaf.rows
        if rows not in known:  # made on the way: give it the caller's split, if one fits
            fitting = [each for each in known if each.total == rows.total]
            rows = next((each for each in fitting if each.same(rows)), (*fitting, rows)[0])
        local = rows_of(leaf, rows, leaf.axis)
        if not local.is_floating_point():
            local = local.clone()  # the model may keep this index, and rely on its provenance key
        _results[mark(local, Mark.ROWS)] = rows, leaf.axis
        return DistTensor(local, rows.partition, leaf.axis) if self._records else local

    def _tensor(self, x: Tensor, shapes: list, path: tuple) -> Tensor:
        axis, fitting, name = 0, list[Layout](), _name(path, self._kinds)
        kind, several = self._kinds.get(name), len(shapes) > 1
        if x.dim() and kind != "whole" and all(len(shape) == x.dim() for shape in shapes):
            if not self._labels:  # with no graph, the first tensor says how rows are split
                self._labels[Layout.ranges(Partition(shape[0] for shape in shapes))] = set(KINDS)
                return self._split(x, list(self._labels), 0, path)
            ways = {axis: self._fitting(shapes, axis) for axis in (0, max(x.dim() - 2, 0))}
            axes = [axis for axis, found in ways.items() if found]
            axis, fitting = (axes[0], ways[axes[0]]) if axes else (0, [])
            if several and len(axes) > 1 and ways[axes[0]] == ways[axes[1]]:
                warnings.warn(
                    f"{name} has this rank's number of rows in dimensions {axes}, and is taken to "
                    "be split along the first; to settle it, pass gs.DistTensor(rows, dim=...)",
                    stacklevel=1,
                )
        hinted = self._hinted(fitting, path)
        if hinted and (kind or not several or _CERTAIN.fullmatch(name)):
            return self._split(x, hinted, axis, path)
        alike = shapes.count(shapes[0]) == len(shapes)
        if alike and several:
            alike = len(set(share("comparing an argument", checksum(x.to_dense())))) == 1
        if hinted or (kind is None and fitting and not self._has_graph):
            if alike and several and x.numel():
                why = "is equal on all ranks, but is taken as this rank's rows; to settle it"
                warnings.warn(self._unclear(name, why), stacklevel=1)
            return self._split(x, hinted or fitting, axis, path)
        if kind is None and fitting:
            if not alike or not (several or _customs(name)):
                return self._split(x, fitting, axis, path)
            if not _customs(name):
                why = "could be this rank's rows or whole; to settle it"
                raise ValueError(self._unclear(name, why))
        if kind is None and not alike and (selected := self._selected(shapes)):
            return self._split(x, selected, 0, path)
        # A single rank can't tell all edges from its own, reordered ones, so no job takes them.
        all_edges = any(rows.ends and x.shape[:1] == (rows.total,) for rows in self._labels)
        if alike and (kind == "whole" or (kind is None and not all_edges)):
            return x
        if alike and kind is None:
            why = "has a row for every edge, so select [graph.edge_ids]; if it is meant whole"
            raise ValueError(self._unclear(name, why))
        wanted = f"one row for each of this rank's {kind or 'nodes or edges'}"
        rule = {None: f"have {wanted}, or be equal on all ranks", "whole": "be equal on all ranks"}
        raise ValueError(
            f"{name} must {rule.get(kind, f'have {wanted}')}, but has the shapes {shapes} on "
            "the ranks; select rows with graph.shard(whole) or whole[graph.edge_ids]"
        )

    def _fitting(self, shapes: Sequence, axis: int) -> list[Layout]:
        sizes = tuple(shape[axis] if shape else -1 for shape in shapes)
        return [rows for rows in self._labels if rows.partition.sizes == sizes]

    def _selected(self, shapes: list) -> list[Layout]:
        """For such rows as `y[train_mask]`, if the mask is an argument too."""
        sizes = tuple(shape[0] if shape else -1 for shape in shapes)
        found = [
            rows.subset(mask)[0]
            for mask, theirs in self._masks
            if all(len(shape) == 1 for shape in theirs)
            for rows in self._fitting(theirs, 0)
        ]
        return [rows for rows in found if rows.partition.sizes == sizes]

    def _hints(self, path: tuple) -> list:
        """Labels that the argument's name and keys suggest, the strongest first."""
        if (name := _name(path, self._kinds)) in self._kinds:
            return [self._kinds[name], *path[1:]]
        customs = _customs(name)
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
            why = "fits several kinds of rows; to settle it"
            raise ValueError(self._unclear(_name(path, self._kinds), why))
        self._given.append(rows)
        return split(x if x.layout is torch.strided else x.to_dense(), rows, axis)

    @staticmethod
    def _unclear(name: str, why: str) -> str:
        return (
            f"{name} {why}, use gs.parallelize(model, rows={{{name!r}: kind}}), "
            f"where kind is one of {', '.join(KINDS)}"
        )


def _is_plain(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, RowShardedTensor | ShardedParameter)


def _customs(name: str) -> list[str]:
    return [kind for kind, pattern in _CUSTOMS.items() if re.search(pattern, name)]


def _name(path: tuple, kinds: Mapping[str, str]) -> str:
    """The argument's name, or the key under which a dict has it, whichever says more."""
    names = [path[0], *(key for key in path[1:] if isinstance(key, str) and key not in KINDS)]
    declared = [name for name in reversed(names) if name in kinds]
    return (*declared, *filter(_customs, names), names[-1])[0]
