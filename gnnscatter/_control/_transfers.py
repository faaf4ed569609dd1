"""Transfers of host memory between ranks, and a wait for them that can be left.

gloo's sends and receives cannot be polled, and a wait that times out closes all of the rank's
connections in the process group. So a thread waits for them without a limit, while the caller
watches the job. Waking that thread and gloo's own costs far more than a few rows do, so small
parts go as mail over our own sockets, which the caller reads itself.
"""

import contextlib
import ctypes
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import CollectiveMismatch
from ._connections import NAP_SECONDS, PeerConnections
from ._hosts import Hosts

_FOR_EVER, _AT_ONCE = timedelta(days=3650), timedelta(milliseconds=1)
_TAG, _UNUSED_TAG = 0x6774, 0x6775  # apart from gs.comm.send's, and from the user's own sends
# A part is mailed if it is small and its ranks are near in the group. Both ends know both, so they
# choose alike. Between hosts our sockets may be on a slower network than gloo's, but even at
# 1 Gbit/s such a part takes less time than gloo's threads. The distance bounds the open sockets.
MAIL_BYTES, MAIL_BYTES_BETWEEN_HOSTS, MAIL_DISTANCE = 1 << 15, 1 << 12, 16


class Batch:
    """Sends and receives that are awaited together, each with its peer's global rank."""

    def __init__(self, works: list[tuple[int, Any]]) -> None:
        self.works = deque(works)  # those that are not known to be over; they hold their tensors
        self.finished = not works
        self.running = threading.Lock()  # released at the end; cheaper than a threading.Event
        self.running.acquire()
        self.awaited_mail: list[tuple[int, Tensor]] = []  # the sender, and where its bytes land


class TransferWaiter:
    """Awaits one process group's batches in the order of `add`. Only `start` is collective.

    The peers must post their side without waiting for a later batch. gloo moves the data whether
    or not anyone waits, so the caller may wait for batches in any order, or never.
    """

    def __init__(
        self,
        connections: PeerConnections,
        process_group: dist.ProcessGroup,
        name: str,
        ranks: Sequence[int],
        hosts: Hosts,
    ) -> None:
        self._connections, self._process_group, self._ranks = connections, process_group, ranks
        self._own = ranks.index(connections.rank)
        self._topic = f"{name}.rows"
        self._largest_mail = [0] * len(ranks)
        for peer, is_far in enumerate(hosts.is_far):
            if abs(peer - self._own) <= MAIL_DISTANCE:
                self._largest_mail[peer] = MAIL_BYTES_BETWEEN_HOSTS if is_far else MAIL_BYTES
        # For each sender, where its next messages land, oldest first.
        self._landings: defaultdict[int, deque[Tensor]] = defaultdict(deque)
        self._queue: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._awaited: int | None = None  # the rank that the thread waits for now
        self._error: tuple[int, RuntimeError] | None = None
        self._given_up: list[Batch] = []  # gloo may still write to their tensors
        self._stopping = False

    def start(self, op: str, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Batch:
        """Collective among those named. Post bytes on the host, by the peer's rank in the group.

        The transfers of two ranks are paired in the order of posting, so one tag is enough.
        """
        works, mailed_to, awaited_mail = list[tuple[int, Any]](), [], []
        try:
            for peer, part in receives.items():
                if peer == self._own:
                    continue
                if part.nbytes > self._largest_mail[peer]:
                    works.append((self._ranks[peer], self._process_group.recv([part], peer, _TAG)))
                else:
                    self._landings[self._ranks[peer]].append(part)
                    awaited_mail.append((self._ranks[peer], part))
            for peer, part in sends.items():
                if peer == self._own:
                    continue
                if part.nbytes > self._largest_mail[peer]:
                    works.append((self._ranks[peer], self._process_group.send([part], peer, _TAG)))
                else:
                    message = ctypes.string_at(part.data_ptr(), part.nbytes)
                    self._connections.post(self._ranks[peer], self._topic, message)
                    mailed_to.append(self._ranks[peer])
        except RuntimeError as error:
            self.add(works)
            self._connections.explain(op, error, [self._ranks[peer]])
        batch = self.add(works)
        batch.awaited_mail = awaited_mail
        for rank in mailed_to:  # a socket that is still being dialled needs this thread
            self._connections.flush(rank, op)
        if self._own in sends:
            receives[self._own].copy_(sends[self._own])
        return batch

    def add(self, works: list[tuple[int, Any]]) -> Batch:
        """Take over what was posted on the process group, each with its peer's global rank."""
        if not works:
            return Batch(works)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gnnscatter-gloo", daemon=True)
            self._thread.start()
        self._queue.put(batch := Batch(works))
        return batch

    def wait(self, batch: Batch, op: str) -> None:
        """Block until `batch` is over, or raise as `PeerConnections.wait` does."""

        def missing() -> tuple[int, ...]:
            if batch.finished:
                return ()
            return (self._connections.rank if (peer := self._awaited) is None else peer,)

        for rank, part in batch.awaited_mail:
            self._read_mail(rank, part, op)
        if not batch.finished:
            self._connections.wait(
                op, missing, lambda: batch.running.acquire(True, NAP_SECONDS), False
            )
        if batch.works:
            assert self._error is not None
            self._connections.explain(op, self._error[1], [self._error[0]])

    def close(self) -> bool:
        """Let what is under way finish, unless the job has failed. Returns whether all did."""
        if (thread := self._thread) is None:
            return True
        self._queue.put(None)
        deadline = time.monotonic() + self._connections.timeout
        while thread.is_alive() and not self._connections.broken() and time.monotonic() < deadline:
            thread.join(NAP_SECONDS)
        self._stopping = True
        thread.join(NAP_SECONDS)
        if thread.is_alive() and (peer := self._awaited) is not None:
            # A thread that came back from gloo while Python exits would abort the process. So end
            # its wait now, by a wait that times out.
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                dist.irecv(nothing, peer, self._process_group, _UNUSED_TAG).wait(_AT_ONCE)  # type: ignore[union-attr]
            thread.join(1)
        return not (thread.is_alive() or self._given_up)

    def _read_mail(self, sender: int, part: Tensor, op: str) -> None:
        """Fill `part`, unless that is done, and first those of earlier batches."""
        landings = self._landings[sender]
        while any(each is part for each in landings):
            message, place = self._connections.receive(sender, self._topic, op), landings.popleft()
            if len(message) != place.nbytes:
                sizes = f"{len(message)} bytes in {op}, where {place.nbytes} were due"
                self._connections.fail(CollectiveMismatch(f"rank {sender} sent {sizes}"))
            ctypes.memmove(place.data_ptr(), message, len(message))

    def _run(self) -> None:
        while (batch := self._queue.get()) is not None:
            while batch.works and self._error is None and not self._stopping:
                self._awaited = peer = batch.works[0][0]
                try:
                    batch.works[0][1].wait(_FOR_EVER)
                    batch.works.popleft()
                except RuntimeError as error:
                    self._error = peer, error
            if batch.works:
                self._given_up.append(batch)
            batch.finished = True
            batch.running.release()
