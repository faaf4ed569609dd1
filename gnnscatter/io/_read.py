"""Choosing the reader for a graph file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ._data import GraphData, lacks_reverse, with_reverses
from .formats import read_npz
from .shards import is_sharded

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".gpickle")
_OTHERS = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".mat", ".zip", ".tar", ".tgz")


def read_graph(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[int | str] | None = None,
    relabel: bool = False,
    undirected: bool = False,
) -> GraphData:
    """Read a whole graph into this process. Not collective, and needs no `gs.init`.

    It returns the edges that the file states, in its order, and then the reverses that a symmetric
    format implies. An edge list's ids are the node numbers; an id that no edge names is an isolated
    node. Nothing is ever unpickled.

    Args:
        path: an `.npz` archive, a Matrix Market file (`.mtx`), a METIS file (`.graph`, `.metis`),
            the folder of an OGB dataset, or else an edge list. Text may be compressed.
        columns: an edge list's source, target and, optionally, weight, by name or by position from
            0. Needed only where the file doesn't make them clear.
        relabel: number an edge list's nodes without gaps. `original_ids` then has the file's ids.
        undirected: add the reverse of each edge that has none.

    Raises:
        ValueError: the file is broken, ambiguous or too large. The message has the line and cause.

    Example:
        >>> data = gs.read_graph("cora.npz")
        >>> graph = gs.DistGraph.from_global(data.edge_index, data.num_nodes, data.edge_weight)
        >>> x = graph.shard(data.x)
    """
    _check_columns(columns)
    data = _read(Path(path), columns, relabel)
    if not undirected:
        return data
    if not isinstance(data.num_nodes, int):
        raise ValueError(
            f"{path}: undirected needs one set of nodes, but the graph is bipartite with "
            f"{data.num_nodes}; build a second graph from edge_index.flip(0) for the way back"
        )
    return with_reverses(data, lacks_reverse(data.edge_index.numpy(), data.num_nodes))


def _read(path: Path, columns: Sequence[int | str] | None, relabel: bool) -> GraphData:
    def no_edge_list(kind: str) -> None:
        if columns is not None or relabel:
            raise ValueError(
                f"{path}: columns and relabel apply to edge lists, but this is {kind}; omit them"
            )

    if path.suffix.lower() == ".npz":
        no_edge_list("an archive")
        return read_npz(path)
    if is_sharded(path):
        raise ValueError(f"{path}: this folder holds shards; load it with gs.io.load_shard")

    # These import pandas, which is slow.
    from .formats import (
        BANNER,
        OPENERS,
        open_text,
        read_edge_list,
        read_matrix_market,
        read_metis,
        read_ogb,
    )

    if path.is_dir():
        no_edge_list("a folder")
        return read_ogb(path)
    ending = (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()
    if ending in _PICKLES:
        raise ValueError(
            f"{path}: pickles are never loaded, because that can run code; if you trust this one, "
            "load it yourself and write numpy.savez(path, edge_index=..., x=..., y=...)"
        )
    if ending in (*_OTHERS, ".npz"):
        raise ValueError(
            f"{path}: a graph must be .npz, Matrix Market, METIS, an OGB folder or an edge list, "
            f"but this is {ending}; unpack it, or save it as CSV"
        )
    with open_text(path) as text:
        if first := next((line for line in text.lines() if line.strip()), ""):
            text.unread(first)
        if ending in (".mtx", ".mm") or BANNER.match(first):
            no_edge_list("a Matrix Market file")
            return read_matrix_market(text)
        if ending in (".graph", ".metis"):
            no_edge_list("a METIS file")
            return read_metis(text)
        return read_edge_list(text, columns, relabel)


def _check_columns(columns: object) -> None:
    if columns is not None and not (
        isinstance(columns, tuple | list)
        and all(isinstance(c, str) or (isinstance(c, int) and c >= 0) for c in columns)
        and len(columns) == len(set(columns)) in (2, 3)
    ):
        raise ValueError(
            "columns must be two or three different names or positions from 0 (source, target, "
            f"weight), but is {columns!r}"
        )
