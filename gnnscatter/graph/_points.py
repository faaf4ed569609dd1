"""The graph of points that are near each other, built where the points are.

1. Space is cut into a box for each rank, and the points move to their ranks.
2. Each rank gets its ghosts: the points of other ranks, and the periodic images, that may be
   neighbours of its own.
3. SciPy's k-d tree finds the neighbours among its own points and its ghosts.

A batch is one more coordinate, along which the samples lie too far apart to be joined.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import check_count, check_index, check_tensor
from .._control import Group, header
from .._engine import Plan, routing_of
from .._job import current_job
from ..partition import Partition
from ._partitioners import Nodes, checksum, nodes_with_ids

_OP = "DistGraph.from_points"
_SAMPLES_PER_RANK, _MOST_SAMPLES = 4096, 1 << 18
_SLACK = 1 + 1e-9  # ghosts are chosen generously, so that rounding loses none
_MOST_IMAGES = 1 << 17


class Neighbours(NamedTuple):
    """This rank's nodes and edges. The edges are sorted by destination."""

    nodes: Nodes
    edges: tuple[Tensor, Tensor, Tensor]  # the row numbers of both ends, and the ids
    shifts: Tensor
    unit_shifts: Tensor


class _Points(NamedTuple):
    """`tags` has a row for each: its id, its row number, and the cells by which it has moved."""

    at: NDArray
    tags: NDArray

    def take(self, places: NDArray) -> _Points:
        return _Points(self.at[places], self.tags[places])


def _joined(parts: list[_Points]) -> _Points:
    return _Points(*map(np.concatenate, zip(*parts, strict=True)))


def neighbours(pos: Tensor, radius: Any, k: Any, batch: Any, cell: Any) -> Neighbours:
    """Collective. The arguments are those of `DistGraph.from_points`."""
    group = current_job().graph
    with group.checking():
        _check(pos, radius, k, batch, cell)
    radius, k = None if radius is None else float(radius), None if k is None else int(k)
    lattice = None if cell is None else checksum(cell.double())
    options = {"radius": radius, "k": k, "batch": batch is not None, "cell_checksum": lattice}
    group.check_collective(header(_OP, dims=pos.shape[1], dtype=pos.dtype, **options))
    space = _Space(group, pos, radius, k, batch, cell)
    nodes, own = _placed(space.points(), space)
    if radius is None:
        found, dst, slots = _nearest_edges(own, space, k)
    else:
        found, dst, slots = _edges_within(own, space)
    src = found.tags[:, 1][slots]
    degrees = np.bincount(dst, minlength=len(own.at))
    firsts = _first_edge_ids(nodes, degrees) - (degrees.cumsum() - degrees)
    ids = firsts[dst] + np.arange(len(dst))
    if cell is None:
        shifts = units = pos.new_zeros((), device=group.device).expand(len(dst), pos.shape[1])
    else:
        moves = found.tags[:, 2:].astype(np.int32)
        steps = torch.from_numpy(moves[slots] - moves[dst])
        units = steps.to(group.device, pos.dtype)
        shifts = (steps.double() @ cell.detach().cpu().double()).to(group.device, pos.dtype)
    dst += nodes.partition.offsets[group.rank]
    edges: Any = tuple(torch.from_numpy(column).to(group.device) for column in (src, dst, ids))
    return Neighbours(nodes, edges, shifts, units)


def _check(pos: Tensor, radius: Any, k: Any, batch: Any, cell: Any) -> None:
    if not check_tensor("pos", pos).is_floating_point():
        raise TypeError(f"pos must be floating point, but is {pos.dtype}; use .float()")
    if pos.dim() != 2 or not pos.shape[1]:
        raise ValueError(f"pos must have the shape [points, D], but has {list(pos.shape)}")
    if not (finite := pos.isfinite().all(1)).all():
        row = int((~finite).nonzero()[0])
        raise ValueError(
            f"pos must be finite, without NaN, but pos[{row}] is {pos[row].tolist()}; drop it"
        )
    if (radius is None) == (k is None):
        raise ValueError(f"pass exactly one of radius and k, but radius={radius} and k={k}")
    if k is not None and check_count("k", k) < 1:
        raise ValueError("k must be 1 or more, but is 0")
    if radius is not None:
        if not isinstance(radius, numbers.Real | Tensor) or np.prod(np.shape(radius)) != 1:
            raise TypeError(f"radius must be a number, but is {radius!r}")
        if not 0 <= float(radius) < math.inf:
            raise ValueError(f"radius must be finite and 0 or more, but is {radius}")
    if batch is not None and check_index("batch", batch).shape != pos.shape[:1]:
        raise ValueError(
            f"batch must have an entry for each of this rank's {len(pos)} points, but has the "
            f"shape {list(batch.shape)}"
        )
    if cell is not None:
        if check_tensor("cell", cell).shape != (dims := pos.shape[1], dims):
            raise ValueError(
                f"cell must have the shape [{dims}, {dims}], a lattice vector in each row, but has "
                f"{list(cell.shape)}; for a box, pass torch.diag(lengths)"
            )
        if not cell.isfinite().all() or torch.linalg.matrix_rank(cell.cpu().double()) < dims:
            raise ValueError(
                f"cell must hold finite, independent vectors, but is {cell.tolist()}; give a "
                "direction that is not periodic a length far above the points' extent"
            )


