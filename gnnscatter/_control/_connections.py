"""Small messages between ranks, and the one loop in which every wait happens.

These go over sockets of our own because a process group cannot say *which* rank is dead or late,
and cannot be watched while a rank waits for something else.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, NoReturn

from ..errors import CollectiveMismatch, RankFailure
from ._clock import RunningClock
from ._mail import Mail
from ._news import INQUIRY_SECONDS, News, name_ranks
from ._profile import count_wait
from ._sockets import Loss, Network

NAP_SECONDS = 0.05  # the longest that a rank blocks without looking at its connections
_LOOK_SECONDS = 0.25  # the oldest knowledge that `check` goes by
_NOTICE_SECONDS = 1.0  # ample for a notice to reach all ranks
_PROBE_SECONDS = 0.5
_FLUSH_SECONDS = 5.0
# A rank that ends by os._exit after its last call looks dead. The others get this long to finish.
_FINISH_SECONDS = 0.2
_FAILURES = {kind.__name__: kind for kind in (RankFailure, CollectiveMismatch)}
_MAIL, _NEWS = b"m", b"n"  # a frame's first byte


class Round(NamedTuple):
    """A collective step that needs all of a group's ranks, though a rank waits for only a few."""

    group: str
    ranks: Sequence[int]
    number: int  # counted from 1 in each group


