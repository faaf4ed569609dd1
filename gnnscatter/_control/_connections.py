"""Small messages between ranks, and the one loop in which every wait happens.

These are sockets of our own because a process group cannot say *which* rank is dead or late, and
cannot be watched while a rank waits for something else. The kernel closes a dead process's
sockets, so a death is known at once, with no heartbeat for a busy rank to miss.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

from ..errors import CollectiveMismatch, RankFailure
from ._profile import count_wait

NAP_SECONDS = 0.05  # the longest that a rank blocks without looking at its connections
_FAILURES = {kind.__name__: kind for kind in (RankFailure, CollectiveMismatch)}


def name_ranks(ranks: Iterable[int]) -> str:
    names = [f"rank {rank}" for rank in sorted(ranks)]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class PeerConnections:
    """This rank's connections. Ranks are global here; messages are JSON, a line each."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket], timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.failure: RuntimeError | None = None
        self._sockets = sockets
        self._selector = selectors.DefaultSelector()
        self._partial = dict.fromkeys(sockets, b"")
        self._unsent: dict[int, bytes] = {}
        self._mail: dict[tuple[int, str], deque[Any]] = defaultdict(deque)
        self._expected: dict[tuple[int, str], deque[Callable[[Any], None]]] = defaultdict(deque)
        self._left: set[int] = set()
        self._died: set[int] = set()
        self._failed: set[int] = set()
        self._waiting: dict[int, tuple[str, list[int]]] = {}
        self._next_look = 0.0
        for peer, connection in sockets.items():
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(connection, selectors.EVENT_READ, peer)
        _open.add(self)

    def send(self, peer: int, channel: str, value: Any, op: str) -> None:
        """While a long message leaves, this rank reads: its peer may be sending one too."""
        self.post(peer, channel, value)
        if self._unsent:
            self.wait(op, self._unsent.keys)

    def post(self, peer: int, channel: str, value: Any) -> None:
        """Send without waiting. What the socket has no room for leaves in later waits."""
        self._write(peer, json.dumps([channel, value]).encode() + b"\n")

    def receive(
        self, peers: Sequence[int], channel: str, op: str, patient: bool = False
    ) -> list[Any]:
        """The next message on `channel` from each peer."""
        boxes = {peer: self._mail[peer, channel] for peer in peers}
        self.wait(op, lambda: [peer for peer, box in boxes.items() if not box], patient=patient)
        return [box.popleft() for box in boxes.values()]

    def expect(self, peer: int, channel: str, handler: Callable[[Any], None]) -> None:
        """Pass the next message on `channel` to `handler`, within whichever call first sees it."""
        self._poll(0)
        if box := self._mail[peer, channel]:
            handler(box.popleft())
        else:
            self._expected[peer, channel].append(handler)

    def check(self, op: str) -> None:
        """Raise if the job is known to have failed. Cheap enough for every call."""
        if self.failure is None and time.monotonic() > self._next_look:
            self._poll(0)
        self._raise_known(op, ())

    def wait(
        self,
        op: str,
        missing: Callable[[], Collection[int]],
        nap: Callable[[], object] | None = None,
        exact: bool = True,
        patient: bool = False,
    ) -> None:
        """Block until no rank is `missing()`, or raise on every rank of the job.

        `nap` blocks for at most NAP_SECONDS on whatever is awaited, if that isn't a message.
        Unless `exact`, `missing()` may also list ranks that have done their part. If `patient`,
        the failure of a rank that is not missing is left for the next call to raise.
        """
        began, announced = time.monotonic(), False
        try:
            late = missing()
            while late:
                if self.failure is not None and not patient:
                    self.fail(self.failure)
                if nap is not None:
                    nap()
                self._poll(0 if nap else NAP_SECONDS)
                if not (late := missing()):
                    break
                if not patient or (self._failed | self._died | self._left).intersection(late):
                    self._raise_known(op, late if exact else ())
                waited = time.monotonic() - began
                if waited > self.timeout:
                    self.fail(RankFailure(self._blame(op, late)))
                if not announced and waited > min(1, self.timeout / 4):
                    self._tell_all("waiting", [op, list(late)])
                    announced = True
        except BaseException as error:
            self.abandon(op, error)
            raise
        finally:
            count_wait(time.monotonic() - began)
        if announced:
            self._tell_all("waiting", None)

    def fail(self, error: RuntimeError) -> NoReturn:
        """End the job for all ranks: each raises the first failure that it learns of."""
        self._record(error)
        assert self.failure is not None
        raise type(self.failure)(*self.failure.args)

    def abandon(self, op: str, error: BaseException) -> None:
        """Tell the others that `error` took this rank out of the middle of an exchange."""
        self._record(RankFailure(f"rank {self.rank} was interrupted in {op} by {error!r}"[:2000]))

    def explain(self, op: str, error: Exception, peers: Collection[int]) -> NoReturn:
        """Turn a process group's error, which names no rank, into one that does."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            self._raise_known(op, peers)
            self._poll(NAP_SECONDS)
        self.fail(RankFailure(f"rank {self.rank} lost {name_ranks(peers)} in {op}: {error}"[:2000]))

    def broken(self) -> bool:
        """Whether the job has failed, or a rank has died though no call has raised it yet."""
        return self.failure is not None or bool(self._died)

    def leave(self, linger: bool) -> None:
        """Leave the job. With `linger`, stay until the others leave too, so none loses data."""
        self._tell_all("left", None)
        deadline = time.monotonic() + self.timeout
        while linger and not self.broken():
            if self._left >= self._sockets.keys() or time.monotonic() > deadline:
                break
            self._poll(NAP_SECONDS)

    def close(self) -> None:
        self.failure = self.failure or RuntimeError("this mesh is shut down; call gs.init() again")
        self._selector.close()
        while self._sockets:
            self._sockets.popitem()[1].close()

    def _record(self, error: RuntimeError) -> None:
        if self.failure is None:
            self.failure = error
            self._tell_all("failure", [type(error).__name__, str(error)])

    def _tell_all(self, channel: str, value: Any) -> None:
        for peer in self._sockets:
            self.post(peer, channel, value)

    def _write(self, peer: int, data: bytes) -> None:
        data = self._unsent.pop(peer, b"") + data
        try:
            sent = self._sockets[peer].send(data)
        except BlockingIOError:
            sent = 0
        except (KeyError, OSError):  # the next wait reports a lost peer
            return
        if sent < len(data):
            self._unsent[peer] = data[sent:]

    def _raise_known(self, op: str, needed: Collection[int]) -> None:
        if self.failure is not None:
            self.fail(self.failure)
        if self._died:
            self.fail(RankFailure(f"{name_ranks(self._died)} died; noticed in {op}"))
        if gone := self._left.intersection(needed):
            self.fail(RankFailure(f"{name_ranks(gone)} exited or shut down without calling {op}"))

    def _blame(self, op: str, late: Collection[int]) -> str:
        """A rank that is itself waiting is excused, and those that it waits for are accused."""
        accused, queue = {self.rank, *late}, list(late)
        while queue:
            others = set(self._waiting.get(queue.pop(), ("", []))[1]) - accused
            accused |= others
            queue += others
        culprits = accused - {self.rank, *self._waiting}
        elsewhere = "".join(
            f" Rank {peer} is waiting in {self._waiting[peer][0]}."
            for peer in sorted(late)[:8]
            if not culprits and peer in self._waiting
        )
        waits = [(op, late), *self._waiting.values()]
        ops = sorted({name for name, awaited in waits if culprits.intersection(awaited)}) or [op]
        return (
            f"{name_ranks(culprits or late)} did not arrive at {' or '.join(ops)} within "
            f"{self.timeout:g} s.{elsewhere} Every rank must make the same collective calls, "
            "backward included; if one is only slow, raise gs.init(timeout=...)."
        )

    def _poll(self, seconds: float) -> None:
        if self._unsent:
            seconds = min(seconds, 1e-3)
            for peer in list(self._unsent):
                self._write(peer, b"")
        for key, _ in self._selector.select(seconds):
            peer, data = key.data, b""
            with contextlib.suppress(OSError):
                data = self._sockets[peer].recv(1 << 16)
            if not data:
                self._selector.unregister(key.fileobj)
                self._sockets.pop(peer).close()
                self._died |= {peer} - self._left
            *lines, self._partial[peer] = (self._partial[peer] + data).split(b"\n")
            for line in lines:
                self._deliver(peer, *json.loads(line))
        self._next_look = time.monotonic() + 0.25

    def _deliver(self, peer: int, channel: str, value: Any) -> None:
        if channel == "left":
            self._left.add(peer)
        elif channel == "failure":
            self._failed.add(peer)
            self._record(_FAILURES[value[0]](value[1]))
        elif handlers := self._expected.get((peer, channel)):
            handlers.popleft()(value)
        elif channel != "waiting":
            self._mail[peer, channel].append(value)
        elif value:
            self._waiting[peer] = value
        else:
            self._waiting.pop(peer, None)


_open: weakref.WeakSet[PeerConnections] = weakref.WeakSet()


def _drop_inherited() -> None:
    """A forked child, such as a data loader's worker, must not keep a dead rank's sockets open."""
    for connections in _open:
        connections.close()


os.register_at_fork(after_in_child=_drop_inherited)
