"""The symmetric heaps of an NVSHMEM job: a sparse file per PE, which all of them map."""

import collections
import ctypes
import mmap
import os
import struct
import tempfile
import time
from ctypes import c_int, c_int64, c_void_p

from . import machine, native
from .doorbell import Doorbell
from .native import Mark, card, runtime

_RESERVED = 16 << 30  # addresses per PE
# A heap's front is the library's own: the words of `meet`, and then the counters of `barrier`.
_BARRIER_CELLS, _FRONT = 64, 4096
_ALIGNMENT = 512
_taken = 0


def free_on_card() -> int:
    """Of the other ranks on a shared card, only the heaps count."""
    return machine.current().free_bytes - card.reserved() - _taken


class Heap:
    """Making one is collective, and waits for ever for a missing PE."""

    def __init__(self, job: str, pe: int, count: int) -> None:
        self.pe, self.count, self.size, self.is_mapped = pe, count, 0, True
        self.blocks: dict[int, int] = {}  # from the offset where each begins to where it ends
        self._meetings = self._barriers = 0
        self._launches: collections.deque[Mark] = collections.deque()
        paths = [f"{tempfile.gettempdir()}/gnnscatter-heap-{job}-{each}" for each in range(count)]
        self._maps = []
        for path in paths:
            with open(path, "a+b") as file:
                file.truncate(_RESERVED)
                self._maps.append(mmap.mmap(file.fileno(), _RESERVED))
        self.bases = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in self._maps]
        gaps = {"all": count, "none": 0, "neighbours": 1}[machine.current().mapped]
        self.reachable = [abs(each - pe) <= gaps for each in range(count)]
        ctypes.memset(runtime.entry("nvshmemi_device_state_d"), 0, 8)  # no teams until `open`
        self._doorbell = Doorbell(job, pe, count, self._answer)
        self.meet("init")
        os.unlink(paths[pe])
        self._doorbell.connect()

    def open(self, size: int) -> None:
        """The end of a set-up that has worked. From here on, kernels can call NVSHMEM."""
        pe, count = self.pe, self.count
        self.grow(size)
        runtime.shim_join(pe, count, (c_void_p * count)(*self.bases), _RESERVED)
        bells = [peer.fileno() for peer in self._doorbell.peers]
        runtime.doorbell_join(self.bases[pe], pe, (c_int * len(bells))(*bells), len(bells))
        self._show()

    def grow(self, size: int) -> None:
        global _taken
        self.size += size
        _taken += self.cost(size)

    def cost(self, size: int) -> int:
        """What the card loses when all heaps grow by `size`."""
        return size * (self.count if machine.current().shared_card else 1)

    def allocate(self, size: int) -> int:
        """The first free block that fits, or 0."""
        start = _FRONT
        for begin, end in sorted(self.blocks.items()):
            if start + size > begin:
                start = -(-end // _ALIGNMENT) * _ALIGNMENT
        if start + size > min(self.size, _RESERVED):
            return 0
        self.blocks[start] = start + size
        ctypes.memset(self.bases[self.pe] + start, 0xAB, size)
        return self.bases[self.pe] + start

    def unmap(self) -> None:
        """From now on, any use of a heap from this PE's card is a fault."""
        self.grow(-self.size)
        self.is_mapped = False
        self._show()

    def close(self) -> None:
        """The files stay mapped, empty, so that no other memory gets these addresses."""
        self.unmap()
        self._doorbell.close()
        self._maps[self.pe].madvise(mmap.MADV_REMOVE, _FRONT, _RESERVED - _FRONT)
        _closed.append(self._maps)

    def meet(self, call: str, value: int = 0) -> None:
        """A barrier of the hosts. It waits for ever, and all PEs must be in the same call."""
        self._meetings += 1
        fronts = [(c_int64 * 3).from_address(base) for base in self.bases]
        slot, word = 1 + self._meetings % 2, value * 10_000 + sum(call.encode())
        fronts[self.pe][slot], fronts[self.pe][0] = word, self._meetings
        while any(front[0] < self._meetings for front in fronts):
            time.sleep(0.0002)
        if any(front[slot] != word for front in fronts):
            raise AssertionError(f"PEs differ in {call}")

    def barrier(self, stream: int) -> None:
        """Queue a barrier of the cards."""
        self._barriers += 1
        args = self.bases[self.pe] + _BARRIER_CELLS, self.count, self._barriers
        entry = runtime.entry("launch_barrier")
        self.may_signal(native.launch(card.current_device(), stream, "barrier", entry, args, 1, 1))

    def may_signal(self, launch: Mark) -> None:
        """Note a kernel that a peer may come to wait for."""
        self._launches.append(launch)

    def _answer(self, wish: bytes) -> None:
        """Run our kernels, oldest first, until a peer's cell has the value that it waits for."""
        pe, offset, value = struct.unpack("3q", wish)
        cell = c_int64.from_address(self.bases[pe] + offset)
        while self._launches:
            if not self._launches[0].reached():
                anothers = cell.value and not runtime.doorbell_has_signalled(pe, offset)
                if anothers or cell.value >= value:
                    return
                self._launches[0].reach()
            self._launches.popleft()

    def _show(self) -> None:
        for base, reachable in zip(self.bases, self.reachable, strict=True):
            if reachable:
                card.map(base, _RESERVED, self.is_mapped)


_closed: list[list[mmap.mmap]] = []
