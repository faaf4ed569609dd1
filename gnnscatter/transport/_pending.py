"""The exchanges that a rank has begun and not yet completed."""

from typing import Protocol

from .._control import Group
from ._streams import StreamOrder

# An exchange stays in flight while at most this many later ones begin. That bounds the memory of
# exchanges that nobody ends, and the slots of a heap even if each rank ends them in its own order.
MOST_LATER_EXCHANGES = 8


class Completable(Protocol):
    def complete(self) -> None:
        """Leave the pending exchanges, wait for the inbox, and read it for the last time."""

    def discard(self) -> None:
        """Leave the pending exchanges without a result, and let go of the buffers."""


class PendingExchanges:
    """Oldest first. No method is collective: every peer has sent its rows or is about to."""

    def __init__(self, group: Group, streams: StreamOrder | None) -> None:
        self._group, self._streams = group, streams
        #: For each exchange, the clock when it began and the bit of the slot that holds its inbox.
        self.exchanges: dict[Completable, tuple[int, int]] = {}
        #: All those bits.
        self.slots = 0
        self._clock = 0  # counts the exchanges that begin while any is pending

    def add(self, exchange: Completable, slot_bit: int) -> None:
        self.exchanges[exchange] = self._clock, slot_bit
        self.slots |= slot_bit

    def remove(self, exchange: Completable) -> None:
        self.slots &= ~self.exchanges.pop(exchange)[1]
        if not self.exchanges:
            self._group.pending = None

    def complete_old(self) -> None:
        """Call this before each exchange that begins while others are pending."""
        self._clock += 1
        for exchange, (began, _) in list(self.exchanges.items()):
            if self._clock - began > MOST_LATER_EXCHANGES:
                exchange.complete()

    def complete_all(self) -> None:
        """On a GPU, whatever the current stream does next comes after their last passes."""
        for exchange in list(self.exchanges):
            exchange.complete()
        if self._streams is not None:
            self._streams.follow()

    def discard_all(self) -> None:
        for exchange in list(self.exchanges):
            exchange.discard()