class PeerConnections:
    """This rank's view of the job. Ranks are global here. No method but `leave` is collective.

    Whoever holds the lock reads the network: the caller while it waits, and otherwise the thread of
    `relay_in_background`. So no message that is awaited has to pass from one thread to another.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        network: Network,
        timeout: float,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.rank, self.timeout, clock = rank, timeout, clock or RunningClock()
        self.failure: RuntimeError | None = None
        self._size, self._network, self._clock = size, network, clock
        self._mail, self._news = Mail(), News(rank, clock)
        self._refused: dict[int, float] = {}  # when a rank was found not to listen any more
        self._polled = self._probed = -math.inf
        self._last_probed = rank
        self._lock, self._closed = threading.RLock(), False
        self._relay: tuple[threading.Thread, threading.Event] | None = None
        _open.add(self)

    def relay_in_background(self) -> None:
        """From now on, notice deaths and pass notices on while this rank computes, too."""
        stop = threading.Event()

        def relay() -> None:
            while not stop.wait(NAP_SECONDS):
                if self._lock.acquire(blocking=False):
                    try:
                        self._poll(0)
                    finally:
                        self._lock.release()

        self._relay = threading.Thread(target=relay, name="gnnscatter-relay", daemon=True), stop
        self._relay[0].start()

    def post(self, peer: int, topic: str, message: bytes) -> None:
        """Send without waiting. What the socket has no room for leaves later."""
        with self._lock:
            if not self._closed and peer not in self._news.ended:
                self._network.send(peer, _MAIL + self._mail.frame(peer, topic, message))

    def flush(self, peer: int, op: str, patient: bool = False) -> None:
        """Wait until all for `peer` has left. This rank reads meanwhile: it may be sending too."""
        if self._network.is_sending(peer):
            self.wait(op, lambda: [peer] * self._network.is_sending(peer), patient=patient)

    def receive(
        self, peer: int, topic: str, op: str, patient: bool = False, within: Round | None = None
    ) -> bytes:
        """The next message on `topic` from `peer`. See `wait` for the last two arguments."""
        with self._lock:
            if not (box := self._mail.box(peer, topic)):
                self.wait(op, lambda: () if box else (peer,), patient=patient, within=within)
            return box.popleft()

    def receive_while_leaving(self, partner: int, topic: str, seconds: float) -> bytes | None:
        """As `receive`, but it never raises: None if `partner` ends first, or after `seconds`."""
        with self._lock:
            box, deadline = self._mail.box(partner, topic), self._clock() + seconds
            while not box and partner in self._network.partners and self._clock() < deadline:
                self._poll(NAP_SECONDS)
            return box.popleft() if box else None

    def expect(self, peer: int, topic: str, handler: Callable[[bytes], None]) -> None:
        """Pass the next message on `topic` to `handler`, within whichever call first sees it."""
        with self._lock:
            self._mail.expect(peer, topic, handler)
            self.poll()

    def poll(self, seconds: float = 0) -> None:
        """Take in what has arrived, or what arrives first within `seconds`."""
        with self._lock:
            self._poll(seconds)
            self._mail.run_handlers()

    def check(self, op: str) -> None:
        """Raise if the job is known to have failed. Cheap enough for every call."""
        if self.failure is None and self._clock() - self._polled > _LOOK_SECONDS:
            self.poll()
        if self.failure is not None or self._news.died:
            with self._lock:
                self._raise_known(op, ())

    def wait(
        self,
        op: str,
        missing: Callable[[], Collection[int]],
        nap: Callable[[], object] | None = None,
        exact: bool = True,
        patient: bool = False,
        within: Round | None = None,
    ) -> None:
        """Block until no rank is `missing()`, or raise on every rank of the job.

        Args:
            nap: blocks for at most NAP_SECONDS on whatever is awaited, if that isn't a message.
            exact: False if `missing()` may also list ranks that have done their part.
            patient: raise only at the timeout, or if a partner that is missing has ended. Any other
                failure is left for the next call.
            within: the round that this wait is part of.
        """
        began, answered = self._clock(), False
        inquiry, deadline = 0, math.inf
        with self._lock:
            try:
                self._mail.run_handlers()
                late = missing()
                while late:
                    if self.failure is not None and (self._closed or not patient):
                        self.fail(self.failure)
                    if nap is not None:
                        nap()
                    self._poll(0 if nap else NAP_SECONDS)
                    self._mail.run_handlers()
                    if not (late := missing()):
                        break
                    now, needed = self._clock(), late if exact else ()
                    if not patient:
                        if not 0 <= now - self._news.first_death < _FINISH_SECONDS:
                            self._raise_known(op, needed, within)
                        if now - began > _NOTICE_SECONDS:
                            self._look_for_dead(op, within.ranks if within else needed)
                    elif not self._network.partners.issuperset(late):
                        self._raise_known(op, late)
                    lead = min(self.timeout / 2, INQUIRY_SECONDS)
                    if not inquiry and now - began > self.timeout - lead:
                        inquiry, deadline = self._news.inquire(lead), now + lead
                    if now - began > NAP_SECONDS:
                        answered |= self._news.answer(op, late)
                        self._pass_on()
                    if now > deadline:
                        self._raise_known(op, ())
                        group = within.ranks if within else ()
                        blame = self._news.blame(inquiry, op, late, group, self.timeout)
                        self.fail(RankFailure(blame))
            except BaseException as error:
                self.abandon(op, error)
                raise
            finally:
                count_wait(self._clock() - began)
            if answered:
                self._news.answer(op, ())
                self._pass_on()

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
        with self._lock:
            deadline = self._clock() + _NOTICE_SECONDS
            while self._clock() < deadline:
                self._raise_known(op, peers)
                self._poll(NAP_SECONDS)
        self.fail(RankFailure(f"rank {self.rank} lost {name_ranks(peers)} in {op}: {error}"[:2000]))

    def broken(self) -> bool:
        """Whether the job has failed, or a rank has died though no call has raised it yet."""
        return self.failure is not None or bool(self._news.died)

    def has_ended(self, rank: int) -> bool:
        """Whether `rank` is known to be dead, or done with shutting down. For any thread."""
        return rank in self._news.ended

    def have_left(self, ranks: Iterable[int]) -> bool:
        """Whether all of `ranks` are known to have called `leave`."""
        return all(rank in self._news.left for rank in ranks)

    def leave(self, linger: bool, rounds: dict[str, int]) -> None:
        """Leave the job. With `linger`, stay until the others leave too, so none loses data.

        `rounds` is the number of the last `Round` that this rank entered, in each group.
        """
        with self._lock:
            news, began = self._news, self._clock()
            messages = {str(peer): count for peer, count in self._mail.sent.items()}
            news.publish("left", self.rank, linger, rounds, messages)
            self._pass_on()
            while linger and not self.broken() and self._clock() - began < self.timeout:
                if not (
                    staying := set(range(self._size)) - news.left.keys() - self._refused.keys()
                ):
                    break
                # Ranks that have exited pass nothing on, and may have cut this one off.
                if news.ended and self._clock() - began > _PROBE_SECONDS:
                    self._probe(staying, news.farewell_frame())
                self.poll(NAP_SECONDS)

    def close(self) -> None:
        if self._relay is not None:
            self._relay[1].set()
            self._relay[0].join()
        with self._lock:
            try:
                deadline = self._clock() + min(self.timeout, _FLUSH_SECONDS)
                while not (self.broken() or self._network.is_flushed() or self._clock() > deadline):
                    self._poll(1e-3)
            finally:
                self._disconnect()

    def drop_after_fork(self) -> None:
        """In a forked child. Close its copies of the sockets, which tells the peers nothing."""
        self._lock = threading.RLock()  # its holder may be a thread that the child lacks
        self._disconnect()

    def _disconnect(self) -> None:
        self.failure = self.failure or RuntimeError("this mesh is shut down; call gs.init() again")
        self._closed, self._relay = True, None
        self._network.close()

    def _record(self, error: RuntimeError) -> None:
        with self._lock:
            if self.failure is None:
                self.failure = error
                self._news.publish("failure", type(error).__name__, str(error))
                self._pass_on()

    def _raise_known(self, op: str, needed: Collection[int], within: Round | None = None) -> None:
        if self.failure is not None:
            self.fail(self.failure)
        if self._news.died:
            self.fail(RankFailure(f"{name_ranks(self._news.died)} died; noticed in {op}"))
        gone = [
            rank
            for rank, (_, rounds, messages) in self._news.left.items()
            if (rank in needed and self._mail.received[rank] >= messages.get(str(self.rank), 0))
            or (within and rank in within.ranks and rounds.get(within.group, 0) < within.number)
        ]
        if gone:
            self.fail(RankFailure(f"{name_ranks(gone)} exited or shut down without calling {op}"))

    def _look_for_dead(self, op: str, ranks: Collection[int]) -> None:
        """Find a death that no notice tells of, by dialling: a dead rank's port refuses.

        Its partners may all be stopped, be gone, or be in a long call that holds the GIL.
        """
        if any(rank in self._news.left for rank in ranks):
            return  # then others may have finished this call and left too, unheard
        old = self._clock() - _NOTICE_SECONDS
        if lost := [rank for rank, when in self._refused.items() if when < old and rank in ranks]:
            self.fail(RankFailure(f"{name_ranks(lost)} died or exited; noticed in {op}"))
        self._probe(ranks, b"[]")

    def _probe(self, ranks: Collection[int], notices: bytes) -> None:
        """Dial about log N of `ranks`, other ones each time, but not too often."""
        if self._clock() - self._probed < _PROBE_SECONDS:
            return
        self._probed, first = self._clock(), self._last_probed + 1
        others = set(ranks) - self._network.partners - self._refused.keys() - {self.rank}
        in_turn = sorted(others, key=lambda rank: (rank - first) % self._size)
        for rank in in_turn[: self._size.bit_length()]:
            self._network.send(rank, _NEWS + notices, keep=False)
            self._last_probed = rank

    def _poll(self, seconds: float) -> None:
        for peer, frame in self._network.poll(seconds):
            if frame is Loss.ENDED:
                self._news.publish("ended", peer)
            elif frame is Loss.REFUSED:
                self._refused.setdefault(peer, self._clock())
            elif frame.startswith(_MAIL):
                self._mail.deliver(peer, frame[1:])
            else:
                self._news.hear(peer, frame[1:])
        self._pass_on()
        if self.failure is None and (failure := self._news.failure):
            self.failure = _FAILURES.get(failure[0], RankFailure)(failure[1])
        self._polled = self._clock()

    def _pass_on(self) -> None:
        partners, frame = self._news.to_pass_on(self._network.partners)
        for partner in partners:
            self._network.send(partner, _NEWS + frame)


_open: weakref.WeakSet[PeerConnections] = weakref.WeakSet()


def _drop_inherited() -> None:
    """A forked child, such as a data loader's worker, must not keep a dead rank's sockets open."""
    for connections in _open:
        connections.drop_after_fork()


os.register_at_fork(after_in_child=_drop_inherited)
