"""A set of ranks that make the same collective calls, and the check that they do.

Every collective begins with a round of headers, on the hosts. A rank with bad input answers that
round with `raise_on_all_ranks`, so all ranks raise the same error and stay in step.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import CollectiveMismatch
from ._connections import NAP_SECONDS, PeerConnections, Round
from ._hosts import Hosts
from ._news import name_ranks
from ._profile import count_sent
from ._rounds import DIFFERENT, Rounds
from ._schedule import Grid
from ._transfers import TransferWaiter

INPUT_ERRORS = (IndexError, TypeError, ValueError, NotImplementedError, FileNotFoundError, OSError)
_NAP = timedelta(seconds=NAP_SECONDS)


class Header(NamedTuple):
    op: str
    text: str
    digest: int


@functools.lru_cache(maxsize=4096, typed=True)  # 0, 0.0 and False are equal, but read otherwise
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


class HeaderChannel(Protocol):
    """A faster way than the connections to compare headers."""

    def compare(self, call: int, digest: int, origin: int, flags: int, op: str) -> int:
        """Collective. The OR of all ranks' flags, or DIFFERENT if their headers differ."""

    def close(self) -> None:
        """Not collective."""


class Group:
    """One axis of the mesh. `rank` counts within the group; `ranks` are the global numbers."""

    def __init__(
        self,
        name: str,
        process_group: dist.ProcessGroup,
        connections: PeerConnections,
        device: torch.device,
        grid: Grid,
    ) -> None:
        self.name, self.process_group = name, process_group
        self.connections, self.device = connections, device
        self._members = grid.ranks[name]
        self.ranks = list(self._members)
        self.rank, self.size = self.ranks.index(connections.rank), len(self.ranks)
        self.peers = [rank for rank in self.ranks if rank != connections.rank]
        self.hosts = Hosts([grid.hosts[rank] for rank in self.ranks], self.rank)
        self._rounds, self._json_rounds = Rounds(connections, grid.steps[name]), 0
        self.host_headers: HeaderChannel | None = None  # if any of its ranks share a host
        # Called with the operation's name before each header is compared. It may end the job.
        self.before_check: Callable[[str], None] | None = None
        self.waiter = TransferWaiter(connections, process_group, name, self.ranks, self.hosts)
        self._nccl_started = False
        self.calls = 0
        self.flags = 0  # the OR of what all ranks passed to the last `check_collective`
        self.op = "init"
        # Completes the exchange in flight, if any. The next call runs it first.
        self.pending: Callable[[], object] | None = None
        self.transfers: set[object] = set()  # begun on `process_group`, and not seen to end

    def check_collective(self, call: Header, origin: int = 0, flags: int = 0) -> int:
        """Collective. Check that all ranks make this call, and return its sequence number.

        `origin` is, in a backward, the number of the call that it is the derivative of.
        `flags` are up to 62 bits that may differ between ranks; `self.flags` gets their OR.
        """
        if not self._same(call.op, call.digest, origin, flags):
            text = f"{call.text} of call {origin}" if origin else call.text
            self._raise_together({"call": text[:2000]})
        return self.calls

    def raise_on_all_ranks(self, error: Exception, relayed: bool = False) -> NoReturn:
        """Collective, in place of `check_collective`. Raise `error` on all ranks."""
        if self.size == 1:
            raise error
        self._same("a call with bad input", 0, 0, 0)
        self._raise_together(report_error(error, None if relayed else self.connections.rank))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Raise input errors of the block, which must not communicate, on all ranks."""
        try:
            yield
        except INPUT_ERRORS as error:
            self.raise_on_all_ranks(error)

    def all_to_all_json(self, values: Sequence[Any], patient: bool = False) -> list[Any]:
        """Collective, after `check_collective`. An all-to-all of small JSON values."""
        self._json_rounds += 1
        return self._rounds.all_to_all(self.current_round(), self.op, values, patient)

    def all_gather_json(self, value: Any, patient: bool = False) -> list[Any]:
        """Collective, after `check_collective`. An all-gather of a small JSON value.

        If `patient`, a rank that fails after this call does not make it fail on the others.
        """
        self._json_rounds += 1
        return self._rounds.all_gather(self.current_round(), self.op, value, patient)

    def current_round(self) -> Round:
        """Not collective. The last check, all-gather or all-to-all that this rank has entered."""
        return Round(self.name, self._members, self.calls + self._json_rounds)

    def uses_nccl(self, device: torch.device) -> bool:
        """Not collective. Whether NCCL, and not gloo, moves this device's tensors."""
        return device.type == "cuda" and "nccl" in dist.get_backend(self.process_group)

    def all_to_all(self, rows: Tensor, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
        """Collective, after `check_collective`. For set-up data: the heap does not grow."""
        if self.size == 1:
            return rows
        out = rows.new_empty(sum(receives), *rows.shape[1:])
        size = rows.nbytes // max(len(rows), 1)
        count_sent(0, (len(rows) - sends[self.rank]) * size, self.hosts.far_total(sends) * size)
        return self.start_all_to_all(out, rows.contiguous(), sends, receives)()

    def start_all_to_all(
        self, out: Tensor, rows: Tensor, sends: Sequence[int], receives: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Collective, after `check_collective`. Returns a function that awaits and returns `out`.

        Rank r gets the next `sends[r]` of `rows`, and fills the next `receives[r]` rows of `out`.
        Both tensors are contiguous. Two ranks with no rows for each other exchange nothing.
        Several calls may be in flight, and be awaited in any order, or never.
        """
        op, row_bytes = self.op, out.itemsize * math.prod(out.shape[1:])
        arriving, leaving = _bytes(out), _bytes(rows)
        # The libraries' own all-to-alls would touch every rank, also with an empty part.
        if self.uses_nccl(out.device):
            works = self._post_on_nccl(
                _parts(leaving, sends, row_bytes), _parts(arriving, receives, row_bytes)
            )
            held = out, rows

            def join() -> Tensor:
                for work in works:
                    self.finish(work, out.device, op)
                return held[0]

            return join
        # gloo's sends take only host memory.
        landing = arriving if out.is_cpu else torch.empty_like(arriving, device="cpu")
        batch = self.waiter.start(
            op, _parts(leaving.cpu(), sends, row_bytes), _parts(landing, receives, row_bytes)
        )

        def finish() -> Tensor:
            self.waiter.wait(batch, op)
            if landing is not arriving:
                with torch.inference_mode():  # as `out` may have been made in that mode
                    arriving.copy_(landing)
            return out

        return finish

    def finish(self, work: Any, device: torch.device, op: str | None = None) -> None:
        """Not collective. Wait, with the deadline, for a collective begun on `process_group`."""
        op = op or self.op
        if self.uses_nccl(device):
            work.wait()  # only orders the streams; NCCL's watchdog holds the deadline
            return

        def nap() -> None:
            with contextlib.suppress(RuntimeError):  # a real error is raised again below
                work.wait(_NAP)

        try:
            self.connections.wait(op, lambda: () if work.is_completed() else self.peers, nap, False)
        except BaseException:
            self.transfers.add(work)
            raise
        try:
            work.wait()
        except RuntimeError as error:
            self.connections.explain(op, error, self.peers)

    def all_leave_in_order(self, orderly: bool) -> bool:
        """Collective, after `leave`. Whether all ranks have left and say yes; all get one answer.

        Only a rank that votes yes waits, and by then the others have left and will vote.
        """
        orderly = orderly and self.connections.have_left(self.peers)
        return self._rounds.vote_while_leaving(self.name, orderly)

    def compare_while_leaving(
        self, value: Any, difference: Callable[[Any], str | None]
    ) -> str | None:
        """After `leave`, on any of the ranks. See `Rounds.compare_while_leaving`."""
        return self._rounds.compare_while_leaving(self.name, value, difference)

    def close(self) -> None:
        """Not collective. Finish this rank's transfers, unless the job has failed.

        gloo cannot cancel a collective, and a process group's destructor waits for it. So a group
        that a failure has left in the middle of one is never freed, or the process could not end.
        """
        if self.host_headers is not None:
            headers, self.host_headers = self.host_headers, None
            headers.close()
        finished = self.waiter.close()
        if not finished or (self.connections.broken() and (self.transfers or self.pending)):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self.process_group, self.waiter)))

    def _post_on_nccl(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> list[Any]:
        """Collective. One batch of sends and receives, by the peer's rank in the group."""
        if not self._nccl_started and self.size > 1:
            # The first call makes the communicator, so no rank may sit it out, as it may a batch.
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.process_group)
            self._nccl_started = True
        batch = [
            dist.P2POp(post, part, group=self.process_group, group_peer=peer)
            for post, parts in ((dist.irecv, receives), (dist.isend, sends))
            for peer, part in parts.items()
            if peer != self.rank
        ]
        works = dist.batch_isend_irecv(batch) if batch else []
        if self.rank in sends:
            receives[self.rank].copy_(sends[self.rank])
        return works

    def _same(self, op: str, digest: int, origin: int, flags: int) -> bool:
        if self.pending is not None:
            self.pending()
        self.connections.check(op)
        self.op = op
        self.calls += 1
        if self.size == 1:
            self.flags = flags
            return True
        if self.before_check is not None:
            self.before_check(op)
        if self.host_headers is not None:
            merged = self.host_headers.compare(self.calls, digest, origin, flags, op)
        else:
            within = self.current_round()
            merged = self._rounds.reduce_headers(within, op, self.calls, digest, origin, flags)
        if merged == DIFFERENT:
            return False
        self.flags = merged
        return True

    def _raise_together(self, report: dict[str, str]) -> NoReturn:
        reports = self.all_gather_json(report)
        for each in reports:
            if "error" in each:
                error: Any = reported_error(each)
                error.is_on_all_ranks = True
                raise error
        sides: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, reports, strict=True):
            sides.setdefault(each["call"], []).append(rank)
        lines = [f"  {name_ranks(ranks)}: {call}" for call, ranks in list(sides.items())[:8]]
        rule = (
            "Ranks must make the same calls in the same order, with equal types, row shapes and "
            "requires_grad, and their losses must depend on the same results."
        )
        title = f"ranks disagree in call {self.calls} of the {self.name} group:"
        self.connections.fail(CollectiveMismatch("\n".join([title, *lines, rule])))


