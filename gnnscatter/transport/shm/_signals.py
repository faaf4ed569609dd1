"""Counters in shared memory, by which the ranks of a host wait for each other."""

import platform
import time
from collections.abc import Sequence

from ..._control import NAP_SECONDS, Group, count_wait

#: The number of the system call, or 0 on a processor that is not supported.
FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}.get(platform.machine(), 0)
#: A rank's slot holds two cells, each a counter and a header, and ends with the timespec of a nap.
SLOT_BYTES, _NAP = 256, 240
#: Where a cell begins in a slot. The headers' file uses the first two, and a heap's file the last.
HEADER, VERDICT, ROWS = 0, 128, 0
_SPINS = 20_000  # some hundred microseconds, a few times the cost of being woken
_LATE = -2  # from `post_and_collect`


class ShmSignals:
    """A slot per rank in `words`, which is zeroed shared memory at `address`, as int64.

    Args:
        spin: each rank has a core of its own, and so polls for a moment before it sleeps.
        ranks: the global ranks that have slots. Default: all of the group's.
    """

    def __init__(
        self, group: Group, words: memoryview, address: int, spin: bool, ranks: Sequence[int] = ()
    ) -> None:
        from ._atomics import post_and_collect, sleep

        self._group, self._ranks = group, ranks or group.ranks
        self._index, self._size = self._ranks.index(group.connections.rank), len(self._ranks)
        self._words, self._address = words, address
        self._spins = _SPINS if spin else 0
        self._post_and_collect, self._sleep = post_and_collect, sleep
        self._nap = self._index * SLOT_BYTES + _NAP
        words[self._nap // 8 + 1] = int(NAP_SECONDS * 1e9)

    def post(self, cell: int, count: int, digest: int = 0, origin: int = 0, flags: int = 0) -> None:
        """Not collective. Set this rank's counter, after all its earlier writes."""
        self._post_and_collect(
            self._address + cell, SLOT_BYTES, 0, self._index, count, digest, origin, flags, 0, FUTEX
        )

    def meet(
        self,
        cell: int,
        count: int,
        digest: int,
        origin: int,
        flags: int,
        post: bool,
        op: str,
        first: int = 0,
    ) -> int:
        """Collective. `post` if asked to, and wait until the counters of all ranks reach `count`.

        Returns the OR of their flags, or DIFFERENT if a digest or an origin is not this rank's.
        With `first`, only that many of the first ranks count.
        """
        began, cells, size = time.perf_counter(), self._address + cell, first or self._size
        merged = self._post_and_collect(
            cells, SLOT_BYTES, size, self._index if post else -1, count,
            digest, origin, flags, self._spins, FUTEX,
        )  # fmt: skip
        count_wait(time.perf_counter() - began)
        if merged == _LATE:
            self._sleep_until(cell, count, self._ranks[:size], op)
            merged = self._post_and_collect(
                cells, SLOT_BYTES, size, -1, count, digest, origin, flags, 0, FUTEX
            )
        return merged

    def _sleep_until(self, cell: int, count: int, ranks: Sequence[int], op: str) -> None:
        words, start, stride = self._words, cell // 8, SLOT_BYTES // 8

        def missing() -> list[int]:
            return [rank for i, rank in enumerate(ranks) if words[start + i * stride] < count]

        def nap() -> None:
            for rank in missing()[:1]:
                counter = self._address + cell + ranks.index(rank) * SLOT_BYTES
                self._sleep(counter, count, self._address + self._nap, FUTEX)

        self._group.connections.wait(op, missing, nap, within=self._group.current_round())