class _Space:
    """Building it is collective. `reach` is the farthest that a neighbour can be."""

    def __init__(
        self, group: Group, pos: Tensor, radius: Any, k: Any, batch: Any, cell: Any
    ) -> None:
        self.group, self.dims, self.batch = group, pos.shape[1], batch
        self.cell = None if cell is None else cell.detach().cpu().double().numpy()
        self.at = pos.detach().cpu().double().numpy()
        self.moves = np.zeros((len(pos), 0), np.int64)
        if self.cell is not None:
            self.moves = -np.floor(self.at @ np.linalg.inv(self.cell)).astype(np.int64)
            self.at = self.at + _combination(self.moves, self.cell)
        counts, boxes = zip(*group.all_gather_json([len(pos), _box(self.at)]), strict=True)
        self.shares = Partition(counts)
        corners = np.array([corner for box in boxes for corner in box] or [[0.0] * self.dims])
        diameter = float(np.linalg.norm(np.ptp(corners, axis=0)))
        self.reach = diameter * _SLACK if radius is None else radius
        if k is not None and self.cell is not None:  # a point's own images are candidates
            steps = math.ceil(((k + 1) ** (1 / self.dims) - 1) / 2) + 1
            images = np.array(list(itertools.product(range(-steps, steps + 1), repeat=self.dims)))
            self.reach = np.sort(np.linalg.norm(images @ self.cell, axis=1))[k] * _SLACK
        elif k is not None and self.shares.total <= k:
            raise ValueError(
                f"k={k} neighbours need at least {k + 1} points, but there are {self.shares.total} "
                "on all ranks; lower k"
            )
        # A power of two, so that a multiple of it is exact.
        self.gap = 2.0 ** math.ceil(math.log2(2 * max(self.reach, diameter) + 1))

    def points(self) -> _Points:
        ids = np.arange(*self.shares.offsets[self.group.rank : self.group.rank + 2])
        at = self.at
        if self.batch is not None:
            at = np.column_stack([at, self.batch.cpu().numpy() * self.gap])
        return _Points(at, np.column_stack([ids, ids, self.moves]))

    def moved(self, points: _Points, steps: NDArray) -> _Points:
        if not steps.any():
            return points
        return _Points(points.at + self.vector(steps), points.tags + np.r_[0, 0, steps])

    def vector(self, steps: NDArray) -> NDArray:
        moved = (
            np.zeros(self.dims) if self.cell is None else _combination(steps[None], self.cell)[0]
        )
        return np.r_[moved, [0.0] * (self.batch is not None)]

    def near(self, at: NDArray, reach: NDArray) -> Iterator[tuple[int, NDArray, NDArray, NDArray]]:
        """Collective. Each rank and image whose box is within reach of some of these points.

        It yields the rank, the cells by which the points move there, their places, and that move.
        """
        group = self.group
        every = group.all_gather_json([_box(at), float(reach.max(initial=0))])
        spans: Any = []
        if self.cell is not None:
            farthest = max(most for _, most in every) * _SLACK
            spans = np.floor(farthest * np.linalg.norm(np.linalg.inv(self.cell), axis=0)) + 1
            if (images := np.prod(2 * spans + 1)) > _MOST_IMAGES:
                raise ValueError(
                    f"neighbours may lie in at most {_MOST_IMAGES} images of the cell, but a "
                    f"distance of {farthest:.3g} reaches {images:.3g}; check their units"
                )
        if not len(at):
            return
        ranks = [rank for rank, (box, _) in enumerate(every) if box]
        lows, highs = np.array([every[rank][0] for rank in ranks]).transpose(1, 0, 2)
        (low, high), margin = np.array(every[group.rank][0]), every[group.rank][1] * _SLACK
        margin += 1e-12 * np.abs(highs - lows).max()
        for image in itertools.product(*(range(-int(n), int(n) + 1) for n in spans)):
            steps = np.array(image, np.int64)
            vector = self.vector(steps)
            apart = np.maximum(lows - high - vector, low + vector - highs)
            for box in np.flatnonzero((apart <= margin).all(1)):
                if ranks[box] == group.rank and not steps.any():
                    continue
                first, last, axis = lows[box] - vector, highs[box] - vector, apart[box].argmax()
                along = at[:, axis]
                places = np.flatnonzero(
                    (along >= first[axis] - margin) & (along <= last[axis] + margin)
                )
                outside = np.maximum(np.maximum(first - at[places], at[places] - last), 0)
                places = places[np.linalg.norm(outside, axis=1) <= reach[places] * _SLACK + 1e-300]
                if len(places):
                    yield ranks[box], steps, places, vector

    def exchange(
        self, parts: list[tuple[int, _Points]], like: _Points
    ) -> tuple[_Points, list[int]]:
        """Collective. Send each part to its rank. Returns what arrives, and how much from each."""
        group, sends = self.group, [0] * self.group.size
        for rank, part in parts:
            sends[rank] += len(part.at)
        ordered = [part for _, part in sorted(parts, key=lambda pair: pair[0])]
        outgoing = _joined([like.take(np.arange(0)), *ordered])
        if group.size == 1:
            return outgoing, sends
        group.check_collective(header(_OP))
        receives = group.all_to_all_json(sends)
        arrays = (group.all_to_all(torch.from_numpy(a), sends, receives).numpy() for a in outgoing)
        return _Points(*arrays), receives


