"""The graph of points that are near each other, built where the points are.

1. Space is cut into a box for each rank, and the points move to their ranks.
2. Each rank gets its ghosts: the points of other ranks, and the periodic images, that may be
   neighbours of its own.
3. SciPy's k-d tree finds the neighbours among its own points and its ghosts.

A batch is one more coordinate, along which the samples lie too far apart to be joined.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import check_count, check_index, check_tensor
from .._control import header
from .._job import current_job
from .._plan import Plan, state_of_plan
from ..partition import Partition
from ._cells import periodic_cells
from ._nearest import Nearest, kd_tree
from ._partitioners import Nodes, checksum, nodes_with_ids
from ._space import OP, Points, Space, joined

_SAMPLES_PER_RANK, _MOST_SAMPLES = 4096, 1 << 18
_BLOCK = 1 << 15  # edges at a time: temporaries then stay in the cache, and need no new pages


class Neighbours(NamedTuple):
    """This rank's nodes and edges. The edges are sorted by destination."""

    nodes: Nodes
    starts: Tensor  # of each node's edges, and their end
    src: Tensor  # row numbers
    dst: Tensor
    ids: Tensor
    shifts: Tensor
    unit_shifts: Tensor


def neighbours(pos: Tensor, radius: Any, k: Any, batch: Any, cell: Any, pbc: Any) -> Neighbours:
    """Collective. The arguments are those of `DistGraph.from_points`."""
    group = current_job().graph
    with group.checking():
        _check(pos, radius, k, batch)
        cells = periodic_cells(cell, pbc, batch, pos.shape[1])
    radius, k = None if radius is None else float(radius), None if k is None else int(k)
    lattice = None if cells is None else checksum(torch.from_numpy(cells))
    options = {"radius": radius, "k": k, "batch": batch is not None, "cell_checksum": lattice}
    group.check_collective(header(OP, dims=pos.shape[1], dtype=pos.dtype, **options))
    space = Space(group, pos, radius, k, batch, cells)
    nodes, own = _placed(space.points(), space)
    found, starts, src = _edges_within(own, space) if k is None else _nearest_edges(own, space, k)
    degrees, count = np.diff(starts), int(starts[-1])
    dst = np.repeat(own.tags[:, 1], degrees)
    ids = np.repeat(_first_edge_ids(nodes, degrees) - starts[:-1], degrees)
    rows, first = found.tags[:, 1].copy(), nodes.partition.offsets[group.rank]
    if not space.is_periodic:
        shifts = units = pos.new_zeros((), device=group.device).expand(count, pos.shape[1])
    else:
        wide = np.float64 if pos.dtype is torch.float64 else np.float32
        both = np.zeros((2, count, pos.shape[1]), wide)
        has_moved: Any = found.tags[:, 2:].any(1)
    for block in _blocks(count):
        ids[block] += np.arange(block.start, block.stop)
        if space.is_periodic:
            u, v = src[block], dst[block] - first
            across = np.flatnonzero(has_moved[u] | has_moved[v])
            both[:, across + block.start] = space.shifts(found, u[across], v[across])
        src[block] = rows[src[block]]
    if space.is_periodic:
        shifts, units = (torch.from_numpy(each).to(group.device, pos.dtype) for each in both)
    edges: Any = (torch.from_numpy(column).to(group.device) for column in (starts, src, dst, ids))
    return Neighbours(nodes, *edges, shifts, units)  # type: ignore[call-arg]


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def _check(pos: Tensor, radius: Any, k: Any, batch: Any) -> None:
    if not check_tensor("pos", pos).is_floating_point():
        raise TypeError(f"pos must be floating point, but is {pos.dtype}; use .float()")
    if pos.dim() != 2 or not pos.shape[1]:
        raise ValueError(f"pos must have the shape [points, D], but has {list(pos.shape)}")
    if not (finite := pos.isfinite().all(1)).all():
        row = int((~finite).nonzero()[0])
        raise ValueError(
            f"pos must be finite, without NaN, but pos[{row}] is {pos[row].tolist()}; drop it"
        )
    if radius is None and k is None:
        raise ValueError("neighbours need a radius, a k or both, but both are None; pass one")
    if k is not None and check_count("k", k) < 1:
        raise ValueError("k must be 1 or more, but is 0")
    if radius is not None:
        if not isinstance(
            radius.item() if torch.is_tensor(radius) and radius.numel() == 1 else radius,
            numbers.Real,
        ):
            raise TypeError(f"radius must be a number, but is {radius!r}")
        if not 0 <= float(radius) < math.inf:
            raise ValueError(f"radius must be finite and 0 or more, but is {radius}")
    if batch is not None and check_index("batch", batch).shape != pos.shape[:1]:
        raise ValueError(
            f"batch must have an entry for each of this rank's {len(pos)} points, but has the "
            f"shape {list(batch.shape)}"
        )


