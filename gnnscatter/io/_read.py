"""Choosing the reader for a graph file."""

from __future__ import annotations

import dataclasses
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._checks import check_count
from ._data import SPLITS, GraphData, Stored, lacks_reverse, with_reverses
from ._database import Workspace, workspace
from ._edges import append_reverses, lone_edges
from ._limits import MAX_NODES, check_expansion, check_memory, check_sparse_ids
from .formats import NodeColumns
from .shards import as_stored, is_sharded

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".gpickle")
_OTHERS = (".xlsx", ".xls", ".ods", ".mat", ".tar", ".tgz", ".npz", ".npy", ".parquet", ".zip")


class Options(NamedTuple):
    """Those of `read_graph`."""

    columns: Sequence[int | str] | None = None
    relabel: bool = False
    undirected: bool = False
    node_data: str | os.PathLike[str] | None = None
    node_columns: NodeColumns | None = None
    num_nodes: int | None = None
    encoding: str = "utf-8"
    decimal: str | None = None

    @property
    def has_table(self) -> bool:
        return self.node_data is not None and Path(self.node_data).suffix.lower() != ".npz"

    def check(self) -> None:
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError):
            raise ValueError(
                f"encoding must be one of Python's text encodings, but is {self.encoding!r}; try "
                '"utf-8", "utf-16" or "cp1252"'
            ) from None
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", but is {self.decimal!r}; or omit it')
        columns = self.columns
        if columns is not None and not (
            isinstance(columns, tuple | list)
            and all(isinstance(c, str) or (isinstance(c, int) and c >= 0) for c in columns)
            and len(columns) == len(set(columns)) in (2, 3)
        ):
            raise ValueError(
                "columns must be two or three different names or positions from 0 (source, target, "
                f"weight), but is {columns!r}"
            )
        if self.num_nodes is not None and (self.relabel or self.has_table):
            raise ValueError(
                "num_nodes counts ids that are kept as node numbers, but relabel and a node table "
                "number them anew; give a node without edges a row in the node table"
            )
        if self.num_nodes is not None and check_count("num_nodes", self.num_nodes) > MAX_NODES:
            raise ValueError(
                f"the limit is {MAX_NODES:,} nodes, but num_nodes is {self.num_nodes:,}"
            )
        if self.node_columns is not None and not self.has_table:
            raise ValueError(
                "the columns of a node table are named, but node_data is no such table"
            )


def read_graph(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[int | str] | None = None,
    relabel: bool = False,
    undirected: bool = False,
    node_data: str | os.PathLike[str] | None = None,
    node_columns: NodeColumns | None = None,
    num_nodes: int | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
) -> GraphData:
    """Read a whole graph into this process. Not collective, and needs no `gs.init`.

    It returns the edges that the file states, in its order, and then the reverses that a symmetric
    format implies. An edge list's ids are the node numbers; an id that no edge names is an isolated
    node. Nothing is ever unpickled.

    Numbers from text have torch's default dtype. In an archive floats keep theirs, integer `y`
    becomes int64, and other integers become floats; without `num_nodes`, the count is the rows of
    `x` or `y`, or else the largest id plus 1. The zeros of a dense Matrix Market file are no edges.
    `x` and `y` are float64 where rounding would merge much of a column, as with times in a minute.

    Args:
        path: an `.npz` archive, a Matrix Market (`.mtx`), METIS (`.graph`, `.metis`) or DIMACS
            (`.gr`) file, the folder of an OGB or TU dataset, or else an edge list: Parquet, `.npy`
            or text. Text may be compressed, and any file may be alone in a `.zip`.
        columns: an edge list's source, target and, optionally, weight, by name or by position from
            0. Needed only where the file doesn't make them clear.
        relabel: number an edge list's nodes without gaps. Its ids may then be any text or 64-bit
            integers, and `original_ids` has them. Among text ids, only a line that begins with
            "# " or has no separator is a comment, and a first row that could be a header is an
            edge if its ids occur again or look like the next row's.
        undirected: add the reverse of each edge that has none.
        node_data: a CSV or Parquet table with `id`, features, and optionally `label` and `split`.
            It is joined to the edges by id, which implies `relabel`. Or an `.npz` archive.
        node_columns: a `gs.io.NodeColumns`, if that table's columns have other names.
        num_nodes: the count, if the last nodes have no edges.
        encoding: of the graph's file and the node table. Excel's "Unicode text" is "utf-16".
        decimal: "." or ",", for an edge list or a node table whose numbers leave it in doubt.

    Raises:
        ValueError: the file is broken, ambiguous or too large. The message has the line and cause.

    Example:
        >>> data = gs.read_graph("edges.csv", node_data="nodes.parquet")
        >>> graph = gs.DistGraph.from_global(data.edge_index, data.num_nodes, data.edge_weight)
        >>> x = graph.shard(data.x)
    """
    options = Options(
        columns, relabel, undirected, node_data, node_columns, num_nodes, encoding, decimal
    )
    with workspace(path) as space:
        return read_in(space, Path(path), options, on_disk=False)


