"""From files to shards, without the graph in memory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ._data import GraphData
from ._database import workspace
from ._limits import check_sparse_ids
from ._read import Options, read_in
from .shards import ShardSummary, as_stored, check_target, write_stored


def partition_file(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    parts: int,
    partitioner: str = "metis",
    *,
    ranks_per_host: int | None = None,
    progress: bool = False,
    **options: Any,
) -> ShardSummary:
    """`write_shards(read_graph(path, **options), ...)`, on disk. Not collective.

    Edge lists, node tables, and Matrix Market, METIS and DIMACS files pass through in blocks, so
    memory grows with the nodes only, unless the partitioner is "metis". Datasets' folders, `.npz`
    archives, and any graph with `.npz` node data are read whole.
    Temporary files go to TMPDIR, or else beside `folder`.

    Args:
        partitioner: as in `write_shards`. A node table's `owner` column goes before it.
        ranks_per_host: as in `write_shards`.
        progress: show progress bars on standard error.
    """
    hosts = check_target(Path(folder), parts, partitioner, ranks_per_host)
    given = Options(**options)
    with workspace(path, Path(folder), progress) as space:
        graph = read_in(space, Path(path), given, on_disk=True)
        graph = as_stored(graph) if isinstance(graph, GraphData) else graph
        if given.num_nodes is None and graph.arrays.keys() <= {"src", "dst", "edge_weight"}:
            check_sparse_ids(str(path), graph.num_nodes, len(graph.arrays["src"]))
        return write_stored(graph, Path(folder), hosts, partitioner, space)
