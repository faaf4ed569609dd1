"""The exchanges that a rank has begun and not yet ended."""

from typing import Protocol

from .._control import Group
from ._streams import StreamOrder

# An exchange stays in flight while at most this many later ones begin. That bounds the memory of
# exchanges that nobody ends, and the slots of a heap even if each rank ends them in its own order.
MOST_LATER_EXCHANGES = 8


class Completable(Protocol):
    def complete(self) -> None:
        """Wait for the inbox and read it for the last time, unless that is done."""

    def discard(self) -> None:
        """Let go of the buffers without completing."""


class PendingExchanges:
    """Oldest first. No method is collective: every peer has sent its rows or is about to."""

    def __init__(self, group: Group, streams: StreamOrder | None) -> None:
        self._group, self._streams = group, streams
        #: For each exchange, the clock when it began and the bit of its slot in a heap, or 0.
        self.exchanges: dict[Completable, tuple[int, int]] = {}
        #: All those bits.
        self.slots = 0
        self._clock = 0  # counts the exchanges that begin while any is pending

    def add(self, exchange: Completable, slot_bit: int) -> None:
        self.exchanges[exchange] = self._clock, slot_bit
        self.slots |= slot_bit

    def end(self, exchange: Completable) -> None:
        """Complete `exchange` and give up its slot, unless that is done."""
        if self.exchanges.pop(exchange, None) is not None:
            self.slots = 0
            for _, slot_bit in self.exchanges.values():
                self.slots |= slot_bit
            if not self.exchanges:
                self._group.pending = None
        exchange.complete()

    def end_old(self) -> None:
        """Call this before each exchange that begins while others are pending."""
        self._clock += 1
        for exchange, (began, _) in list(self.exchanges.items()):
            if self._clock - began > MOST_LATER_EXCHANGES:
                self.end(exchange)

    def end_all(self) -> None:
        for exchange in list(self.exchanges):
            self.end(exchange)

    def complete_all(self) -> None:
        """Read all inboxes. On a GPU, the current stream's next work comes after that.

        The exchanges keep their slots until they end. So a step that makes a heap grow takes the
        slots that it will always take, and the next one finds them ready.
        """
        for exchange in list(self.exchanges):
            exchange.complete()
        if self._streams is not None:
            self._streams.follow()

    def discard_all(self) -> None:
        while self.exchanges:
            self.exchanges.popitem()[0].discard()
        self.slots = 0
