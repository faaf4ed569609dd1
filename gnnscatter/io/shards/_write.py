"""Partitioning a graph in one process, into a file per part. The edges may stay on disk."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._checks import check_choice, check_count, check_index, check_range, check_tensor
from ...graph import NAMES, checked_graph, metis_owners, range_owners, renumber
from .._data import SPLITS, GraphData, Stored, sides
from .._database import Workspace, workspace
from .._disk import Array, Column, spans
from .._limits import check_memory
from ._manifest import check_writable, replace_contents
from ._streaming import streaming_owners

_FACTS = ("label_names", "feature_names", "first_id")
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
    data: GraphData,
    folder: str | os.PathLike[str],
    parts: int,
    partitioner: str | Tensor = "metis",
    *,
    ranks_per_host: int | None = None,
) -> ShardSummary:
    """Split a graph for `load_shard` on `parts` ranks. Not collective: call it in one process.

    Args:
        data: from `gs.read_graph`, or built from your own tensors.
        folder: new, empty, or with earlier shards, which stay loadable until the new ones are
            complete. Nothing else in it is touched.
        partitioner: "metis", "balanced" or "even", with the same result as in `gs.DistGraph`;
            "streaming", which needs no memory for the edges; or a tensor with each node's part.
        ranks_per_host: "metis" and "streaming" then cut between the hosts first. Default: one host.
    """
    hosts = check_target(Path(folder), parts, partitioner, ranks_per_host)
    graph = as_stored(data)
    if isinstance(partitioner, Tensor):
        graph.owners = check_index("partitioner", partitioner).cpu().numpy()
    with workspace(folder, Path(folder)) as space:
        return write_stored(graph, Path(folder), hosts, partitioner, space)


def check_target(
    folder: Path, parts: int, partitioner: object, ranks_per_host: int | None
) -> list[range]:
    """Returns each host's parts."""
    if not isinstance(partitioner, Tensor):
        check_choice("partitioner", partitioner, (*NAMES, "streaming"))
    if not 1 <= (parts := check_count("parts", parts)) <= MAX_PARTS:
        raise ValueError(f"parts must be from 1 to {MAX_PARTS}, one per rank, but is {parts}")
    if isinstance(ranks_per_host, Integral) and ranks_per_host < 1:
        raise ValueError(
            f"ranks_per_host must be 1 or more, but is {ranks_per_host}; leave it out for one host"
        )
    step = parts if ranks_per_host is None else check_count("ranks_per_host", ranks_per_host)
    check_writable(folder)
    return [range(first, min(first + step, parts)) for first in range(0, parts, step)]


