"""What every rank must learn: who has left, died or failed, and who waits for whom.

A rank passes each notice that is new to it on to all its partners. So a notice reaches all ranks in
about log N hops, and goes round ranks that are stopped or gone. A healthy job sends none until its
ranks leave: ranks say whom they wait for only when one whose deadline is near asks.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

#: The longest time before its deadline at which a rank asks who waits for whom.
INQUIRY_SECONDS = 5.0


def name_ranks(ranks: Iterable[int]) -> str:
    names = [f"rank {rank}" for rank in sorted(ranks)]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class Farewell(NamedTuple):
    """What a rank says as it leaves. It tells the others whether they wait for it in vain."""

    lingers: bool  # it stays, and passes notices on, until all have left
    rounds: dict[str, int]  # how many it has entered, by the name of the group
    messages: dict[str, int]  # how many it has sent, by receiver; the notice may overtake them


class _Answer(NamedTuple):
    version: int  # counts one rank's answers, which may arrive in any order
    inquiry: int
    op: str
    awaited: str  # a bit per rank, in hexadecimal; "0" once the wait is over


class News:
    """One rank's knowledge. It does no I/O: frames come in by `hear` and go out by `to_pass_on`."""

    def __init__(self, rank: int, clock: Callable[[], float]) -> None:
        self.left: dict[int, Farewell] = {}
        self.ended: set[int] = set()  # their sockets are closed
        self.died: set[int] = set()  # ended without having left
        self.first_death = math.inf  # when this rank learned of it
        self.failure: tuple[str, str] | None = None  # the first one heard: its type and message
        self._rank, self._clock = rank, clock
        self._inquiry, self._inquired = 0, -math.inf
        self._answers: dict[int, _Answer] = {}
        self._fresh: list[Any] = []
        self._sources: set[int] = set()

    def publish(self, *notice: Any) -> None:
        self._take(self._rank, notice)

    def hear(self, source: int, frame: bytes) -> None:
        for notice in json.loads(frame):
            self._take(source, notice)

    def to_pass_on(self, partners: Collection[int]) -> tuple[Collection[int], bytes]:
        """The partners who may not know this rank's newest notices, and a frame of them all."""
        if not self._fresh:
            return (), b""
        frame, informed = json.dumps(self._fresh).encode(), self._sources
        self._fresh, self._sources = [], set()
        return [peer for peer in partners if informed != {peer}], frame

    def farewell_frame(self) -> bytes:
        """This rank's farewell again, for a rank that the partners may no longer lead to."""
        return json.dumps([["left", self._rank, *self.left[self._rank]]]).encode()

    def inquire(self, seconds: float) -> int:
        """Ask all ranks whom they wait for in the next `seconds`, unless another rank just has.

        Returns the inquiry's number, for `blame`.
        """
        if self._clock() - self._inquired > seconds / 2:
            self.publish("inquiry", self._inquiry + 1)
        return self._inquiry

    def answer(self, op: str, awaited: Collection[int]) -> bool:
        """Say whom this rank waits for, if anyone wants to know. Returns whether one does."""
        if awaited and self._clock() - self._inquired > 2 * INQUIRY_SECONDS:
            return False
        answer = self._inquiry, op, f"{sum(1 << rank for rank in set(awaited)):x}"
        last = self._answers.get(self._rank)
        if last is None or last[1:] != answer:
            self.publish("waits", self._rank, last.version + 1 if last else 0, *answer)
        return True

    def blame(
        self, inquiry: int, op: str, late: Collection[int], group: Collection[int], timeout: float
    ) -> str:
        """Why this rank's wait for `late` in `op`, a call of `group`, has timed out.

        A rank that is itself waiting is excused, and those that it waits for are accused.
        """
        waits = {
            rank: (answer.op, awaited)
            for rank, answer in self._answers.items()
            if answer.inquiry >= inquiry and (awaited := _ranks_in(answer.awaited))
        }
        waits[self._rank] = op, set(late)
        queue = [self._rank, *(rank for rank in group if rank in waits and waits[rank][0] == op)]
        accused = set(queue)
        while queue:
            others = waits.get(queue.pop(), ("", set()))[1] - accused
            accused |= others
            queue += others
        culprits = accused - waits.keys()
        ops = sorted({name for name, awaited in waits.values() if culprits & awaited}) or [op]
        elsewhere = ""
        if not culprits:  # the ranks wait for each other, in different calls
            culprits = {rank for rank in accused if waits[rank][0] != op} or set(late)
            elsewhere = "".join(
                f" Rank {rank} is waiting in {waits[rank][0]}." for rank in sorted(culprits)[:8]
            )
        return (
            f"{name_ranks(culprits)} did not arrive at {' or '.join(ops)} within "
            f"{timeout:g} s.{elsewhere} Every rank must make the same collective calls, "
            "backward included; if one is only slow, raise gs.init(timeout=...)."
        )

    def _take(self, source: int, notice: Any) -> None:
        match notice:
            case "waits", rank, version, *answer:
                if rank in self._answers and self._answers[rank].version >= version:
                    return
                self._answers[rank] = _Answer(version, *answer)
            case "left", rank, *farewell if rank not in self.left:
                self.left[rank] = Farewell(*farewell)
            case "ended", rank if rank not in self.ended:
                self.ended.add(rank)
                if rank not in self.left:  # on every path, its farewell would have come first
                    self.died.add(rank)
                    self.first_death = min(self.first_death, self._clock())
            case "failure", kind, message if self.failure is None:
                self.failure = kind, message
            case "inquiry", number if number > self._inquiry:
                self._inquiry, self._inquired = number, self._clock()
            case _:
                return
        self._fresh.append(notice)
        self._sources.add(source)


def _ranks_in(mask: str) -> set[int]:
    return {rank for rank, bit in enumerate(reversed(f"{int(mask, 16):b}")) if bit == "1"}
