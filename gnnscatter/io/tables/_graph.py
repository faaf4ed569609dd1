"""Joining the edges to the nodes. Only a few numbers for each node are ever in memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .._data import SPLITS, Stored
from .._database import Workspace
from .._disk import Column, spans
from .._edges import append_reverses, no_loops
from ..formats import Block, DoubtfulFile, EdgeList, NodeTable
from ..formats._fields import float_dtype, survives_rounding
from . import _ids


def stored_graph(
    edges: EdgeList | Stored,
    nodes: NodeTable | None,
    relabel: bool,
    space: Workspace,
    where: str,
    first_id: int = 0,
) -> Stored:
    """With a node table or `relabel`, nodes are numbered in the ascending order of their ids.

    `first_id` is the id by which the file names node 0 of `edges`, if they are numbered already.
    """
    graph = Stored(0, {name: Column(space.folder, np.int64) for name in ("src", "dst")})
    kind = None
    if nodes is None and not relabel:
        assert isinstance(edges, EdgeList)
        _keep_numbers(graph, edges, space)
    else:
        kind = None if nodes is None else _read_nodes(graph, nodes, space)
        if first_id and isinstance(edges, Stored):
            _check_counts_from_one(graph, edges, space, where)
        _relabel(graph, edges, first_id, kind, space, where)
        if nodes is not None and kind == "VARCHAR":
            _check_no_total(nodes, space)
    if isinstance(edges, EdgeList) and edges.kind == "sym":
        append_reverses(graph, no_loops(graph))
    space.close()
    return graph


def _each_block(graph: Stored, blocks: Iterable[Block], space: Workspace) -> Iterable[Block]:
    """Stores the weights on the way."""
    graph.arrays.pop("edge_weight", None)
    for block in space.counted(blocks, "reading edges", lambda block: len(block.src)):
        if (weight := block.weight) is not None:
            if "edge_weight" not in graph.arrays:
                graph.arrays["edge_weight"] = Column(space.folder, weight.dtype, weight.shape[1:])
            graph.arrays["edge_weight"].append(weight)
        yield block


def _keep_numbers(graph: Stored, edges: EdgeList, space: Workspace) -> None:
    counts = [0, 0]
    for block in _each_block(graph, edges.blocks(), space):
        for side, name in enumerate(("src", "dst")):
            graph.arrays[name].append(ends := getattr(block, name))
            counts[side] = max(counts[side], int(ends.max()) + 1)
    edges.check_node_count(len(graph.arrays["src"]))
    graph.num_nodes = (counts[0], counts[1]) if edges.kind == "bip" else max(counts)


def _read_nodes(graph: Stored, nodes: NodeTable, space: Workspace) -> str:
    """Fills in all that has a row per node. Returns the type of the key."""
    x, numbers, count = None, dict[str, list](), 0
    for block in space.counted(nodes.blocks(), "reading nodes", lambda block: len(block.ids)):
        space.insert("nodes", not count, id=block.ids.to_numpy(object), line=block.ids.index)
        count += len(block.ids)
        if block.x is not None:
            x = Column(space.folder, block.x.dtype, block.x.shape[1:]) if x is None else x
            if block.x.shape[1:] != x.shape[1:]:
                raise ValueError(
                    f"{nodes.path}: all rows must have the {x.shape[1]} features of the first"
                )
            x.append(block.x)
        for name, values in block.numbers.items():
            numbers.setdefault(name, []).append(values)
    if not count:
        raise ValueError(f"{nodes.path}: a node table must have a row for each node, but has none")
    twice = "SELECT id, min(line), max(line) FROM nodes GROUP BY id HAVING count(*) > 1 ORDER BY 2"
    if repeated := space.one(f"{twice} LIMIT 1"):
        raise ValueError(
            f"{nodes.path}: each id must have one row, but {repeated[0]!r} is in rows "
            f"{repeated[1]} and {repeated[2]}; remove or merge them"
        )
    kind = _ids.key_type(space, "nodes")
    graph.num_nodes = _ids.number(
        space, "ids", f"SELECT {_ids.key('id', kind)} AS key, id, rowid AS row FROM nodes"
    )
    order = _ids.column_of(space, "SELECT row FROM ids_sorted")
    graph.arrays["original_ids"], graph.facts["id_kind"] = _ids.stored_ids(
        space, "ids", kind, _ids.are_padded(space, "nodes")
    )
    columns = {name: np.concatenate(blocks)[order] for name, blocks in numbers.items()}
    if x is not None:
        x = _rounded(x, space)
        graph.arrays["x"], graph.facts["feature_names"] = x.reordered(order), nodes.feature_names
    if "label" in columns:
        graph.arrays["y"], graph.facts["label_names"] = nodes.labels(columns["label"])
    if "split" in columns:
        graph.arrays |= {
            name: np.flatnonzero(columns["split"] == n) for n, name in enumerate(SPLITS)
        }
    graph.owners = columns.get("owner")
    return kind


def _rounded(x: Column, space: Workspace) -> Column:
    """In torch's default dtype, unless that would merge much of a column."""
    if x.dtype == float_dtype() or not survives_rounding(x[span] for span in spans(x)):
        return x
    rounded = Column(space.folder, float_dtype(), x.shape[1:])
    for span in spans(x):
        rounded.append(x[span])
    return rounded