def write_stored(
    graph: Stored, folder: Path, hosts: list[range], partitioner: Any, space: Workspace
) -> ShardSummary:
    """A graph's own `owners` go before the partitioner."""
    arrays, counts, parts = dict(graph.arrays), sides(graph.num_nodes), hosts[-1].stop
    src, dst, name = (
        arrays.pop("src"),
        arrays.pop("dst"),
        partitioner if graph.owners is None else "owners",
    )
    paired = isinstance(graph.num_nodes, tuple | list)
    two_sides = paired and (counts[0] != counts[1] or name in ("metis", "streaming"))
    check_memory(
        str(folder),
        f"placing {graph.num_nodes} nodes",
        48 * sum(counts[: 1 + two_sides]),
        "number the nodes without gaps",
    )
    degrees = _degrees(dst, counts[1])
    owners = _owners(graph, name, counts[: 1 + two_sides], degrees, hosts, space)
    layouts = [renumber(side, parts) for side in owners]
    (sources, src_ids, src_numbers), (targets, ids, numbers) = layouts[0], layouts[-1]
    owner, edge_counts = (
        owners[-1].numpy(),
        np.bincount(owners[-1], degrees, parts).astype(np.int64),
    )
    del degrees

    by_edge = _Dealer(edge_counts, space)
    weight = arrays.pop("edge_weight", None)
    for span in space.counted(
        spans(src, *[weight] * (weight is not None)), "placing edges", _length, len(src)
    ):
        u, v = src[span], dst[span]
        rows = {
            "edge_ids": np.arange(span.start, span.stop),
            "src": src_numbers.numpy()[u],
            "dst": numbers.numpy()[v],
        }
        by_edge.deal(owner[v], rows | ({} if weight is None else {"edge_weight": weight[span]}))
    splits = {
        name: _split(arrays.pop(name), owner, numbers.numpy(), parts)
        for name in SPLITS
        if name in arrays
    }
    by_node = {}
    for key, array in arrays.items():
        side, sizes = (
            (owners[0].numpy(), sources.sizes) if key.startswith("src") else (owner, targets.sizes)
        )
        by_node[key] = dealer = _Dealer(sizes, space)
        for span in (*spans(array), slice(0, 0)):
            dealer.deal(side[span], {key: array[span]})
    empty = {key: np.empty(0, np.int64) for key in ("edge_ids", "src", "dst")}
    by_edge.deal(owner[:0], empty | ({} if weight is None else {"edge_weight": weight[:0]}))
    cut, halo, stamps = list[int](), list[int](), np.full(counts[0], -1)

    def shards() -> Iterator[dict[str, Array]]:
        for part in space.counted(range(parts), "writing parts", lambda _: 1, parts):
            own_sources, own = (
                slice(*each.offsets[part : part + 2]) for each in (sources, targets)
            )
            shard: dict[str, Any] = {"node_ids": ids[own].numpy(), **by_edge.part(part)}
            if two_sides:
                shard["src_node_ids"] = src_ids[own_sources].numpy()
            for dealer in by_node.values():
                shard |= dealer.part(part)
            shard |= {key: split[part] - own.start for key, split in splits.items()}
            crossing, distinct = _crossing(shard["src"], own_sources, stamps, sum(cut))
            cut.append(crossing)
            halo.append(distinct)
            yield shard

    facts = {
        "num_nodes": counts if paired else counts[0],
        "partitioner": name,
        "sizes": targets.sizes,
        "src_sizes": sources.sizes if two_sides else None,
    }
    newer = {key: value for key, value in graph.facts.items() if value}
    replace_contents(folder, facts | newer | {"version": 2 if newer else 1}, shards())
    return ShardSummary(targets.sizes, tuple(edge_counts.tolist()), tuple(cut), tuple(halo))


def _length(span: slice) -> int:
    return span.stop - span.start


def _degrees(ends: Array, count: int) -> NDArray:
    degrees = np.zeros(count, np.int64)
    for span in spans(ends):
        np.add.at(degrees, ends[span], 1)
    return degrees


def _owners(
    graph: Stored,
    name: str,
    counts: tuple[int, ...],
    degrees: NDArray,
    hosts: list[range],
    space: Workspace,
) -> list[Tensor]:
    src, dst, parts = graph.arrays["src"], graph.arrays["dst"], hosts[-1].stop
    if graph.owners is not None:
        if len(counts) > 1 or graph.owners.shape != counts:
            raise ValueError(
                f"owners must name a part for each of {graph.num_nodes} nodes, but have the "
                f"shape {list(graph.owners.shape)}"
            )
        owners = torch.from_numpy(graph.owners).contiguous()
        check_range("owners", owners, 0, parts, "count the parts from 0, or ask for more of them")
        return [owners]
    if name == "metis":
        fix = 'use the "streaming" or the "balanced" partitioner'
        check_memory(
            "METIS", f"{len(src):,} edges", (120 * len(src) + 100 * sum(counts)) * (parts > 1), fix
        )
        return metis_owners(
            torch.from_numpy(src[:]), torch.from_numpy(dst[:]), counts, parts, hosts
        )
    if name == "streaming":
        work = np.concatenate([np.ones(sum(counts[:-1]), np.int64), degrees + 1])
        found = streaming_owners(src, dst, work, sum(counts[:-1]), hosts, space)
        return list(torch.from_numpy(found).split(list(counts)))
    every = [_degrees(src, counts[0]), degrees] if len(counts) > 1 else [degrees]
    return [range_owners(name, torch.from_numpy(each + 1), parts) for each in every]


