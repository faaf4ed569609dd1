"""Each rank loading its own part of a graph."""

from __future__ import annotations

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._control import Group, header, operation
from ..._job import current_job
from ...graph import DistGraph, assembled, nodes_with_ids
from ...partition import Partition
from .._data import SPLITS, decoded_ids, sides
from .._node_arrays import read_node_arrays
from ..formats import check_ids, load_arrays
from ._manifest import MANIFEST, checked_part, read_manifest

_ROWS = ("x", "y", *SPLITS, "original_ids", "src_original_ids", "batch")
_GRAPH = ("node_ids", "src_node_ids", "src", "dst", "edge_ids", "edge_weight")


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of a graph, on its device. What the graph lacks is None. Not collective.

    Attributes:
        graph: its `node_ids` and `edge_ids` are the numbers in the graph that was partitioned.
        x, y, original_ids, batch: a row for each of this rank's nodes. Ids that are no int64 are a
            NumPy array of objects.
        label_names, feature_names, first_id: as in GraphData.
        train_idx, val_idx, test_idx: positions among those rows.
        src_original_ids: a row for each of this rank's sources, if the graph is bipartite.
    """

    graph: DistGraph
    x: Tensor | None = None
    y: Tensor | None = None
    train_idx: Tensor | None = None
    val_idx: Tensor | None = None
    test_idx: Tensor | None = None
    original_ids: Any = None
    src_original_ids: Any = None
    label_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    batch: Tensor | None = None
    first_id: int = 0

    @property
    def edge_index(self) -> Tensor:
        """That of its graph, for use after `gs.distribute`. Collective at its first use."""
        return self.graph.edge_index


@operation("plan")
def load_shard(
    folder: str | os.PathLike[str], node_data: str | os.PathLike[str] | None = None
) -> Shard:
    """Load what `gnnscatter partition` or `write_shards` wrote. Collective over the graph group.

    The group may have any size. Each rank reads the manifest and the parts that hold its share, so
    with a rank per part a host needs only its ranks' files. Ranks take consecutive parts, and a
    part that two ranks share is divided between them in proportion.

    Args:
        node_data: an `.npz` archive with `x`, `y` or splits, as in `gs.read_graph`.

    Example:
        >>> shard = gs.io.load_shard("shards")
        >>> logits = model(shard.x, shard.graph)[shard.train_idx]
        >>> loss = gs.mean_loss(F.cross_entropy(logits, shard.y[shard.train_idx], reduction="none"))
    """
    group = current_job().graph
    with group.checking():
        manifest = read_manifest(Path(folder))
        try:
            num_nodes, sources, targets, arrays = _read_share(Path(folder), manifest, group)
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"{folder}: {MANIFEST} and this rank's part must follow the shard format, but "
                f"don't ({error!r}); run `gnnscatter partition` again"
            ) from None
        kind, first_id = manifest.get("id_kind"), manifest.get("first_id", 0)
        tensors = {name: decoded_ids(array, kind) for name, array in arrays.items()}
        if node_data is not None:
            if Path(node_data).suffix.lower() != ".npz":
                raise ValueError(
                    f"shards are loaded as they were written; pass the table {node_data} to "
                    "`gnnscatter partition` as --node-data, and leave it out here"
                )
            given = arrays["node_ids"], tensors.get("original_ids"), first_id
            tensors |= read_node_arrays(Path(node_data), targets.total, *given)
    group.check_collective(
        header("load_shard", manifest_checksum=zlib.crc32(repr(manifest).encode()))
    )
    with torch.inference_mode(False):  # a graph may be used for training later
        tensors = {name: _on(group.device, value) for name, value in tensors.items()}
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
    names = {n: tuple(manifest[n]) for n in ("label_names", "feature_names") if manifest.get(n)}
    rows = {name: tensors.get(name) for name in _ROWS}
    return Shard(graph, **rows, **names, first_id=first_id)  # type: ignore[arg-type]


def _on(device: torch.device, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, copy=value.is_inference())


def _regrouped(parts: Partition, ranks: int) -> Partition:
    """Each rank takes an equal number of parts, and a part that two share is cut in proportion."""
    cuts = []
    for rank in range(ranks):
        part, rest = divmod(rank * len(parts.sizes), ranks)
        cuts.append(parts.offsets[part] + parts.sizes[part] * rest // ranks)
    return Partition(np.diff([*cuts, parts.total]).tolist())


def _read_share(
    folder: Path, manifest: dict[str, Any], group: Group
) -> tuple[int | tuple[int, int], Partition | None, Partition, dict[str, NDArray]]:
    num_nodes, parts, stored = (
        manifest["num_nodes"],
        len(manifest["parts"]),
        Partition(manifest["sizes"]),
    )
    stored_sources = None if manifest["src_sizes"] is None else Partition(manifest["src_sizes"])
    layouts = (stored_sources or stored, stored)
    if [(len(p.sizes), p.total) for p in layouts] != [(parts, n) for n in sides(num_nodes)]:
        raise TypeError(f"the sizes don't split {num_nodes} nodes into {parts} parts")
    sources, targets = (_regrouped(layout, group.size) for layout in layouts)
    first = targets.offsets[group.rank]
    pieces = []
    for part in range(group.rank * parts // group.size, -(-(group.rank + 1) * parts // group.size)):
        arrays = _read_part(
            checked_part(folder, manifest["parts"][part]), part, stored_sources, stored
        )
        of_sources, of_nodes = (
            slice(
                *(
                    max(end - old.offsets[part], 0)
                    for end in new.offsets[group.rank : group.rank + 2]
                )
            )
            for old, new in zip(layouts, (sources, targets), strict=True)
        )
        of_edges: Any = slice(None)
        if of_nodes.start or of_nodes.stop < stored.sizes[part]:
            of_edges = (arrays["dst"] >= first) & (arrays["dst"] < targets.offsets[group.rank + 1])
        for name, array in arrays.items():
            if name in SPLITS:
                mine = array[(array >= of_nodes.start) & (array < of_nodes.stop)]
                arrays[name] = mine + (stored.offsets[part] - first)
            elif name in ("src", "dst", "edge_ids", "edge_weight"):
                arrays[name] = array[of_edges]
            else:
                arrays[name] = array[of_sources if name.startswith("src_") else of_nodes]
        pieces.append(arrays)
    whole = len(pieces) == 1 and parts == group.size  # else a copy lets go of the other rows
    arrays = (
        pieces[0]
        if whole
        else {name: np.concatenate([p.pop(name) for p in pieces]) for name in list(pieces[0])}
    )
    bipartite = isinstance(num_nodes, list)
    return sides(num_nodes) if bipartite else num_nodes, stored_sources and sources, targets, arrays


def _read_part(
    path: Path, part: int, sources: Partition | None, targets: Partition
) -> dict[str, NDArray]:
    arrays = load_arrays(path, _GRAPH + _ROWS)
    # The kernels trust these, and the format is open to other writers.
    first, last = targets.offsets[part : part + 2]
    edges = len(arrays["edge_ids"])
    lengths = {"node_ids": last - first, "src": edges, "dst": edges, "edge_ids": edges}
    if sources is not None:
        lengths["src_node_ids"] = sources.sizes[part]
    for name, length in lengths.items():
        if arrays[name].shape != (length,) or arrays[name].dtype != "int64":
            raise TypeError(f"{name} is not int64 [{length}]")
    for name, length in [("edge_weight", edges), ("x", last - first), ("y", last - first)]:
        if name in arrays and len(arrays[name]) != length:
            raise TypeError(f"{name} does not have {length} rows")
    check_ids(str(path), "src", arrays["src"], (sources or targets).total)
    check_ids(str(path), "dst", arrays["dst"], last, first)
    return arrays
