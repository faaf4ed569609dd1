"""A set of ranks that make the same collective calls, and the check that they do.

Every collective begins with a round of headers, on the hosts. A rank with bad input answers that
round with `refuse`, so all ranks raise the same error and stay in step.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import CollectiveMismatch
from ._links import NAP_SECONDS, Links, name_ranks
from ._profile import count_sent

INPUT_ERRORS = (IndexError, TypeError, ValueError, NotImplementedError, FileNotFoundError, OSError)
_NAP = timedelta(seconds=NAP_SECONDS)


class Header(NamedTuple):
    op: str
    text: str
    digest: int


@functools.lru_cache(maxsize=4096)
def header(op: str, **fields: object) -> Header:
    """What must be the same on all ranks in one call. Fields are compared by their `str`."""
    text = f"{op}({', '.join(f'{name}={value}' for name, value in fields.items())})"
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return Header(op, text, int.from_bytes(digest, signed=True))


def report_error(error: Exception, rank: int | None) -> dict[str, str]:
    """One of the INPUT_ERRORS as JSON, which `reported_error` turns back."""
    kind = next(kind for kind in INPUT_ERRORS if isinstance(error, kind))
    where = "" if rank is None else f" (on rank {rank})"
    return {"error": kind.__name__, "message": str(error)[:2000] + where}


def reported_error(report: dict[str, str]) -> Exception:
    return next(k for k in INPUT_ERRORS if k.__name__ == report["error"])(report["message"])


class Board(Protocol):
    """A faster way than the links to compare headers."""

    def all_equal(self, call: int, digest: int, origin: int, op: str) -> bool: ...


class Group:
    """One axis of the mesh. `rank` counts within the group; `ranks` are the global numbers."""

    def __init__(
        self, name: str, process_group: dist.ProcessGroup, links: Links, device: torch.device
    ) -> None:
        self.name, self.process_group, self.links, self.device = name, process_group, links, device
        self.ranks = dist.get_process_group_ranks(process_group)
        self.rank, self.size = self.ranks.index(links.rank), len(self.ranks)
        self.peers = [rank for rank in self.ranks if rank != links.rank]
        self.board: Board | None = None
        self.calls = 0
        self.op = "init"
        # Completes the exchange in flight, if any. The next call runs it first.
        self.unfinished: Callable[[], object] | None = None
        self.transfers: set[object] = set()  # begun on `process_group`, and not seen to end

    def agree(self, call: Header, origin: int = 0) -> int:
        """Collective. Check that all ranks make this call, and return its sequence number.

        `origin` is, in a backward, the number of the call that it is the derivative of.
        """
        if not self._same(call.op, call.digest, origin):
            text = f"{call.text} of call {origin}" if origin else call.text
            self._raise_together({"call": text[:2000]})
        return self.calls

    def refuse(self, error: Exception, relayed: bool = False) -> NoReturn:
        """Collective, in place of `agree`. Raise `error` on all ranks."""
        if self.size == 1:
            raise error
        self._same("a call with bad input", 0, 0)
        self._raise_together(report_error(error, None if relayed else self.links.rank))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Input errors of the block, which must not communicate, reach the others' next `agree`."""
        try:
            yield
        except INPUT_ERRORS as error:
            self.refuse(error)

    def swap(self, values: Sequence[Any], patient: bool = False) -> list[Any]:
        """Collective, after `agree`. An all-to-all of small JSON values. See `Links.wait`."""
        for peer, value in zip(self.ranks, values, strict=True):
            if peer != self.links.rank:
                self.links.send(peer, self.name, value, self.op)
        received = self.links.receive(self.peers, self.name, self.op, patient)
        received.insert(self.rank, values[self.rank])
        return received

    def share(self, value: Any) -> list[Any]:
        """Collective, after `agree`. An all-gather of a small JSON value."""
        return self.swap([value] * self.size)

    def all_to_all(self, rows: Tensor, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
        """Collective, after `agree`. For set-up data, which shouldn't make the heap grow."""
        if self.size == 1:
            return rows
        out = rows.new_empty(sum(receives), *rows.shape[1:])
        count_sent(0, (len(rows) - sends[self.rank]) * rows.nbytes // max(len(rows), 1))
        work = dist.all_to_all_single(
            out, rows.contiguous(), list(receives), list(sends), self.process_group, async_op=True
        )
        self.finish(work, rows.device)
        return out

    def finish(self, work: Any, device: torch.device, op: str | None = None) -> None:
        """Wait, with the deadline, for a collective that was started on `process_group`."""
        op = op or self.op
        if device.type == "cuda" and "nccl" in dist.get_backend(self.process_group):
            work.wait()  # only orders the streams; NCCL's watchdog holds the deadline
            return

        def nap() -> None:
            with contextlib.suppress(RuntimeError):  # a real error is raised again below
                work.wait(_NAP)

        try:
            self.links.wait(op, lambda: () if work.is_completed() else self.peers, nap, False)
        except BaseException:
            self.transfers.add(work)
            raise
        try:
            work.wait()
        except RuntimeError as error:
            self.links.explain(op, error, self.peers)

    def close(self) -> None:
        """gloo cannot cancel a collective, and a process group's destructor waits for it.

        So one that a failure has left unfinished is never freed, or the process could not end.
        """
        if self.links.broken() and (self.transfers or self.unfinished):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.process_group))

    def _same(self, op: str, digest: int, origin: int) -> bool:
        if self.unfinished is not None:
            self.unfinished()
        self.links.check(op)
        self.op = op
        self.calls += 1
        if self.size == 1:
            return True
        if self.board is not None:
            return self.board.all_equal(self.calls, digest, origin, op)
        mine = [self.calls, digest, origin]
        return all(theirs == mine for theirs in self.share(mine))

    def _raise_together(self, report: dict[str, str]) -> NoReturn:
        reports = self.share(report)
        for each in reports:
            if "error" in each:
                raise reported_error(each)
        sides: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, reports, strict=True):
            sides.setdefault(each["call"], []).append(rank)
        lines = [f"  {name_ranks(ranks)}: {call}" for call, ranks in list(sides.items())[:8]]
        rule = (
            "Ranks must make the same calls in the same order, with equal types, row shapes and "
            "requires_grad, and their losses must depend on the same results."
        )
        title = f"ranks disagree in call {self.calls} of the {self.name} group:"
        self.links.fail(CollectiveMismatch("\n".join([title, *lines, rule])))


class World(Group):
    """All ranks. Headers are compared along each axis in turn.

    So a rank that is here while its graph group is in a gather is a mismatch, not a timeout.
    """

    def __init__(self, process_group: dist.ProcessGroup, graph: Group, data: Group) -> None:
        super().__init__("world", process_group, graph.links, graph.device)
        self._graph, self._data = graph, data

    def agree(self, call: Header, origin: int = 0) -> int:
        try:
            self._graph.agree(call, origin)
        except INPUT_ERRORS as error:
            self._data.refuse(error, relayed=True)
        self._data.agree(call, origin)
        self.op = call.op
        self.calls += 1
        return self.calls

    def refuse(self, error: Exception, relayed: bool = False) -> NoReturn:
        try:
            self._graph.refuse(error, relayed)
        except INPUT_ERRORS as agreed:
            self._data.refuse(agreed, relayed or self._graph.size > 1)
