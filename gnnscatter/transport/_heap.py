"""What the one-sided transports share: a symmetric heap, and how it grows."""

import abc
import math
from typing import Any

import torch
from torch import Tensor

from .._control import Group
from ._interface import Route, Transport, Unavailable

_SMALLEST = 1 << 16


def rows_in(window: Tensor, first: int, count: int, dtype: torch.dtype, shape: tuple) -> Tensor:
    """A view of some of the rows that a window's bytes hold."""
    size = dtype.itemsize * math.prod(shape)
    return window[first * size : (first + count) * size].view(dtype).view(count, *shape)


class HeapTransport(Transport):
    """Every rank of the group owns a window of `capacity` bytes, which holds its inbox.

    A sender produces each peer's rows straight into that peer's inbox and then signals; the owner
    reads them in place. Senders' ranges never overlap, so nothing needs an atomic. The size needed
    follows from the route, so all ranks decide to grow in the same exchange without asking.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.capacity = 0
        # Where the rows of an exchange go, by route, dtype and row shape.
        self._layouts: dict[tuple, Any] = {}

    @abc.abstractmethod
    def _resize(self, capacity: int) -> None:
        """Collective. Replace the windows, contents lost, or raise Unavailable.

        After that, the windows are as they were.
        """

    @abc.abstractmethod
    def _lay_out(self, route: Route, dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
        """Collective. Reserve room for an exchange, and work out where its rows go."""

    def _layout(self, route: Route, dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
        """Collective. `_lay_out`, once for as long as the windows stay where they are."""
        key = route, dtype, shape
        if (layout := self._layouts.get(key)) is None:
            layout = self._lay_out(*key)
            if len(self._layouts) >= 256:
                self._layouts.clear()
            self._layouts[key] = layout
        return layout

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