def _check_no_total(nodes: NodeTable, space: Workspace) -> None:
    """A spreadsheet's row of sums has no edge, and is the last row or the only word among ids."""
    words = f"SELECT count(*) FROM nodes WHERE {_ids.key('id', 'HUGEINT')} IS NULL"
    found = space.one(
        "SELECT id, line FROM nodes WHERE regexp_full_match(lower(id), ?) "
        f"AND (rowid = (SELECT max(rowid) FROM nodes) OR ({words}) = 1)",
        "((grand |sub)?totals?|sum|summe|gesamt|average|mean):?",
    )
    if found and not space.one("SELECT 1 FROM edges WHERE src = $1 OR dst = $1", found[0]):
        raise ValueError(
            f"{nodes.path}, line {found[1]}: each row must be a node, but {found[0]!r} has no edge "
            "and looks like a row of sums; remove it, or give the node another id"
        )


def _check_counts_from_one(graph: Stored, edges: Stored, space: Workspace, where: str) -> None:
    """A table that counts from 0 could otherwise fit too, with each row at its neighbour."""
    if isinstance(nodes := edges.num_nodes, int):
        number = _ids.key("id", "HUGEINT")
        (fitting,) = space.one(f"SELECT count_if({number} BETWEEN 1 AND {nodes}) FROM nodes")
        if not fitting == graph.num_nodes == nodes:
            raise ValueError(
                f"{where}: this format names its nodes 1 to {nodes:,}, so the node table must have "
                f"just those ids, but {fitting:,} of its {graph.num_nodes:,} are; count from 1, "
                "and give each node a row"
            )


def _blocks_of(edges: Stored, first_id: int) -> Iterable[Block]:
    src, dst, weight = edges.arrays["src"], edges.arrays["dst"], edges.arrays.get("edge_weight")
    for span in spans(src):
        ends = src[span] + first_id, dst[span] + first_id
        yield Block(*ends, None if weight is None else weight[span])


def _load_edges(
    graph: Stored, edges: EdgeList | Stored, first_id: int, names: bool, space: Workspace
) -> int:
    if isinstance(edges, EdgeList):
        alone = "original_ids" not in graph.arrays  # no node table says how the ids are spelled
        blocks: Iterable[Block] = edges.blocks(names, -(2**63), plain=alone)
    else:
        spelled = str if names else np.int64
        blocks = (
            Block(src.astype(spelled), dst.astype(spelled), weight)
            for src, dst, weight in _blocks_of(edges, first_id)
        )
    kind, count = object if names else np.int64, 0
    space.insert("edges", True, src=np.empty(0, kind), dst=np.empty(0, kind))
    for block in _each_block(graph, blocks, space):
        space.insert(
            "edges", False, src=np.asarray(block.src, kind), dst=np.asarray(block.dst, kind)
        )
        count += len(block.src)
    return count


