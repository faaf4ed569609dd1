"""A whole graph in one process, and the rules that hold whichever file it came from."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._disk import spans
from ._limits import check_memory

SPLITS = ("train_idx", "val_idx", "test_idx")


@dataclasses.dataclass(frozen=True, eq=False)
class GraphData:
    """What `gs.read_graph` returns: CPU tensors, or None for what the file lacks. Not collective.

    Attributes:
        edge_index: int64 `[2, E]`, sources then destinations.
        num_nodes: a count, or `(sources, destinations)` for a bipartite graph.
        edge_weight: `[E]` or `[E, H]`.
        x, y: features and labels, a row per (destination) node.
        train_idx, val_idx, test_idx: int64 node numbers.
        original_ids: after relabelling, the file's id of each (destination) node: an int64 tensor,
            or else a NumPy array of `str` or of `int` objects.
        src_original_ids: the same for the sources of a bipartite graph.
        label_names: the name of each class of `y`, unless a node table's labels are its numbers.
        feature_names: the node table's columns that `x` is made of.
        batch: in a TU dataset, the graph that each node belongs to.
        first_id: what the file calls node 0 if there are no `original_ids`: 1 in a format that
            counts from 1, and else 0.
    """

    edge_index: Tensor
    num_nodes: int | tuple[int, int]
    edge_weight: Tensor | None = None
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


def sides(num_nodes: int | tuple[int, int]) -> tuple[int, int]:
    return (num_nodes[0], num_nodes[1]) if isinstance(num_nodes, tuple | list) else (num_nodes,) * 2


def decoded_ids(array: NDArray, kind: str | None) -> Any:
    """A tensor; or for ids that are stored as UTF-8, an array of `str` or of `int`, by `kind`."""
    if array.dtype.kind != "S":
        return torch.from_numpy(array)
    decode = int if kind == "integer" else bytes.decode
    return np.fromiter(map(decode, array.tolist()), object, len(array))


def lacks_reverse(edge_index: NDArray, nodes: int) -> NDArray[np.bool_]:
    """For each edge u -> v, whether there is no v -> u."""
    src, dst = edge_index.view(np.uint64)  # MAX_NODES squared just fits
    present, wanted = np.sort(src * np.uint64(nodes) + dst), dst * np.uint64(nodes) + src
    lacking = np.zeros(len(wanted), bool)
    if not np.array_equal(present, ascending := np.sort(wanted)):
        # Searching in ascending order stays in the cache, and so takes linear time.
        found = present.take(np.searchsorted(present, ascending), mode="clip")
        lacking[np.argsort(wanted)] = found != ascending
    return lacking


def with_reverses(data: GraphData, which: NDArray[np.bool_], sign: int = 1) -> GraphData:
    """Append the reverse of the chosen edges, with their weights times `sign`."""
    chosen, edges, weight = torch.from_numpy(which), data.edge_index, data.edge_weight
    return dataclasses.replace(
        data,
        edge_index=torch.cat([edges, edges[:, chosen].flip(0)], dim=1),
        edge_weight=None if weight is None else torch.cat([weight, sign * weight[chosen]]),
    )


@dataclasses.dataclass
class Stored:
    """A graph whose `arrays` may lie on disk: `src`, `dst`, and those that GraphData names."""

    num_nodes: int | tuple[int, int]
    arrays: dict[str, Any]
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # as the manifest has them
    owners: NDArray | None = None

    def loaded(self, where: str) -> GraphData:
        size = sum(a.dtype.itemsize * int(np.prod(a.shape)) for a in self.arrays.values())
        check_memory(where, "the graph", size)
        arrays = dict(self.arrays)
        edges = np.empty((2, len(arrays["src"])), np.int64)
        for end, column in zip(edges, (arrays.pop("src"), arrays.pop("dst")), strict=True):
            for span in spans(column):
                end[span] = column[span]
        fields = {
            name: decoded_ids(array[:], self.facts.get("id_kind")) for name, array in arrays.items()
        }
        names = {
            n: tuple(self.facts[n]) for n in ("label_names", "feature_names") if self.facts.get(n)
        }
        fields["first_id"] = self.facts.get("first_id", 0)
        return GraphData(torch.from_numpy(edges), self.num_nodes, **fields, **names)  # type: ignore[arg-type]