def _placed(points: Points, space: Space) -> tuple[Nodes, Points]:
    """Collective. This rank's points, ordered so that near ones are close in memory."""
    group = space.group
    if group.size > 1:
        wanted = min(_SAMPLES_PER_RANK * group.size, _MOST_SAMPLES)
        count = math.ceil(len(points.at) * min(wanted / max(space.shares.total, 1), 0.5))
        chosen = points.take(np.random.default_rng(0).choice(len(points.at), count, replace=False))
        sample = space.exchange([(rank, chosen) for rank in range(group.size)], points)[0].at
        cuts = _bisect(points.at, np.arange(len(points.at)), sample, group.hosts.members, space)
        points = space.exchange([(rank, points.take(places)) for rank, places in cuts], points)[0]
    if len(points.at):
        points = points.take(kd_tree(points.at).indices)
    partition = Partition(group.all_gather_json(len(points.at)))
    points.tags[:, 1] = np.arange(*partition.offsets[group.rank : group.rank + 2])
    ids = torch.from_numpy(points.tags[:, 0].copy()).to(group.device)
    return nodes_with_ids(partition, ids), points


def _bisect(
    at: NDArray, places: NDArray, sample: NDArray, hosts: list[list[int]], space: Space
) -> Iterator[tuple[int, NDArray]]:
    """Each rank's places. The longest side is cut where the sample divides as the ranks do.

    `hosts` has each host's ranks. The first cuts lie between hosts.
    """
    if len(hosts) == 1:
        hosts = [[rank] for rank in hosts[0]]
    if len(hosts) == 1 or not len(sample):
        yield hosts[0][0], places
        return
    sides, half = np.ptp(sample, axis=0), len(hosts) // 2
    axes = sorted({int(sides.argmax()), int(sides[: space.dims].argmax())})  # a batch, then space
    keys = sample[:, axes].sum(1)
    cut = np.sort(keys)[len(keys) * sum(map(len, hosts[:half])) // sum(map(len, hosts))]
    below = sum(at[places, axis] for axis in axes) < cut
    yield from _bisect(at, places[below], sample[keys < cut], hosts[:half], space)
    yield from _bisect(at, places[~below], sample[keys >= cut], hosts[half:], space)


def _by_id(points: Points) -> tuple[NDArray, NDArray]:
    """The points' places in the order of their ids and images, and each one's turn in that."""
    ids = points.tags[:, 0].copy()
    order = ids.argsort()
    # Only the images of one point need more than their ids, and lexsort is slow.
    same = np.flatnonzero(np.diff(ids[order]) == 0)
    tied = order[places := np.union1d(same, same + 1)]
    order[places] = tied[np.lexsort((*points.tags[tied, 2:].T, ids[tied]))]
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order))
    return order, turns


def _edges_within(own: Points, space: Space) -> tuple[Points, NDArray, NDArray]:
    """Collective. Own points and ghosts; where each one's edges start; the sources' places."""
    count, reach = len(own.at), space.reach.max()
    near = space.near(own.at, np.full(count, reach))
    parts = [(rank, space.moved(own.take(places), steps)) for rank, steps, places in near]
    ghosts = space.exchange(parts, own)[0]
    found, tree = joined([own, ghosts]), kd_tree(own.at)
    (order, turns), bits = _by_id(found), len(found.at).bit_length()
    first, second = _within(found, space, *tree.query_pairs(reach, output_type="ndarray").T)
    across = tree.sparse_distance_matrix(kd_tree(ghosts.at), reach, output_type="ndarray")
    pairs = (
        (first, second),
        (second, first),
        _within(found, space, across["i"], across["j"] + count),
    )
    keys, done = np.empty(sum(len(dst) for dst, _ in pairs), np.int64), 0
    for dst, src in pairs:
        for block in _blocks(len(dst)):
            keys[done:][block] = (dst[block] << bits) | turns[src[block]]
        done += len(dst)
    keys.sort()
    starts = keys.searchsorted(np.arange(count + 1) << bits)
    for block in _blocks(done):
        keys[block] = order[keys[block] & ((1 << bits) - 1)]
    return found, starts, keys


