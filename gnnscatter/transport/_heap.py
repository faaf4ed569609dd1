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
        """Collective. Replace the windows, contents lost, or raise Unavailable and keep them."""

    @abc.abstractmethod
    def _window(self, rank: int) -> Tensor:
        """The bytes of a rank's window, as this rank addresses them."""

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

    def _layout(
        self, route: Route, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> tuple[Tensor, list[tuple[Tensor, int]]]:
        """Collective. This rank's inbox, and for each receiver its place and first outbox row."""
        key = route, dtype, shape
        if (layout := self._layouts.get(key)) is None:
            self._reserve(route.largest_inbox * dtype.itemsize * math.prod(shape))
            rank, size = self.group.rank, self.group.size
            firsts = list(accumulate(route.sends, initial=0))
            places = [  # starting at the next rank, so that senders don't all write to one peer
                (self._rows(peer, route.lands_at[peer], rows, dtype, shape), firsts[peer])
                for peer in (step % size for step in range(rank + 1, rank + size))
                if (rows := route.sends[peer])
            ]
            if len(self._layouts) >= 256:
                self._layouts.clear()
            layout = self._rows(rank, 0, route.inbox_rows, dtype, shape), places
            self._layouts[key] = layout
        return layout