def _combination(steps: NDArray, cell: NDArray) -> NDArray:
    """`steps @ cell`, rounded alike for any number of rows."""
    return sum(steps[:, [axis]] * vector for axis, vector in enumerate(cell))  # type: ignore[return-value]


def _box(at: NDArray) -> list:
    return [[float(f(column)) for column in at.T] for f in (np.min, np.max)] if len(at) else []


def _tree(at: NDArray) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(at, balanced_tree=False, compact_nodes=False)


def _placed(points: _Points, space: _Space) -> tuple[Nodes, _Points]:
    """Collective. This rank's points, ordered so that near ones are close in memory."""
    group = space.group
    if group.size > 1:
        wanted = min(_SAMPLES_PER_RANK * group.size, _MOST_SAMPLES)
        count = math.ceil(len(points.at) * min(wanted / max(space.shares.total, 1), 0.5))
        chosen = points.take(np.random.default_rng(0).choice(len(points.at), count, replace=False))
        sample = space.exchange([(rank, chosen) for rank in range(group.size)], points)[0].at
        cuts = _bisect(points.at, np.arange(len(points.at)), sample, range(group.size), space)
        points = space.exchange([(rank, points.take(places)) for rank, places in cuts], points)[0]
    if len(points.at):
        points = points.take(_tree(points.at).indices)
    partition = Partition(group.all_gather_json(len(points.at)))
    points.tags[:, 1] = np.arange(*partition.offsets[group.rank : group.rank + 2])
    ids = torch.from_numpy(points.tags[:, 0].copy()).to(group.device)
    return nodes_with_ids(partition, ids), points


def _bisect(
    at: NDArray, places: NDArray, sample: NDArray, ranks: range, space: _Space
) -> Iterator[tuple[int, NDArray]]:
    """Each rank's places. The longest side is cut where the sample divides as the ranks do."""
    if len(ranks) == 1 or not len(sample):
        yield ranks[0], places
        return
    sides, half = np.ptp(sample, axis=0), len(ranks) // 2
    axes = sorted({int(sides.argmax()), int(sides[: space.dims].argmax())})  # a batch, then space
    keys = sample[:, axes].sum(1)
    cut = np.sort(keys)[len(keys) * half // len(ranks)]
    below = sum(at[places, axis] for axis in axes) < cut
    yield from _bisect(at, places[below], sample[keys < cut], ranks[:half], space)
    yield from _bisect(at, places[~below], sample[keys >= cut], ranks[half:], space)


def _by_id(points: _Points) -> tuple[NDArray, NDArray]:
    """The points' places in the order of their ids and images, and each one's turn in that."""
    order = np.lexsort((*points.tags[:, 2:].T, points.tags[:, 0]))
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order))
    return order, turns