def _within(points: Points, space: Space, dst: NDArray, src: NDArray) -> tuple[NDArray, NDArray]:
    """Those pairs that are within the radius. The search is a little more generous."""
    kept = np.empty(len(dst), bool)
    for block in _blocks(len(dst)):
        kept[block] = space.are_within(points, src[block], dst[block])
    return (dst, src) if kept.all() else (dst[kept], src[kept])


def _nearest_edges(own: Points, space: Space, k: int) -> tuple[Points, NDArray, NDArray]:
    """Collective. As `_edges_within`."""
    count, here = len(own.at), Nearest(own.at, _by_id(own)[1], k, space.reach.max())
    slots, reach = here.of(np.arange(count))
    # A neighbour elsewhere is no farther than the k-th one here. Ask the ranks within that reach.
    reach = np.minimum(reach, space.reach[space.cell_of(own.at)])
    asked = list(space.near(own.at, reach))

    def question(steps: NDArray, places: NDArray) -> Points:
        at, back = space.moved(own.take(places), steps).at, np.r_[0, 0, -steps]
        return Points(np.c_[at, reach[places]], np.tile(back, (len(at), 1)), at[:, :0])

    questions = [(rank, question(steps, places)) for rank, steps, places in asked]
    like = Points(np.c_[own.at[:0], reach[:0]], own.tags[:0], own.at[:0, :0])
    arrived, counts = space.exchange(questions, like)
    askers, answers = np.repeat(np.arange(len(counts)), counts), []
    kinds, kind_of = np.unique(np.c_[askers, arrived.tags[:, 2:]], axis=0, return_inverse=True)
    for kind, (rank, *steps) in enumerate(kinds):
        at = arrived.at[kind_of.ravel() == kind]
        places = here.candidates(at[:, :-1], at[:, -1])
        answers.append((int(rank), space.moved(own.take(places), np.array(steps, np.int64))))
    found = joined([own, space.exchange(answers, own)[0]])
    order, turns = _by_id(found)
    if asked:
        border = np.unique(np.concatenate([places for _, _, places in asked]))
        better = Nearest(found.at, turns, k, space.reach.max()).of(border)[0]
        if (more := better.shape[1] - slots.shape[1]) > 0:
            slots = np.pad(slots, ((0, 0), (0, more)), constant_values=-1)
        slots[border, : better.shape[1]] = better
    with space.group.checking():
        if space.radius is None and len(lonely := np.flatnonzero((slots >= 0).sum(1) < k)):
            raise ValueError(
                f"k={k} neighbours need at least {k + 1} points in each sample of the batch, but "
                f"sample {round(own.at[lonely[0], -1] / space.gap)} has fewer; lower k"
            )
    space.group.check_collective(header(OP))
    ranked = np.sort(np.append(turns, -1)[slots], axis=1)
    src = order[ranked[ranked >= 0]]
    if space.radius is None:
        return found, np.arange(count + 1) * k, src
    dst, src = _within(found, space, np.nonzero(ranked >= 0)[0], src)
    return found, dst.searchsorted(np.arange(count + 1)), src


def _first_edge_ids(nodes: Nodes, degrees: NDArray) -> NDArray:
    """Collective. Edges are numbered in the order of their destinations' ids."""
    group = current_job().graph
    by_id = state_of_plan(Plan(nodes.ids, Partition.even(nodes.partition.total, group.size))).gather
    counts = by_id.run(OP, torch.from_numpy(degrees).to(group.device), True)
    before = sum(group.all_gather_json(int(counts.sum()))[: group.rank])
    return by_id.run(OP, counts.cumsum(0) - counts + before, False).cpu().numpy()
