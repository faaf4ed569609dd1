"""The `k` nearest among the points that one rank has. Nothing communicates."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._space import SLACK


def kd_tree(at: NDArray) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(at, balanced_tree=False, compact_nodes=False)


class Nearest:
    """A search among the points `at`, as far as `reach`. Lower `turns` win a tie."""

    def __init__(self, at: NDArray, turns: NDArray, k: int, reach: float) -> None:
        self._at, self._turns, self._k, self._bound = at, turns, k, reach * SLACK + 1e-100
        kept = _first_of_equals(at, turns, k + 1)
        self._tree = kd_tree(at if len(kept) == len(at) else at[kept])
        self._places = np.append(kept, -1)  # the tree answers with its size where it finds none

    def of(self, places: NDArray) -> tuple[NDArray, NDArray]:
        """For some of the points, the nearest others or -1, and how far the `k`-th one is.

        There are fewer than `k` columns only if no point has that many within reach.
        """
        k = min(self._k, 64)  # as a cap within a radius, `k` may be far more than there are
        distances, found = self._query(places, k + 2)
        while k < self._k and (found[:, k] >= 0).any():
            k = min(self._k, 4 * k)
            distances, found = self._query(places, k + 2)
        slots, farthest = found[:, 1 : k + 1].copy(), distances[:, k].copy()
        # Unless the point itself comes first and the k-th is alone at its distance, turns decide.
        tied = (farthest == distances[:, k + 1]) & (farthest < np.inf)
        unclear, wanted = np.flatnonzero(tied | (found[:, 0] != places)), k + 2
        while len(unclear):
            wanted *= 2
            distances, found = self._query(places[unclear], wanted)
            clear = (distances[:, -1] > farthest[unclear]) | (distances[:, -1] == np.inf)
            itself = found == places[unclear, None]
            distances[itself], found[itself] = np.inf, -1
            ranked = np.lexsort((self._turns[found], distances))[:, :k]
            slots[unclear] = np.take_along_axis(found, ranked, 1)
            unclear = unclear[~clear]
        return slots, farthest

    def candidates(self, at: NDArray, reach: NDArray) -> NDArray:
        """The places of all that may be among the nearest of these other points."""
        if self._k <= self._tree.n:
            kth = self._tree.query(at, [self._k], distance_upper_bound=self._bound)[0][:, 0]
            reach = np.minimum(kth, reach)
        lists = self._tree.query_ball_point(at, reach * SLACK, return_sorted=False)
        return self._places[np.unique(np.fromiter(itertools.chain.from_iterable(lists), np.int64))]

    def _query(self, places: NDArray, count: int) -> tuple[NDArray, NDArray]:
        at = self._at[places]
        distances, found = self._tree.query(at, count, distance_upper_bound=self._bound)
        return distances, self._places[found]


def _first_of_equals(at: NDArray, turns: NDArray, most: int) -> NDArray:
    """The places of all points but those that have `most` earlier ones in the very same spot.

    Those are nobody's neighbours, and searching among them would take the square of their number.
    """
    # Equal points have equal keys, and sorting one key is much quicker than sorting rows.
    keys: Any = sum(column / (np.pi + axis) for axis, column in enumerate(at.T))
    ordered = np.sort(keys)
    crowded = np.flatnonzero(np.isin(keys, ordered[most:][ordered[most:] == ordered[:-most]]))
    crowded = crowded[np.lexsort((turns[crowded], *at[crowded].T))]
    kept = np.ones(len(at), bool)
    kept[crowded[most:][(at[crowded[most:]] == at[crowded[:-most]]).all(1)]] = False
    return np.flatnonzero(kept)