class _Dealer:
    """Deals rows out to the parts, on disk, keeping their order within each."""

    def __init__(self, sizes: Sequence[int] | NDArray, space: Workspace) -> None:
        self._starts = np.concatenate([[0], np.cumsum(sizes)]).tolist()
        self._next, self._folder, self._columns = (
            self._starts[:-1],
            space.folder,
            dict[str, Column](),
        )

    def deal(self, owners: NDArray, arrays: dict[str, NDArray]) -> None:
        split, order, _ = renumber(torch.from_numpy(owners), len(self._next))
        filled = np.flatnonzero(split.sizes).tolist()
        for name, array in arrays.items():
            if name not in self._columns:
                self._columns[name] = Column(self._folder, array.dtype, array.shape[1:])
            rows = array.take(order.numpy(), 0)
            for part in filled:
                self._columns[name].write(
                    self._next[part], rows[slice(*split.offsets[part : part + 2])]
                )
        for part in filled:
            self._next[part] += split.sizes[part]

    def part(self, part: int) -> dict[str, Column]:
        return {name: c.part(*self._starts[part : part + 2]) for name, c in self._columns.items()}


def _split(nodes: NDArray, owners: NDArray, numbers: NDArray, parts: int) -> list[NDArray]:
    split, order, _ = renumber(torch.from_numpy(owners[nodes]), parts)
    return np.split(numbers[nodes[order.numpy()]], split.offsets[1:-1])


def _crossing(src: Column, own: slice, stamps: NDArray, first: int) -> tuple[int, int]:
    """The numbers of remote sources and of distinct ones. All `stamps` are below `first`."""
    crossing = distinct = 0
    for span in spans(src):
        remote = (block := src[span])[(block < own.start) | (block >= own.stop)]
        new = remote[stamps[remote] < first]
        stamps[new] = marks = np.arange(len(new)) + first + crossing
        crossing, distinct = crossing + len(remote), distinct + int((stamps[new] == marks).sum())
    return crossing, distinct


def as_stored(data: GraphData) -> Stored:
    tensors = _checked(data)
    src, dst = tensors.pop("edge_index").long().numpy()
    arrays = {"src": src, "dst": dst} | {name: t.numpy() for name, t in tensors.items()}
    facts: dict[str, Any] = {name: getattr(data, name) for name in _FACTS}
    for name, count in zip(
        ("src_original_ids", "original_ids"), sides(data.num_nodes), strict=True
    ):
        if isinstance(ids := getattr(data, name), np.ndarray):
            if ids.shape != (count,):
                raise ValueError(
                    f"{name} must have an id for each of the {count} nodes, but has {ids.shape}"
                )
            whole = all(isinstance(each, int) for each in ids.tolist())
            facts["id_kind"] = "integer" if whole and facts.get("id_kind") != "text" else "text"
            arrays[name] = np.array([str(each).encode() for each in ids.tolist()], "S")
    return Stored(data.num_nodes, arrays, facts)


def _checked(data: GraphData) -> dict[str, Tensor]:
    if not isinstance(data, GraphData):
        raise TypeError(
            f"data must be a gs.io.GraphData, but is a {type(data).__name__}; use gs.read_graph, "
            "or gs.io.GraphData(edge_index, num_nodes, x=...)"
        )
    counts = checked_graph(data.edge_index, data.num_nodes, data.edge_weight)
    tensors = {
        name: check_tensor(name, value).detach().cpu()
        for name, value in vars(data).items()
        if name not in ("num_nodes", *_FACTS)
        and value is not None
        and not (name.endswith("original_ids") and isinstance(value, np.ndarray))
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
    return tensors