def read_in(space: Workspace, path: Path, options: Options, on_disk: bool) -> Any:
    """A GraphData; or with `on_disk`, a Stored if the file can be read in blocks."""
    options.check()
    arrays = options.node_data is not None and not options.has_table
    on_disk, where = on_disk and not arrays, str(path)
    graph = _open(path, options, space, on_disk)
    listed = not isinstance(graph, GraphData | Stored)
    if options.has_table or (listed and (options.relabel or on_disk)):
        graph = _joined(graph, options, space, where)
    elif listed:
        from .formats import read_edge_list

        graph = read_edge_list(graph)
    if isinstance(graph, Stored):
        if on_disk:
            graph.num_nodes = _node_count(where, graph.num_nodes, options)
            if options.undirected:
                append_reverses(graph, lone_edges(graph, space))
            return graph
        graph = graph.loaded(where)
    if (count := _node_count(where, graph.num_nodes, options)) != graph.num_nodes:
        if any(rows is not None for rows in (graph.x, graph.y, graph.batch)):
            raise ValueError(
                f"{where}: num_nodes is {count:,}, but it has rows for {graph.num_nodes:,}"
            )
        graph = dataclasses.replace(graph, num_nodes=count)
    if arrays:
        graph = _with_arrays(
            graph, Path(str(options.node_data)), listed and options.num_nodes is None
        )
    if not options.undirected:
        return graph
    check_memory(where, "the reverses", 64 * graph.edge_index.shape[1])
    return with_reverses(graph, lacks_reverse(graph.edge_index.numpy(), graph.num_nodes))


def _joined(graph: Any, options: Options, space: Workspace, where: str) -> Stored:
    """The result of `_open`, relabelled or joined to the node table if the options say so."""
    from .formats import NodeTable
    from .tables import stored_graph

    named = options.node_columns or NodeColumns()
    if not isinstance(named, NodeColumns):
        raise TypeError(f"node_columns must be a gs.io.NodeColumns, but is {named!r}")
    table = Path(str(options.node_data))
    nodes = (
        NodeTable(table, named, space, options.encoding, options.decimal)
        if options.has_table
        else None
    )
    whole = graph if isinstance(graph, GraphData) else None
    edges = graph if whole is None else as_stored(whole)
    first_id = edges.facts.get("first_id", 0) if isinstance(edges, Stored) else 0
    stored = stored_graph(edges, nodes, options.relabel, space, where, first_id)
    if whole is not None:
        unwanted = SPLITS if named.split == "" else ()
        _check_none_lost(whole, [*stored.arrays, *unwanted], where)
    return stored


def _check_none_lost(graph: GraphData, from_table: list[str], where: str) -> None:
    """A node table numbers the nodes anew, so the file's own rows cannot be kept beside it."""
    own = [name for name in ("x", "y", *SPLITS, "batch") if getattr(graph, name) is not None]
    if lost := [name for name in own if name not in from_table]:
        raise ValueError(
            f"{where}: a node table must replace all node data of the file, but lacks "
            f"{', '.join(lost)}; add those columns, or pass node_data as an .npz, which keeps them"
        )


