"""Distributed linear maps. Gather, scatter and aggregation are all one formula:

    y = local(x, inbox),   inbox = exchange(outbox(x))

and the transpose of such a map is another, on the reversed route. So this file holds the only
exchange and the only autograd function that the three need.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._control import Header, header
from .._job import Job
from .._kernels import ACCUMULATOR, Combine, Term, is_plain, kernels_for
from ..transport import HomeStream, Outgoing, Unavailable
from ._shortcut import Shortcuts
from ._stages import PLAIN, Copy, Epilogue, Mixed, Stage

_ENTRIES_PER_PASS = 4096  # what one more kernel call costs


@functools.lru_cache(maxsize=4096)
def _header(
    op: str, plan: int, how: str, mean: bool, dtype: torch.dtype, shape: tuple, grad: bool
) -> Header:
    reduce = "mean" if mean else how
    return header(op, plan=plan, reduce=reduce, dtype=dtype, row_shape=shape, requires_grad=grad)


class Operator(abc.ABC):
    """A map and its transpose. `number` is the call that built it, the same on all ranks."""

    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number = job, number
        self._kernels = kernels_for(job.device)
        self._shortcuts = Shortcuts()

    @abc.abstractmethod
    def stage(self, transposed: bool, dtype: torch.dtype) -> Stage:
        """Not collective, so an operator may build a stage on first use."""

    def run(
        self,
        op: str,
        x: Tensor,
        transposed: bool,
        epilogue: Epilogue = PLAIN,
        origin: int = 0,
        grad: bool = False,
    ) -> Tensor:
        """Collective. `begin`, and then what it returns."""
        transports = self.job.transports
        if epilogue is not PLAIN or transports.backend != "shm" or not is_plain(x):
            return self.begin(op, x, transposed, epilogue, origin, grad)()
        key = op, transposed, x.dtype, x.shape, grad
        shortcut = self._shortcuts.get(key)
        if shortcut is not None and shortcut.is_current():
            return shortcut.run(x, origin)[0]
        y = self.begin(op, x, transposed, epilogue, origin, grad)()
        call = _header(op, self.number, "sum", False, x.dtype, tuple(x.shape[1:]), grad)
        self._shortcuts.note(key, transports, call, self.stage(transposed, x.dtype), x, y)
        return y

    def begin(
        self,
        op: str,
        x: Tensor,
        transposed: bool,
        finish: Epilogue = PLAIN,
        origin: int = 0,
        grad: bool = False,
    ) -> Callable[[], Tensor]:
        """Collective. Send this rank's rows; the function returned gives the result.

        Autograd sees none of this. `origin` and `grad`, whether the caller will give the result a
        derivative, only go into the header. This makes exactly one `check_collective`.
        """
        transports, stage = self.job.transports, self.stage(transposed, x.dtype)
        group, route, kernels = transports.group, stage.route, self._kernels
        combine, divisor, _, widen = finish
        shape = tuple(x.shape)[1:]
        rows = x if is_plain(x) else _packed(x)
        call = _header(op, self.number, combine, divisor is not None, x.dtype, shape, grad)
        group.check_collective(call, origin)
        transports.streams.follow()
        home = HomeStream(group.device)
        travels = route.largest_inbox > 0 and 0 not in shape
        overlap = travels and transports.transport.overlaps
        result: list[Tensor] = []
        try:
            if travels:
                transports.start(route, _outgoing(kernels, stage, rows, shape, combine))
            complete = _local(kernels, stage, rows, shape, finish, overlap)
        except Unavailable:
            raise
        except BaseException as error:
            group.connections.abandon(op, error)
            raise

        def receive() -> Tensor:
            y = complete(transports.transport.wait() if travels else None)
            return y.to(ACCUMULATOR[y.dtype]) if widen else y

        def settle() -> None:
            group.pending = None
            result.append(home.run(receive))

        def wait() -> Tensor:
            if group.pending is settle:
                settle()
            if not result:
                group.connections.check(op)
            return result[0]

        group.pending = settle
        if transports.transport._in_a_graph:
            settle()
        return wait


def _packed(x: Tensor) -> Tensor:
    return kernels_for(x.device).empty(x.shape, x.dtype, x.device).copy_(x.detach())


def _outgoing(kernels: Any, stage: Stage, x: Tensor, shape: tuple, how: Combine) -> Outgoing:
    if isinstance(stage, Copy):
        served = stage.served

        def pick(out: Tensor, first: int) -> None:
            count = out.shape[0]
            kernels.gather(
                out, served if count == len(served) else served[first : first + count], x
            )

        return Outgoing(x.dtype, shape, pick)
    terms = [Term(*stage.send, x)]
    if isinstance(stage, Mixed):
        return Outgoing(x.dtype, shape, functools.partial(_write_mixed, kernels, stage, terms))
    return Outgoing(
        ACCUMULATOR[x.dtype], shape, lambda out, first: kernels.reduce(out, terms, how, first=first)
    )


def _as_float32(halves: Tensor) -> Tensor:
    """Each pair of rows as one row."""
    return halves.view(-1).view(torch.float32).view(len(halves) // 2, *halves.shape[1:])


def _write_mixed(kernels: Any, stage: Mixed, terms: list[Term], out: Any, first: int) -> None:
    if not isinstance(out, Tensor):  # all peers' inboxes, which know the type of each part
        return kernels.reduce(out, terms)
    for part in stage.route._parts:
        size = part.rows * (1 + part.wide)
        low, high = max(part.place, first), min(part.place + size, first + len(out))
        if low >= high:
            continue
        target = out[low - first : high - first]
        # A user's transport may cut the outbox anywhere, even through a float32 row.
        direct = high - low == size and target.data_ptr() % 4 == target.storage_offset() % 2 == 0
        rows = target if direct else out.new_empty(size, *out.shape[1:])
        kernels.reduce(_as_float32(rows) if part.wide else rows, terms, first=part.first)
        if not direct:
            target.copy_(rows[low - part.place : high - part.place])


def _local(
    kernels: Any, stage: Stage, x: Tensor, shape: tuple, finish: Epilogue, overlap: bool
) -> Callable[[Tensor | None], Tensor]:
    """Do what needs no inbox, and return the rest as a function of the inbox."""
    if isinstance(stage, Copy):
        out = kernels.empty((stage.slots.shape[0], *shape), x.dtype, x.device)

        def copy(inbox: Tensor | None) -> Tensor:
            kernels.gather(out, stage.slots, x, inbox)
            return out

        return copy
    (combine, divisor, bias, _), total = finish, ACCUMULATOR[x.dtype]
    out = kernels.empty((stage.own.csr.rows, *shape), x.dtype, x.device)
    terms, start = [Term(*stage.own, x)], None
    if isinstance(stage, Mixed):
        two_passes = stage.copies.csr.entries > 0  # a kernel takes two terms at most
    else:
        # Both ways add a row's own entries first and its remote ones after, so their bits are
        # equal. With many remote entries two passes pay anyway: each reads from half as much
        # memory, and the first fills the time in which a slower rank finishes its outbox.
        many = stage.remote.csr.entries > 2 * stage.own.csr.rows + _ENTRIES_PER_PASS
        two_passes = many and total is x.dtype
    if (overlap or two_passes) and combine == "sum" and stage.route.inbox_rows and 0 not in shape:
        start = out if total is x.dtype else kernels.empty(out.shape, total, x.device)
        kernels.reduce(start, terms)
        terms = []

    def reduce(inbox: Tensor | None) -> Tensor:
        if inbox is not None and stage.route.inbox_rows:
            if not isinstance(stage, Mixed):
                terms.append(Term(*stage.remote, inbox))
            else:
                parts = Term(*stage.copies, inbox), Term(*stage.sums, _as_float32(inbox))
                terms.extend(part for part in parts if part.csr.entries)
        kernels.reduce(out, terms, combine, start=start, divisor=divisor, bias=bias)
        return out

    return reduce
