"""The space that points lie in, periodic or not, and how they reach the ranks that are near."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._control import Group, header
from ..partition import Partition

OP = "DistGraph.from_points"
_MOST_IMAGES = 1 << 17
SLACK = 1 + 1e-9  # ghosts are chosen generously, so that rounding loses none


class Points(NamedTuple):
    """Each field has a row for each point."""

    at: NDArray  # where it is now, with a last coordinate for its sample if there is a batch
    tags: NDArray  # its id, its row number, and the cells by which it has moved
    given: NDArray  # where the caller has it

    def take(self, places: NDArray) -> Points:
        return Points(*(field.take(places, 0) for field in self))


def joined(parts: list[Points]) -> Points:
    return Points(*map(np.concatenate, zip(*parts, strict=True)))


class Space:
    """Building it is collective. `cells` is what `periodic_cells` returns.

    `reach` has, for each cell, the farthest that a neighbour can be.
    """

    def __init__(
        self, group: Group, pos: Tensor, radius: Any, k: Any, batch: Any, cells: NDArray | None
    ) -> None:
        self.group, self.dims, self.radius = group, pos.shape[1], radius
        self.batch = None if batch is None else batch.cpu().numpy()
        self.is_periodic = cells is not None
        self.cells = np.zeros((1, self.dims, self.dims)) if cells is None else cells
        # A position times these is its coordinates in cells, and 0 where space is not periodic.
        self.duals = np.linalg.pinv(self.cells) * np.any(self.cells[:, None], axis=3)
        self.at = self.given = pos.detach().cpu().double().numpy()
        self.moves = np.zeros((len(pos), 0), np.int64)
        if self.is_periodic:
            own: Any = self.batch if len(self.cells) > 1 else 0
            self.moves = -np.floor(combination(self.at, self.duals[own])).astype(np.int64)
            self.at = self.at + combination(self.moves, self.cells[own])
        mine = [len(pos), _box(self.at), float(np.abs(self.given).max(initial=0))]
        counts, boxes, sizes = zip(*group.all_gather_json(mine), strict=True)
        self.shares = Partition(counts)
        corners = np.array([corner for box in boxes for corner in box] or [[0.0] * self.dims])
        diameter = float(np.linalg.norm(np.ptp(corners, axis=0)))
        if radius is not None:
            # More than rounding can change a distance by, as points move from cell to cell.
            self.blur = 1e-13 * (max(sizes) + np.abs(self.cells).max() + radius)
            self.reach = np.full(len(self.cells), radius + self.blur)
        elif self.is_periodic or self.shares.total > k:
            self.reach = np.array([_to_image(cell, k) or diameter for cell in self.cells]) * SLACK
        else:
            raise ValueError(
                f"k={k} neighbours need at least {k + 1} points, but there are {self.shares.total} "
                "on all ranks; lower k"
            )
        # A power of two, so that a multiple of it is exact.
        self.gap = 2.0 ** math.ceil(math.log2(2 * max(self.reach.max(), diameter) + 1))

    def points(self) -> Points:
        ids = np.arange(*self.shares.offsets[self.group.rank : self.group.rank + 2])
        at = self.at if self.batch is None else np.column_stack([self.at, self.batch * self.gap])
        return Points(at, np.column_stack([ids, ids, self.moves]), self.given)

    def cell_of(self, at: NDArray, places: Any = slice(None)) -> Any:
        """For some of the points, their places in `cells`; just 0 if all have the same cell."""
        return (at[places, -1] / self.gap).astype(np.int64) if len(self.cells) > 1 else 0

    def moved(self, points: Points, steps: NDArray) -> Points:
        if not steps.any():
            return points
        at = points.at + self._vectors(steps)[self.cell_of(points.at)]
        return Points(at, points.tags + np.r_[0, 0, steps], points.given)

    def _vectors(self, steps: NDArray) -> NDArray:
        """For each cell, what these steps add to `at`."""
        vectors = np.zeros((len(self.cells), self.dims + (self.batch is not None)))
        if self.is_periodic:
            vectors[:, : self.dims] = combination(steps[None], self.cells)
        return vectors

    def shifts(self, points: Points, src: NDArray, dst: NDArray) -> tuple[NDArray, NDArray]:
        """For edges between these places, their shifts and their unit shifts."""
        steps = points.tags[src, 2:] - points.tags[dst, 2:]
        return combination(steps, self.cells[self.cell_of(points.at, dst)]), steps

    def are_within(self, points: Points, src: NDArray, dst: NDArray) -> NDArray:
        """Whether each pair is within the radius: alike in both directions, and on every rank."""
        apart = points.at.take(src, 0) - points.at.take(dst, 0)
        within = np.sqrt(np.einsum("ij,ij->i", apart, apart)) < self.radius - self.blur
        # Where rounding matters, use the caller's own numbers. The reverse only changes signs.
        src, dst = src[close := np.flatnonzero(~within)], dst[close]
        vectors = points.given[src] - points.given[dst]
        if self.is_periodic:
            vectors += self.shifts(points, src, dst)[0]
        within[close] = np.sqrt(sum(column * column for column in vectors.T)) <= self.radius
        return within

    def near(self, at: NDArray, reach: NDArray) -> Iterator[tuple[int, NDArray, NDArray]]:
        """Collective. Each rank and image whose box is within reach of some of these points.

        It yields the rank, the cells by which the points move there, and their places.
        """
        group = self.group
        every = group.all_gather_json([_box(at), float(reach.max(initial=0))])
        depths = self._depths(max(most for _, most in every))
        if not len(at):
            return
        ranks = [rank for rank, (box, _) in enumerate(every) if box]
        lows, highs = np.array([every[rank][0] for rank in ranks]).transpose(1, 0, 2)
        (low, high), margin = np.array(every[group.rank][0]), every[group.rank][1] * SLACK
        margin += 1e-12 * np.abs(highs - lows).max()
        cells, spans = self.cell_of(at), np.ceil(depths).astype(np.int64)
        for steps in _images(spans[np.unique(cells)] if self.is_periodic else spans[:, :0]):
            vectors = self._vectors(steps)
            apart = np.maximum(lows - high - vectors.max(0), low + vectors.min(0) - highs)
            for box in np.flatnonzero((apart <= margin).all(1)):
                if ranks[box] == group.rank and not steps.any():
                    continue
                first, last, axis = lows[box], highs[box], apart[box].argmax()
                along = at[:, axis] + vectors[cells, axis]
                places = np.flatnonzero(
                    (along >= first[axis] - margin) & (along <= last[axis] + margin)
                )
                there = at[places] + vectors[own := self.cell_of(at, places)]
                outside = np.maximum(np.maximum(first - there, there - last), 0)
                reaches = np.linalg.norm(outside, axis=1) <= reach[places] * SLACK + 1e-300
                if steps.any():  # a box may be much larger than a sample's own cell
                    within = combination(there[:, : self.dims], self.duals[own])
                    reaches &= (np.abs(within - 0.5) <= 0.5 + depths[own]).all(1)
                    reaches &= (np.abs(steps) <= spans[own]).all(-1)
                if reaches.any():
                    yield ranks[box], steps, places[reaches]

    def _depths(self, farthest: float) -> NDArray:
        """For each cell and direction, how many cells away a neighbour can be."""
        reach, widths = np.minimum(self.reach, farthest), np.linalg.norm(self.duals, axis=1)
        depths = reach[:, None] * widths * SLACK + 1e-9 * (widths > 0)
        images = np.prod(2 * np.ceil(depths) + 1, axis=1)
        if images.max() > _MOST_IMAGES:
            raise ValueError(
                f"neighbours may lie in at most {_MOST_IMAGES} images of the cell, but a distance "
                f"of {reach[images.argmax()]:.3g} reaches {images.max():.3g}; check their units"
            )
        return depths

    def exchange(self, parts: list[tuple[int, Points]], like: Points) -> tuple[Points, list[int]]:
        """Collective. Send each part to its rank. Returns what arrives, and how much from each."""
        group, sends = self.group, [0] * self.group.size
        for rank, part in parts:
            sends[rank] += len(part.at)
        ordered = [part for _, part in sorted(parts, key=lambda pair: pair[0])]
        outgoing = joined([like.take(np.arange(0)), *ordered])
        if group.size == 1:
            return outgoing, sends
        group.check_collective(header(OP))
        receives = group.all_to_all_json(sends)
        arrays = (group.all_to_all(torch.from_numpy(a), sends, receives).numpy() for a in outgoing)
        return Points(*arrays), receives


def combination(steps: NDArray, cell: NDArray) -> NDArray:
    """`steps @ cell`, with one cell or one for each row, rounded alike for any number of rows."""
    return sum(steps[:, [axis]] * cell[..., axis, :] for axis in range(cell.shape[-2]))  # type: ignore[return-value]


def _images(spans: NDArray) -> NDArray:
    """All steps that are, in every direction, at most as long as one of these rows says."""
    ranges = ([range(-n, n + 1) for n in row] for row in set(map(tuple, spans.tolist())))
    return np.array(sorted({step for row in ranges for step in itertools.product(*row)}), np.int64)


def _to_image(cell: NDArray, k: int) -> float:
    """A distance within which a point has `k` images of its own; 0 if it has none."""
    if not (periodic := cell.any(1)).any():
        return 0.0
    steps = math.ceil(((k + 1) ** (1 / periodic.sum()) - 1) / 2) + 1
    return np.sort(np.linalg.norm(_images(steps * np.atleast_2d(periodic)) @ cell, axis=1))[k]


def _box(at: NDArray) -> list:
    return [[float(f(column)) for column in at.T] for f in (np.min, np.max)] if len(at) else []
