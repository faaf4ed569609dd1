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
    """`tags` has a row for each: its id, its row number, and the cells by which it has moved."""

    at: NDArray
    tags: NDArray

    def take(self, places: NDArray) -> Points:
        return Points(self.at.take(places, 0), self.tags.take(places, 0))


def joined(parts: list[Points]) -> Points:
    return Points(*map(np.concatenate, zip(*parts, strict=True)))


class Space:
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
            self.at = self.at + combination(self.moves, self.cell)
        counts, boxes = zip(*group.all_gather_json([len(pos), _box(self.at)]), strict=True)
        self.shares = Partition(counts)
        corners = np.array([corner for box in boxes for corner in box] or [[0.0] * self.dims])
        diameter = float(np.linalg.norm(np.ptp(corners, axis=0)))
        self.reach = diameter * SLACK if radius is None else radius
        if k is not None and self.cell is not None:  # a point's own images are candidates
            steps = math.ceil(((k + 1) ** (1 / self.dims) - 1) / 2) + 1
            images = np.array(list(itertools.product(range(-steps, steps + 1), repeat=self.dims)))
            self.reach = np.sort(np.linalg.norm(images @ self.cell, axis=1))[k] * SLACK
        elif k is not None and self.shares.total <= k:
            raise ValueError(
                f"k={k} neighbours need at least {k + 1} points, but there are {self.shares.total} "
                "on all ranks; lower k"
            )
        # A power of two, so that a multiple of it is exact.
        self.gap = 2.0 ** math.ceil(math.log2(2 * max(self.reach, diameter) + 1))

    def points(self) -> Points:
        ids = np.arange(*self.shares.offsets[self.group.rank : self.group.rank + 2])
        at = self.at
        if self.batch is not None:
            at = np.column_stack([at, self.batch.cpu().numpy() * self.gap])
        return Points(at, np.column_stack([ids, ids, self.moves]))

    def moved(self, points: Points, steps: NDArray) -> Points:
        if not steps.any():
            return points
        return Points(points.at + self.vector(steps), points.tags + np.r_[0, 0, steps])

    def vector(self, steps: NDArray) -> NDArray:
        moved = np.zeros(self.dims) if self.cell is None else combination(steps[None], self.cell)[0]
        return np.r_[moved, [0.0] * (self.batch is not None)]

    def near(self, at: NDArray, reach: NDArray) -> Iterator[tuple[int, NDArray, NDArray, NDArray]]:
        """Collective. Each rank and image whose box is within reach of some of these points.

        It yields the rank, the cells by which the points move there, their places, and that move.
        """
        group = self.group
        every = group.all_gather_json([_box(at), float(reach.max(initial=0))])
        spans: Any = []
        if self.cell is not None:
            farthest = max(most for _, most in every) * SLACK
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
        (low, high), margin = np.array(every[group.rank][0]), every[group.rank][1] * SLACK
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
                places = places[np.linalg.norm(outside, axis=1) <= reach[places] * SLACK + 1e-300]
                if len(places):
                    yield ranks[box], steps, places, vector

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
    """`steps @ cell`, rounded alike for any number of rows."""
    return sum(steps[:, [axis]] * vector for axis, vector in enumerate(cell))  # type: ignore[return-value]


def _box(at: NDArray) -> list:
    return [[float(f(column)) for column in at.T] for f in (np.min, np.max)] if len(at) else []
