"""Partitioning a whole graph in one process, into a file per rank."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._checks import check_choice, check_count, check_index, check_range, check_tensor
from ...graph import NAMES, checked_graph, has_two_sides, owners_alone, renumber
from .._data import SPLITS, GraphData
from ._manifest import check_writable, replace_contents

MAX_PARTS = 2**16


@dataclasses.dataclass(frozen=True)
class ShardSummary:
    """What `write_shards` made. Each attribute has a number per part. Not collective.

    Attributes:
        nodes, edges: the (destination) nodes that the part owns, and the edges that end in them.
        cut: those of its edges whose source is in another part.
        halo: the distinct sources of those edges, which are the rows that a gather receives.
    """

    nodes: tuple[int, ...]
    edges: tuple[int, ...]
    cut: tuple[int, ...]
    halo: tuple[int, ...]

    @property
    def balance(self) -> float:
        """The largest part's nodes + edges, over the mean. 1 is perfect."""
        work = [nodes + edges for nodes, edges in zip(self.nodes, self.edges, strict=True)]
        return max(work) * len(work) / sum(work) if any(work) else 1.0


def write_shards(
    data: GraphData, folder: str | os.PathLike[str], parts: int, partitioner: str = "metis"
) -> ShardSummary:
    """Split a graph for `load_shard` on `parts` ranks. Not collective: call it in one process.

    Args:
        data: from `gs.read_graph`, or built from your own tensors.
        folder: new, empty, or with earlier shards, which stay loadable until the new ones are
            complete. Nothing else in it is touched.
        partitioner: "metis", "balanced" or "even", with the same result as in `gs.DistGraph`.
    """
    check_choice("partitioner", partitioner, NAMES)
    if not 1 <= (parts := check_count("parts", parts)) <= MAX_PARTS:
        raise ValueError(f"parts must be from 1 to {MAX_PARTS}, one per rank, but is {parts}")
    counts, tensors = _checked(data)
    check_writable(Path(folder))
    src, dst = tensors.pop("edge_index").long()
    two_sides = has_two_sides(data.num_nodes, (partitioner, partitioner))
    owners = owners_alone(partitioner, counts[: 1 + two_sides], src, dst, parts)
    layouts = [renumber(side, parts) for side in owners]
    (sources, src_ids, src_numbers), (targets, ids, numbers) = layouts[0], layouts[-1]
    edges, edge_ids, _ = renumber(owners[-1][dst], parts)
    cut, halo = [], []

    def shards() -> Iterator[dict[str, NDArray]]:
        for part in range(parts):
            own_sources, own, own_edges = (
                slice(*split.offsets[part : part + 2]) for split in (sources, targets, edges)
            )
            nodes, mine = ids[own], edge_ids[own_edges]
            shard = {"node_ids": nodes, "edge_ids": mine}
            shard |= {"src": src_numbers[src[mine]], "dst": numbers[dst[mine]]}
            if two_sides:
                shard["src_node_ids"] = src_ids[own_sources]
            rows = {"edge_weight": mine, "src_original_ids": src_ids[own_sources]}
            for name, whole in tensors.items():
                if name in SPLITS:
                    shard[name] = numbers[whole[owners[-1][whole] == part]] - own.start
                else:
                    shard[name] = whole[rows.get(name, nodes)]
            remote = shard["src"][owners[0][src[mine]] != part].numpy()
            cut.append(len(remote))
            halo.append(len(np.unique(remote)))
            yield {name: tensor.numpy() for name, tensor in shard.items()}

    facts = {
        "num_nodes": counts if isinstance(data.num_nodes, tuple | list) else counts[0],
        "partitioner": partitioner,
        "sizes": targets.sizes,
        "src_sizes": sources.sizes if two_sides else None,
    }
    replace_contents(Path(folder), facts, shards())
    return ShardSummary(targets.sizes, edges.sizes, tuple(cut), tuple(halo))


def _checked(data: GraphData) -> tuple[tuple[int, ...], dict[str, Tensor]]:
    if not isinstance(data, GraphData):
        raise TypeError(
            f"data must be a gs.io.GraphData, but is a {type(data).__name__}; use gs.read_graph, "
            "or gs.io.GraphData(edge_index, num_nodes, x=...)"
        )
    counts = checked_graph(data.edge_index, data.num_nodes, data.edge_weight)
    tensors = {
        name: check_tensor(name, value).detach().cpu()
        for name, value in vars(data).items()
        if name != "num_nodes" and value is not None
    }
    for name, tensor in tensors.items():
        count = counts[0 if name == "src_original_ids" else 1]
        if tensor.dtype is torch.bfloat16:
            raise TypeError(f"{name} must have a NumPy dtype, but is bfloat16; use .float()")
        if name in SPLITS:
            if check_index(name, tensor).dim() != 1:
                raise ValueError(f"{name} must be a list, but has the shape {list(tensor.shape)}")
            check_range(name, tensor, 0, count, "a split lists nodes")
        elif not name.startswith("edge") and tensor.shape[:1] != (count,):
            raise ValueError(
                f"{name} must have a row for each of the {count} nodes, but has the shape "
                f"{list(tensor.shape)}"
            )
    return counts, tensors
