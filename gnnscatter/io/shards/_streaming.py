"""A partitioner whose memory grows with the nodes only. The edges stay on disk.

1. Label propagation gathers the nodes into small clusters.
2. METIS splits the graph of the clusters, built from a bounded sample of the edges.
3. Label propagation moves single nodes to the part that has most of their neighbours.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import weighted_owners
from .._database import Workspace
from .._disk import Array, Column, spans

_CLUSTERS_PER_PART, _SWEEPS, _SLACK = 64, (4, 8), 1.03
_LEAST_SAMPLE = 1 << 20


def streaming_owners(
    src: Array, dst: Array, work: NDArray, first_target: int, hosts: list[range], space: Workspace
) -> NDArray:
    """Each node's part. `work` is for all nodes, and the destinations begin at `first_target`.

    `hosts` has each host's parts.
    """
    parts = sum(map(len, hosts))
    if parts == 1 or not len(work):
        return np.zeros(len(work), np.int64)
    neighbours = _by_node(src, dst, first_target, space)
    labels, loads = np.arange(len(work)), work.copy()
    _propagate(
        neighbours,
        labels,
        work,
        loads,
        work.sum() // (parts * _CLUSTERS_PER_PART),
        _SWEEPS[0],
        space,
    )
    labels = ((loads > 0).cumsum() - 1)[labels]
    step = -(-len(src) // max(_LEAST_SAMPLE, len(work) // 2)) or 1
    pairs = [np.empty((2, 0), np.int64)]
    for span in spans(src):
        ends = np.stack([labels[src[span][::step]], labels[dst[span][::step] + first_target]])
        pairs.append(ends[:, ends[0] != ends[1]])
    u, v = np.concatenate(pairs, axis=1)
    labels = weighted_owners(u, v, loads[loads > 0], ((loads > 0).sum(),), hosts)[labels]
    loads = np.bincount(labels, work, parts).astype(np.int64)
    _propagate(neighbours, labels, work, loads, int(_SLACK * work.sum() / parts), _SWEEPS[1], space)
    return labels


def _by_node(src: Array, dst: Array, first_target: int, space: Workspace) -> Column:
    """Each edge in both directions, as `node << 32 | neighbour`, in ascending order."""
    import pandas as pd

    space.sql("CREATE TABLE links (link UBIGINT)")
    for span in spans(src):
        u, v = src[span].astype(np.uint64), (dst[span] + first_target).astype(np.uint64)
        u, v = u[u != v], v[u != v]
        block = pd.DataFrame({"link": np.concatenate([u << 32 | v, v << 32 | u])})
        space.sql("INSERT INTO links FROM block", block=block)
    links = Column(space.folder, np.uint64)
    for frame in space.counted(
        space.frames("FROM links ORDER BY link"), "sorting", len, 2 * len(src)
    ):
        links.append(frame["link"].to_numpy())
    space.close()
    return links


def _propagate(
    links: Column,
    labels: NDArray,
    work: NDArray,
    loads: NDArray,
    most: int,
    sweeps: int,
    space: Workspace,
) -> None:
    counts = np.zeros(len(loads), np.int32)
    for _ in space.counted(range(sweeps), "moving nodes", lambda _: 1, sweeps):
        moved = 0
        for span in spans(links):
            block = links[span]
            nodes, others = (block >> 32).view(np.int64), (block & 0xFFFFFFFF).view(np.int64)
            moved += _compiled()(nodes, others, labels, work, loads, most, counts)
        if not moved:
            break


def _sweep(
    nodes: Any, others: Any, labels: Any, work: Any, loads: Any, most: int, counts: Any
) -> int:
    """Give each node the label of most of its neighbours, if that label's load has room."""
    moved = first = 0
    while first < len(nodes):
        node, last = nodes[first], first
        while last < len(nodes) and nodes[last] == node:
            counts[labels[others[last]]] += 1
            last += 1
        own = best = labels[node]
        top = counts[own] if loads[own] <= most else 0  # an overfull label lets its nodes go
        for label in labels[others[first:last]]:
            fits = label != own and loads[label] + work[node] <= most
            if fits and (
                counts[label] > top
                or (counts[label] == top and loads[label] + work[node] < loads[best])
            ):
                best, top = label, counts[label]
            counts[label] = 0
        labels[node] = best
        loads[own] -= work[node]
        loads[best] += work[node]
        moved, first = moved + (best != own), last
    return moved


@functools.cache
def _compiled() -> Any:
    import numba

    return numba.njit(_sweep)