def _edges_within(own: _Points, space: _Space) -> tuple[_Points, NDArray, NDArray]:
    """Collective. Own points and ghosts; then, as places among them, destinations and sources."""
    count = len(own.at)
    near = space.near(own.at, np.full(count, space.reach))
    parts = [(rank, space.moved(own.take(places), steps)) for rank, steps, places, _ in near]
    ghosts = space.exchange(parts, own)[0]
    found, tree = _joined([own, ghosts]), _tree(own.at)
    (order, turns), bits = _by_id(found), len(found.at).bit_length()
    first, second = tree.query_pairs(space.reach, output_type="ndarray").T
    across = tree.sparse_distance_matrix(_tree(ghosts.at), space.reach, output_type="ndarray")
    pairs = (first, second), (second, first), (across["i"], across["j"] + count)
    keys = np.concatenate([(dst << bits) | turns[src] for dst, src in pairs])
    keys.sort()
    return found, keys >> bits, order[keys & ((1 << bits) - 1)]


def _nearest_edges(own: _Points, space: _Space, k: int) -> tuple[_Points, NDArray, NDArray]:
    """Collective. As `_edges_within`."""
    count, tree = len(own.at), _tree(own.at)
    slots, reach = _nearest(tree, np.arange(count), k, _by_id(own)[1], space.reach)
    # A neighbour elsewhere is no farther than the k-th one here. Ask the ranks within that reach.
    asked = list(space.near(own.at, reach := np.minimum(reach, space.reach)))
    questions = [
        (
            rank,
            _Points(np.c_[own.at[p] + vector, reach[p]], np.tile(np.r_[0, 0, -steps], (len(p), 1))),
        )
        for rank, steps, p, vector in asked
    ]
    arrived, counts = space.exchange(questions, _Points(np.c_[own.at[:0], reach[:0]], own.tags[:0]))
    askers, answers = np.repeat(np.arange(len(counts)), counts), []
    kinds, kind_of = np.unique(np.c_[askers, arrived.tags[:, 2:]], axis=0, return_inverse=True)
    for kind, (rank, *steps) in enumerate(kinds):
        at = arrived.at[kind_of.ravel() == kind]
        within = np.minimum(tree.query(at[:, :-1], [k])[0][:, 0], at[:, -1]) * _SLACK
        lists = tree.query_ball_point(at[:, :-1], within, return_sorted=False)
        places = np.unique(np.fromiter(itertools.chain.from_iterable(lists), np.int64))
        answers.append((int(rank), space.moved(own.take(places), np.array(steps, np.int64))))
    found = _joined([own, space.exchange(answers, own)[0]])
    order, turns = _by_id(found)
    if asked:
        border = np.unique(np.concatenate([places for _, _, places, _ in asked]))
        slots[border] = _nearest(_tree(found.at), border, k, turns, space.reach)[0]
    with space.group.checking():
        if len(lonely := np.flatnonzero(slots.min(1, initial=0) < 0)):
            raise ValueError(
                f"k={k} neighbours need at least {k + 1} points in each sample of the batch, but "
                f"sample {round(own.at[lonely[0], -1] / space.gap)} has fewer; lower k"
            )
    space.group.check_collective(header(_OP))
    return found, np.arange(count).repeat(k), order[np.sort(turns[slots], axis=1).ravel()]


def _nearest(
    tree: Any, places: NDArray, k: int, turns: NDArray, reach: float
) -> tuple[NDArray, NDArray]:
    """For some of the tree's points, the `k` nearest others or -1, and how far the last one is."""
    bound = reach * _SLACK + 1e-100
    distances, found = tree.query(tree.data[places], k + 2, distance_upper_bound=bound)
    slots, farthest = found[:, 1 : k + 1].copy(), distances[:, k].copy()
    # Unless the point itself comes first and the k-th is alone at its distance, ids must decide.
    tied = (farthest == distances[:, k + 1]) & (farthest < np.inf)
    unclear, wanted = np.flatnonzero(tied | (found[:, 0] != places)), k + 2
    while len(unclear):
        wanted *= 2
        distances, found = tree.query(
            tree.data[places[unclear]], wanted, distance_upper_bound=bound
        )
        clear = (distances[:, -1] > farthest[unclear]) | (distances[:, -1] == np.inf)
        distances[found == places[unclear, None]] = -1
        ranked = np.lexsort((turns.take(found, mode="clip"), distances))[:, 1 : k + 1]
        slots[unclear] = np.take_along_axis(found, ranked, 1)
        unclear = unclear[~clear]
    slots[slots == tree.n] = -1
    return slots, farthest


def _first_edge_ids(nodes: Nodes, degrees: NDArray) -> NDArray:
    """Collective. Edges are numbered in the order of their destinations' ids."""
    group = current_job().graph
    by_id = routing_of(Plan(nodes.ids, Partition.even(nodes.partition.total, group.size))).gather
    counts = by_id.run(_OP, torch.from_numpy(degrees).to(group.device), True)
    before = sum(group.all_gather_json(int(counts.sum()))[: group.rank])
    return by_id.run(_OP, counts.cumsum(0) - counts + before, False).cpu().numpy()
