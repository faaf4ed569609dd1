"""Each rank loading its own part of a graph."""

from __future__ import annotations

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._control import Group, header, operation
from ..._job import current_job
from ...graph import DistGraph, assembled, nodes_with_ids
from ...partition import Partition
from .._data import SPLITS, sides
from ..formats import check_ids, load_arrays
from ._manifest import MANIFEST, checked_part, read_manifest

_ROWS = ("x", "y", *SPLITS, "original_ids", "src_original_ids")
_GRAPH = ("node_ids", "src_node_ids", "src", "dst", "edge_ids", "edge_weight")


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of a graph, on its device. What the graph lacks is None. Not collective.

    Attributes:
        graph: its `node_ids` and `edge_ids` are the numbers in the graph that was partitioned.
        x, y, original_ids: a row for each of this rank's nodes.
        train_idx, val_idx, test_idx: positions among those rows.
        src_original_ids: a row for each of this rank's sources, if the graph is bipartite.
    """

    graph: DistGraph
    x: Tensor | None = None
    y: Tensor | None = None
    train_idx: Tensor | None = None
    val_idx: Tensor | None = None
    test_idx: Tensor | None = None
    original_ids: Tensor | None = None
    src_original_ids: Tensor | None = None


@operation("plan")
def load_shard(folder: str | os.PathLike[str]) -> Shard:
    """Load what `gnnscatter partition` or `write_shards` wrote. Collective over the graph group.

    Each rank reads the manifest and its own part, so a host needs only its ranks' files. The group
    must have as many ranks as the folder has parts.

    Example:
        >>> shard = gs.io.load_shard("shards")
        >>> logits = model(shard.x, shard.graph)[shard.train_idx]
        >>> loss = gs.mean_loss(F.cross_entropy(logits, shard.y[shard.train_idx], reduction="none"))
    """
    group = current_job().graph
    with group.checking():
        manifest = read_manifest(Path(folder))
        try:
            num_nodes, sources, targets, arrays = _read_part(Path(folder), manifest, group)
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"{folder}: {MANIFEST} and this rank's part must follow the shard format, but "
                f"don't ({error!r}); run `gnnscatter partition` again"
            ) from None
    group.check_collective(
        header("load_shard", manifest_checksum=zlib.crc32(repr(manifest).encode()))
    )
    with torch.inference_mode(False):  # a graph may be used for training later
        tensors = {name: torch.from_numpy(a).to(group.device) for name, a in arrays.items()}
        own = nodes_with_ids(targets, tensors["node_ids"])
        graph = assembled(
            num_nodes,
            own if sources is None else nodes_with_ids(sources, tensors["src_node_ids"]),
            own,
            tensors["src"],
            tensors["dst"],
            tensors["edge_ids"],
            tensors.get("edge_weight"),
        )
    return Shard(graph, *map(tensors.get, _ROWS))


def _read_part(
    folder: Path, manifest: dict[str, Any], group: Group
) -> tuple[int | tuple[int, int], Partition | None, Partition, dict[str, NDArray]]:
    if (parts := len(manifest["parts"])) != group.size:
        raise ValueError(
            f"{folder}: a graph group needs a rank for each of the {parts} parts, but has "
            f"{group.size}; use graph_parallel={parts}, or partition with --parts {group.size}"
        )
    num_nodes, targets = manifest["num_nodes"], Partition(manifest["sizes"])
    sources = None if manifest["src_sizes"] is None else Partition(manifest["src_sizes"])
    layouts = (sources or targets, targets)
    if [(len(p.sizes), p.total) for p in layouts] != [(parts, n) for n in sides(num_nodes)]:
        raise TypeError(f"the sizes don't split {num_nodes} nodes into {parts} parts")
    path = checked_part(folder, manifest["parts"][group.rank])
    arrays = load_arrays(path, _GRAPH + _ROWS)

    # The kernels trust these, and the format is open to other writers.
    first, last = targets.offsets[group.rank : group.rank + 2]
    edges = len(arrays["edge_ids"])
    lengths = {"node_ids": last - first, "src": edges, "dst": edges, "edge_ids": edges}
    if sources is not None:
        lengths["src_node_ids"] = sources.sizes[group.rank]
    for name, length in lengths.items():
        if arrays[name].shape != (length,) or arrays[name].dtype != "int64":
            raise TypeError(f"{name} is not int64 [{length}]")
    for name, length in [("edge_weight", edges), ("x", last - first), ("y", last - first)]:
        if name in arrays and len(arrays[name]) != length:
            raise TypeError(f"{name} does not have {length} rows")
    check_ids(str(path), "src", arrays["src"], layouts[0].total)
    check_ids(str(path), "dst", arrays["dst"], last, first)
    bipartite = isinstance(num_nodes, list)
    return sides(num_nodes) if bipartite else num_nodes, sources, targets, arrays