def _with_arrays(graph: GraphData, path: Path, may_grow: bool) -> GraphData:
    """An edge list does not know of its last nodes if they have no edges, but their rows tell."""
    from ._node_arrays import read_node_arrays, rows_in, with_lone_nodes

    if may_grow and graph.original_ids is not None and isinstance(graph.num_nodes, int):
        graph = with_lone_nodes(graph, path)
    count = graph.num_nodes if isinstance(graph.num_nodes, int) else graph.num_nodes[1]
    if may_grow:
        rows = rows_in(path)
        if graph.original_ids is None and isinstance(graph.num_nodes, int):
            count = max(count, rows)
            graph = dataclasses.replace(graph, num_nodes=count)
        if count > rows:
            check_sparse_ids(str(path), count, graph.edge_index.shape[1])
    check_memory(str(path), f"rows for {count:,} nodes", 32 * count)
    fields: Any = read_node_arrays(
        path, count, np.arange(count), graph.original_ids, graph.first_id
    )
    return dataclasses.replace(graph, **fields)


def _node_count(where: str, found: int | tuple[int, int], options: Options) -> Any:
    if not isinstance(found, int) and (options.undirected or options.num_nodes is not None):
        raise ValueError(
            f"{where}: undirected and num_nodes need one set of nodes, but the graph is bipartite "
            f"with {found}; build a second graph from edge_index.flip(0) for the way back"
        )
    if options.num_nodes is not None and options.num_nodes < found:  # type: ignore[operator]
        raise ValueError(
            f"{where}: num_nodes must be at least {found:,}, but is {options.num_nodes:,}"
        )
    return found if options.num_nodes is None else int(options.num_nodes)


def _open(path: Path, options: Options, space: Workspace, on_disk: bool) -> Any:
    """A GraphData, a Stored, or an EdgeList that is still unread."""

    def no_edge_list(kind: str) -> None:
        if options.columns is not None or (options.relabel and not options.has_table):
            raise ValueError(
                f"{path}: columns and relabel apply to edge lists, but this is {kind}; omit them"
            )

    if is_sharded(path):
        raise ValueError(f"{path}: this folder holds shards; load it with gs.io.load_shard")
    from . import formats

    if path.is_dir():
        no_edge_list("a folder")
        return formats.read_tu(tu) if (tu := formats.tu_prefix(path)) else formats.read_ogb(path)
    if path.suffix.lower() == ".zip":
        path = _unzipped(path, space)
    if path.suffix.lower() == ".npz":
        no_edge_list("an archive")
        return formats.read_npz(path)
    if path.suffix.lower() in (".parquet", ".npy"):
        path.stat()
        return formats.EdgeList(path, options.columns, space, options.encoding, options.decimal)
    ending = (Path(path.stem) if path.suffix.lower() in formats.OPENERS else path).suffix.lower()
    if ending in _PICKLES:
        raise ValueError(
            f"{path}: pickles are never loaded, because that can run code; if you trust this one, "
            "load it yourself and write numpy.savez(path, edge_index=..., x=..., y=...)"
        )
    if ending in _OTHERS:
        raise ValueError(
            f"{path}: a graph must be .npz, Matrix Market, METIS, DIMACS, an OGB or TU folder or "
            f"an edge list, but this is a packed or foreign {ending}; unpack it, or save it as CSV"
        )
    disk = space if on_disk else None
    with formats.open_text(path, True, options.encoding) as text:
        if first := text.first_line():
            text.unread(first)
        if ending in (".mtx", ".mm") or formats.BANNER.match(first):
            no_edge_list("a Matrix Market file")
            return formats.read_matrix_market(text, disk)
        if ending in (".graph", ".metis"):
            no_edge_list("a METIS file")
            return formats.read_metis(text, disk)
        if ending == ".gr" and first.lstrip().startswith(("c", "p")):
            no_edge_list("a DIMACS file")
            return formats.read_dimacs(text, disk)
    return formats.EdgeList(path, options.columns, space, options.encoding, options.decimal)


def _unzipped(path: Path, space: Workspace) -> Path:
    path.stat()
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                m
                for m in archive.infolist()
                if not m.is_dir()
                and not any(part.startswith((".", "__MACOSX")) for part in Path(m.filename).parts)
            ]
            if len(members) == 1:
                check_expansion(str(path), path.stat().st_size, members[0].file_size)
                target = space.folder / f"{path.name}:{Path(members[0].filename).name}"
                with archive.open(members[0]) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                return target
    except ValueError:
        raise
    except Exception as error:  # a damaged archive fails in many ways
        raise ValueError(f"{path}: it cannot be unpacked ({error}); copy it again") from None
    raise ValueError(
        f"{path}: a .zip must hold one file, but holds {[m.filename for m in members[:8]]}; unpack "
        "it, and name the graph's file or folder"
    )
