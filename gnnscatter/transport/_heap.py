"""What the one-sided transports share: a symmetric heap, how it grows, and where rows go in it."""

import abc
import math
from itertools import accumulate

import torch
from torch import Tensor

from ..control import Group
from ._interface import Route, Transport, Unavailable

_SMALLEST = 1 << 16


class HeapTransport(Transport):
    """Every rank of the group owns a window of `capacity` bytes, with its inbox at the start.

    A sender produces each peer's rows straight into that peer's inbox and then signals; the owner
    reads them in place. Senders' ranges never overlap, so nothing needs an atomic. The size needed
    follows from the route, so all ranks decide to grow in the same exchange without asking.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.capacity = 0
        self._layouts: dict[tuple, tuple[Tensor, list[tuple[Tensor, int]]]] = {}

    @abc.abstractmethod
    def _resize(self, capacity: int) -> None:
        """Collective. Replace the windows, contents lost, or raise Unavailable.

        After that, the windows are as they were, or they are gone and `capacity` is 0.
        """

    @abc.abstractmethod
    def _window(self, rank: int) -> Tensor:
        """The bytes of a rank's window, as this rank addresses them."""

    def _rows_needed(self, route: Route) -> int:
        """How many rows a window must hold. The same on all ranks."""
        return route.largest_inbox

    def _place(self, route: Route, peer: int, first: int) -> tuple[int, int]:
        """The window and the row in it where a peer's rows, from outbox row `first`, are made."""
        return peer, route.lands_at[peer]

    def _reserve(self, size: int) -> None:
        """Collective. Make the windows at least `size` bytes, with headroom if there is space."""
        if size <= self.capacity:
            return
        self._layouts.clear()
        exact = -(-size // _SMALLEST) * _SMALLEST
        roomy = max(exact, self.capacity * 3 // 2 // _SMALLEST * _SMALLEST)
        try:
            self._resize(roomy)
            self.capacity = roomy
        except Unavailable:
            if roomy == exact:
                raise
            self._resize(exact)
            self.capacity = exact

    def _rows(
        self, rank: int, first: int, count: int, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        size = dtype.itemsize * math.prod(shape)
        window = self._window(rank)[first * size : (first + count) * size]
        return window.view(dtype).view(count, *shape)

    def _receivers(self, route: Route) -> list[int]:
        """Starting at the next rank, so that senders don't all write to one peer."""
        rank, size = self.group.rank, self.group.size
        return [step % size for step in range(rank + 1, rank + size) if route.sends[step % size]]

    def _layout(
        self, route: Route, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> tuple[Tensor, list[tuple[Tensor, int]]]:
        """Collective. This rank's inbox, and for each of `_receivers` its place and first row."""
        key = route, dtype, shape
        if (layout := self._layouts.get(key)) is None:
            self._reserve(self._rows_needed(route) * dtype.itemsize * math.prod(shape))
            firsts, places = list(accumulate(route.sends, initial=0)), []
            for peer in self._receivers(route):
                where = self._place(route, peer, firsts[peer])
                places.append((self._rows(*where, route.sends[peer], dtype, shape), firsts[peer]))
            if len(self._layouts) >= 256:
                self._layouts.clear()
            layout = self._rows(self.group.rank, 0, route.inbox_rows, dtype, shape), places
            self._layouts[key] = layout
        return layout