def _bytes(rows: Tensor) -> Tensor:
    """A view of contiguous rows. The backends know fewer dtypes than torch does."""
    return rows.detach().as_strided((rows.numel(),), (1,)).view(torch.uint8)


def _parts(data: Tensor, counts: Sequence[int], row_bytes: int) -> dict[int, Tensor]:
    """`data` cut into `counts` rows for each rank of a group, without the empty parts."""
    parts, end = {}, 0
    for peer in itertools.compress(range(len(counts)), counts) if row_bytes else ():
        start, end = end, end + counts[peer] * row_bytes
        parts[peer] = data[start:end]
    return parts


class World(Group):
    """All ranks. Headers are compared along each axis in turn.

    So a rank that is here while its graph group is in a gather is a mismatch, not a timeout.
    """

    def __init__(
        self, process_group: dist.ProcessGroup, graph: Group, data: Group, grid: Grid
    ) -> None:
        super().__init__("world", process_group, graph.connections, graph.device, grid)
        self._graph, self._data = graph, data

    def check_collective(self, call: Header, origin: int = 0, flags: int = 0) -> int:
        try:
            self._graph.check_collective(call, origin, flags)
        except INPUT_ERRORS as error:
            self._data.raise_on_all_ranks(error, relayed=True)
        self._data.check_collective(call, origin, self._graph.flags)
        self.flags = self._data.flags
        self.op = call.op
        self.calls += 1
        return self.calls

    def raise_on_all_ranks(self, error: Exception, relayed: bool = False) -> NoReturn:
        try:
            self._graph.raise_on_all_ranks(error, relayed)
        except INPUT_ERRORS as common:
            self._data.raise_on_all_ranks(common, relayed or self._graph.size > 1)
