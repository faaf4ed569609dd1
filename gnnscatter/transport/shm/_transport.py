"""A symmetric heap in the shared memory of one Linux host."""

import contextlib
import mmap
import os
import secrets
import shutil
import sys
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._control import Group
from .._heap import HeapTransport, rows_in
from .._interface import Outgoing, Route, Unavailable
from .._pending import PendingExchanges
from .._writer import Writer
from ._signals import FUTEX, ROWS, SLOT_BYTES, ShmSignals

FOLDER = "/dev/shm"
_FIX = 'Or use backend="torch", which needs no shared memory.'


class ShmTransport(HeapTransport):
    """One file holds the group's signals and then each rank's window.

    The file has a name only while the ranks open it, and is empty until then. It grows through the
    open descriptors, so no later failure can leave anything behind.

    Args:
        local: the ranks that share this rank's file. Default: all. A subclass serves the others.
    """

    overlaps = False  # the sender's own core moves the rows

    def __init__(
        self, group: Group, pending: PendingExchanges, spin: bool, local: Sequence[int] = ()
    ) -> None:
        super().__init__(group, pending)
        self._local = local = list(local or range(group.size))
        self._index = local.index(group.rank)
        self._file = _open_together(group, local[0])
        self._front = -(-len(local) * SLOT_BYTES // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            self._allocate(0, self._front, self._front, 0)
        except BaseException:
            os.close(self._file)
            raise
        front = mmap.mmap(self._file, self._front)
        address = torch.frombuffer(front, dtype=torch.uint8).data_ptr()
        ranks = [group.ranks[peer] for peer in local]
        self._signals = ShmSignals(group, memoryview(front).cast("q"), address, spin, ranks)
        self._windows = torch.empty(len(local), 0, dtype=torch.uint8)
        self._signalled = 0  # how often this rank has signalled, which all ranks do in step

    def start(self, route: Route, outgoing: Outgoing) -> tuple[Tensor, int]:
        writer: Writer = outgoing.write  # type: ignore[assignment]
        if (busy := self.group.flags) or not (layout := writer.buffers.get(1)):
            layout = self.take_slot(route, outgoing, busy)
        else:  # what that would give for the usual small call, for which each step counts
            self.slot_bit = 1
        inbox, places = layout
        for place, span in places:
            writer[span](place, writer.x)
        self._signalled = count = self._signalled + 1  # `signal`, without the call
        self._signals.post(ROWS, count)
        return inbox, count

    def signal(self) -> int:
        """Not collective. Tell the host that this rank's rows are written. Returns a count."""
        self._signalled += 1
        self._signals.post(ROWS, self._signalled)
        return self._signalled

    def wait(self, ticket: tuple[Tensor, int]) -> Tensor:
        inbox, count = ticket
        self._signals.meet(ROWS, count, 0, 0, 0, False, self.group.op)
        return inbox

    def close(self) -> None:
        self.forget_buffers()
        del self._windows, self._signals
        os.close(self._file)

    def barrier(self) -> None:
        self._signalled += 1
        self._signals.meet(ROWS, self._signalled, 0, 0, 0, True, self.group.op)

    def bytes_needed(self, route: Route, row_bytes: int) -> int:
        return route.largest_inbox * row_bytes

    def lay_out(
        self, route: Route, dtype: torch.dtype, shape: tuple, offset: int
    ) -> tuple[Tensor, list[tuple[Tensor, tuple[int, int]]]]:
        """This rank's inbox, and for each receiver a place in its inbox and the rows that go there.

        Those are given as the first row in the outbox and a count.
        """
        index, local = self._index, list(enumerate(self._local))
        windows, sends = self._windows[:, offset:] if offset else self._windows, route.sends
        spans = list(zip(accumulate(sends, initial=0), sends, strict=False))
        # Starting at the next rank, so that senders don't all write to one peer.
        places = [
            (rows_in(windows[i], route.lands_at[peer], sends[peer], dtype, shape), spans[peer])
            for i, peer in local[index + 1 :] + local[:index]
            if sends[peer]
        ]
        return rows_in(windows[index], 0, route.inbox_rows, dtype, shape), places

    def resize(self, capacity: int) -> None:
        size, front = len(self._local), self._front
        total, old = front + size * capacity, front + size * self.capacity
        self._allocate(front + self._index * capacity, capacity, total, old)
        memory = mmap.mmap(self._file, size * capacity, offset=front)
        self._windows = torch.frombuffer(memory, dtype=torch.uint8).view(size, capacity)

    def _allocate(self, offset: int, length: int, total: int, old: int) -> None:
        """Collective. Reserve real pages: touching one that a full tmpfs lacks is a SIGBUS."""
        problem = None
        try:
            os.posix_fallocate(self._file, offset, length)
        except OSError as error:
            problem = error.strerror
        if problem := next(filter(None, self.group.all_gather_json(problem)), None):
            if self._index == 0:
                os.ftruncate(self._file, old)
            self.group.all_gather_json(None)  # nobody allocates again before that is undone
            raise Unavailable(
                f"the shm backend needs {total / 2**20:.1f} MiB in {FOLDER}, which holds "
                f"{shutil.disk_usage(FOLDER).total / 2**20:.1f} MiB in all: {problem}. "
                f"Enlarge it (in Docker: --shm-size={total // 2**29 + 1}g). {_FIX}"
            )


def _open_together(group: Group, first: int) -> int:
    """Collective. Open the file that the rank `first` makes, as only the ranks of its host can."""
    path = group.all_gather_json(f"{FOLDER}/gnnscatter-{secrets.token_hex(12)}")[first]
    file, problem = -1, None
    try:
        for turn in (group.rank == first, group.rank != first):
            if turn and (group.device.type != "cpu" or sys.platform != "linux" or not FUTEX):
                problem = (
                    f"rank {group.connections.rank} runs on {group.device.type}, {sys.platform}"
                )
            elif turn:
                create = os.O_CREAT | os.O_EXCL if group.rank == first else 0
                try:
                    file = os.open(path, os.O_RDWR | create, 0o600)
                except OSError as error:
                    problem = (
                        f"rank {group.connections.rank} cannot open its file: {error.strerror}"
                    )
            if found := next(filter(None, group.all_gather_json(problem)), None):
                raise Unavailable(
                    f"the shm backend needs CPU ranks on one Linux host that share {FOLDER}, but "
                    f"{found}. Choose graph_parallel so that a graph group fits on a host, or "
                    f'backend="shm+torch" for CPUs on several. {_FIX}'
                )
    except BaseException:
        if file >= 0:
            os.close(file)
        raise
    finally:
        with contextlib.suppress(OSError):  # every rank tries, in case the first has died
            os.unlink(path)
    return file
