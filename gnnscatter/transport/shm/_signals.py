"""Counters in shared memory: release stores, acquire loads, and a futex to sleep on."""

import platform
import time

from numba import types
from numba.extending import register_jitable

from ..._control import NAP_SECONDS, Group, count_wait
from ..._kernels.cpu import compiled, load_acquire, pause, pointer, store_release

FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}.get(platform.machine(), 0)
_FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 0, 1, 2**31 - 1
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 5))

# A rank's slot holds two cells, HEADERS and ROWS. A cell is a counter followed by two triples of
# words that alternate, since a rank can be one round ahead of the slowest reader. The slot's last
# two words are the timespec of a nap.
SLOT_BYTES, HEADERS, ROWS, _NAP = 256, 0, 128, 240
_SPINS = 20_000  # some hundred microseconds, a few times the cost of being woken
_LATE, _DIFFERENT = -1, -2


@register_jitable
def _words(cell: int, count: int) -> int:
    return cell + 8 + 24 * (count & 1)


def _meet(
    cells: int, ranks: int, rank: int, count: int, digest: int,
    origin: int, flags: int, post: int, spins: int, futex: int,
) -> int:  # fmt: skip
    """Post `count` if asked to, then look `spins` times for everyone else's."""
    if post:
        mine = cells + rank * SLOT_BYTES
        words = pointer(_words(mine, count), "int64")
        words[0], words[1], words[2] = digest, origin, flags
        store_release(mine, count)
        _syscall(futex, mine, _FUTEX_WAKE, _EVERYONE, 0)
    verdict = 0
    for peer in range(ranks):
        cell = cells + peer * SLOT_BYTES
        while load_acquire(cell) < count:
            pause()
            spins -= 1
            if spins < 0:
                return _LATE
        words = pointer(_words(cell, count), "int64")
        if words[0] != digest or words[1] != origin:
            verdict = _DIFFERENT
        elif verdict >= 0:
            verdict |= words[2]
    return verdict


def _sleep(cell: int, count: int, timespec: int, futex: int) -> None:
    seen = load_acquire(cell)
    if seen < count:
        _syscall(futex, cell, _FUTEX_WAIT, seen & 0xFFFFFFFF, timespec)


class ShmSignals:
    """A slot per rank, in `words`: zeroed shared memory, as an int64 array."""

    def __init__(self, group: Group, words: memoryview, address: int, spin: bool) -> None:
        self._group, self._words, self._address = group, words, address
        self._spins = _SPINS if spin else 0
        self._meet, self._sleep = compiled(_meet), compiled(_sleep)
        self._nap = group.rank * SLOT_BYTES + _NAP
        words[self._nap // 8 + 1] = int(NAP_SECONDS * 1e9)

    def compare(self, call: int, digest: int, origin: int, flags: int, op: str) -> int | None:
        return self.meet(HEADERS, call, digest, origin, flags, True, op)

    def post(self, cell: int, count: int) -> None:
        group = self._group
        self._meet(self._address + cell, 0, group.rank, count, 0, 0, 0, 1, 0, FUTEX)

    def meet(
        self, cell: int, count: int, digest: int, origin: int, flags: int, post: bool, op: str
    ) -> int | None:
        """Wait until every rank's counter reaches `count`. Returns as `compare` does."""
        group, began = self._group, time.perf_counter()
        args = (self._address + cell, group.size, group.rank, count, digest, origin, flags)
        verdict = self._meet(*args, post, self._spins, FUTEX)
        count_wait(time.perf_counter() - began)
        if verdict == _LATE:
            self._wait(cell, count, op)
            verdict = self._meet(*args, 0, 0, FUTEX)
        return None if verdict == _DIFFERENT else verdict

    def _wait(self, cell: int, count: int, op: str) -> None:
        ranks = self._group.ranks
        counters = self._words[cell // 8 :: SLOT_BYTES // 8]

        def missing() -> list[int]:
            return [rank for peer, rank in enumerate(ranks) if counters[peer] < count]

        def nap() -> None:
            for rank in missing()[:1]:
                counter = self._address + cell + ranks.index(rank) * SLOT_BYTES
                self._sleep(counter, count, self._address + self._nap, FUTEX)

        self._group.connections.wait(op, missing, nap)
