"""Collecting a file's edges, on disk or in memory, and finding and adding their reverses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._data import Stored, lacks_reverse, sides
from ._database import Workspace
from ._disk import Column, MemoryColumn, spans

#: For each block of edges, its place and a flag per edge.
Masks = Iterator[tuple[slice, NDArray[np.bool_]]]


def new_column(space: Workspace | None, dtype: Any) -> Column | MemoryColumn:
    """On disk if there is a workspace."""
    return MemoryColumn(dtype) if space is None else Column(space.folder, dtype)


def without_edges(
    num_nodes: int | tuple[int, int], weights: type | None, space: Workspace | None
) -> Stored:
    """For a format that counts from 1. `weights` is their dtype, if the edges will have any."""
    dtypes = {"src": np.int64, "dst": np.int64} | ({"edge_weight": weights} if weights else {})
    columns = {name: new_column(space, kind) for name, kind in dtypes.items()}
    return Stored(num_nodes, columns, {"first_id": 1})


def append_edges(graph: Stored, src: NDArray, dst: NDArray, weight: NDArray | None) -> None:
    graph.arrays["src"].append(src)
    graph.arrays["dst"].append(dst)
    if weight is not None:
        graph.arrays["edge_weight"].append(weight)


def no_loops(graph: Stored) -> Masks:
    src, dst = graph.arrays["src"], graph.arrays["dst"]
    return ((span, src[span] != dst[span]) for span in spans(src))


def lone_edges(graph: Stored, space: Workspace | None) -> Masks:
    """Flags each edge u -> v that has no v -> u. Without a workspace, all is done in memory."""
    src, dst = graph.arrays["src"], graph.arrays["dst"]
    if space is None:
        lone: Any = lacks_reverse(np.stack([src[:], dst[:]]), max(sides(graph.num_nodes)))
    else:
        lone = Column(space.folder, bool)
        for places in _places_without_reverse(src, dst, space):
            mask = np.zeros(places[-1] + 1 - len(lone), bool)
            mask[places - len(lone)] = True
            lone.append(mask)
        lone.append(np.zeros(len(src) - len(lone), bool))
    return ((span, lone[span]) for span in spans(lone))


def _places_without_reverse(src: Column, dst: Column, space: Workspace) -> Iterator[NDArray]:
    space.insert("edges", True, src=src[:0], dst=src[:0])
    for span in spans(src):
        space.insert("edges", False, src=src[span], dst=dst[span])
    query = (
        "SELECT e.rowid AS place FROM edges e ANTI JOIN edges r ON e.src = r.dst AND e.dst = r.src"
    )
    for frame in space.frames(f"{query} ORDER BY place"):
        yield frame["place"].to_numpy()
    space.close()


def first_flagged(masks: Masks) -> int | None:
    return next((span.start + int(mask.argmax()) for span, mask in masks if mask.any()), None)


def append_reverses(graph: Stored, masks: Iterable[tuple[slice, NDArray]], sign: int = 1) -> None:
    """Of the flagged edges, with their weights times `sign`."""
    src, dst, weight = (graph.arrays.get(name) for name in ("src", "dst", "edge_weight"))
    assert src is not None and dst is not None
    for span, chosen in masks:
        weights = None if weight is None else sign * weight[span][chosen]
        append_edges(graph, dst[span][chosen], src[span][chosen], weights)