def _relabel(
    graph: Stored,
    edges: EdgeList | Stored,
    first_id: int,
    kind: str | None,
    space: Workspace,
    where: str,
) -> None:
    """`kind` is that of the node table's key, if there is such a table."""
    has_nodes, names = kind is not None, kind == "VARCHAR"
    try:
        count = _load_edges(graph, edges, first_id, names, space)
    except ValueError as error:
        if names or isinstance(error, DoubtfulFile):
            raise
        count = 0  # a real fault comes again
    if not count and not names:  # "#tag" is a comment only among numbers
        count, names = _load_edges(graph, edges, first_id, True, space), True
    skip, bipartite = 0, isinstance(edges, Stored) and isinstance(edges.num_nodes, tuple)
    if isinstance(edges, EdgeList):
        bipartite = edges.kind == "bip"
        if count and edges.doubtful and "edge_weight" not in graph.arrays:
            skip = int(_ids.is_header(space, where, has_nodes))
    if bipartite and has_nodes:
        raise ValueError(
            f"{where}: a node table needs one set of nodes, but the graph is bipartite"
        )
    tables = ["sources" if bipartite else "ids", "ids"]
    if kind is None:
        kind = _number_ends(graph, space, names, skip, bipartite, where)
    ends = [_ids.key(end, kind) if names else end for end in ("src", "dst")]
    frames = _ids.numbered_ends(space, ends, tables, skip)
    for frame in space.counted(frames, "joining", len, count - skip):
        for end in "src", "dst":
            if (numbers := frame[end].to_numpy()).min() < 0:
                place = len(graph.arrays[end]) + int(numbers.argmin())
                (name,) = space.one(f"SELECT {end} FROM edges WHERE rowid = {place + skip}")
                raise ValueError(
                    f"{where}: each end of an edge must have a row in the node table, but {name!r} "
                    f"of edge {place + 1} has none; add the row, or remove the edge"
                )
            graph.arrays[end].append(numbers)


def _number_ends(
    graph: Stored, space: Workspace, names: bool, skip: int, bipartite: bool, where: str
) -> str:
    """Without a node table, the nodes are the ids that the edges name."""
    ends = [
        f"SELECT DISTINCT {end} AS id FROM edges WHERE rowid >= {skip}" for end in ("src", "dst")
    ]
    space.sql(f"CREATE TABLE named AS {' UNION '.join(ends)}")
    kind = _ids.key_type(space, "named") if names else "BIGINT"
    if kind == "VARCHAR":
        _check_none_missing(space, where)
    sides = {"sources": ends[0], "ids": ends[1]} if bipartite else {"ids": "FROM named"}
    counts, padded = [], names and _ids.are_padded(space, "named")
    for table, rows in sides.items():
        counts.append(
            _ids.number(
                space,
                table,
                f"SELECT {_ids.key('id', kind) if names else 'id'} AS key, id FROM ({rows})",
            )
        )
        name = "original_ids" if table == "ids" else "src_original_ids"
        graph.arrays[name], graph.facts["id_kind"] = _ids.stored_ids(space, table, kind, padded)
    graph.num_nodes = (counts[0], counts[1]) if bipartite else counts[0]
    return kind


def _check_none_missing(space: Workspace, where: str) -> None:
    """Among names, NA is Namibia. Among numbers it is a gap, which must not become a node."""
    words = f"FROM named WHERE {_ids.key('id', 'HUGEINT')} IS NULL"
    gap = "lower(id) IN ('na', 'n/a', 'nan', 'null', 'none', '?', '-')"
    count, gaps, example = space.one(f"SELECT count(*), count_if({gap}), min(id) {words}")
    if count and count == gaps:
        raise ValueError(f"{where}: an edge must have both ends, but one is {example!r}; remove it")
