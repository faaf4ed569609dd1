"""Repeating a small exchange on `shm`, where the time goes to Python and not to the rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from .._control import Header, count_sent
from .._kernels import ACCUMULATOR, Term
from ..transport import TransportSelector
from ._stages import Copy, Mixed, Stage, Sum

if TYPE_CHECKING:
    from ..transport.shm import ShmTransport

# Below both, threads and streaming stores would gain nothing.
_MOST_BYTES, _MOST_ENTRIES = 1 << 18, 4096
_MOST_KEPT = 32


class Shortcut:
    """An exchange that has just run, with all but the addresses of `x` and `y` worked out.

    The ranks meet exactly as they do without one, so each rank decides alone whether to take it.
    """

    def __init__(
        self, transport: ShmTransport, call: Header, stage: Copy | Sum, x: Tensor, y: Tensor
    ) -> None:
        from .._kernels.cpu import (
            prepare_gather,  # Numba is slow to import
            prepare_reduce,
        )

        self._transport, self._capacity = transport, transport.capacity
        self._call, self._shape, self._dtype, self._device = call, y.shape, y.dtype, y.device
        wire = x.dtype if isinstance(stage, Copy) else ACCUMULATOR[x.dtype]
        inbox, places = transport._layout(stage.route, wire, tuple(x.shape[1:]))
        if isinstance(stage, Copy):
            served = stage.served
            sends = [prepare_gather(out, served[at : at + len(out)], x) for out, at in places]
            last = prepare_gather(y, stage.slots, x, inbox)
        else:
            sends = [prepare_reduce(out, [Term(*stage.send, x)], first=at) for out, at in places]
            last = prepare_reduce(y, [Term(*stage.own, x), Term(*stage.remote, inbox)])
        self._sends = [(s.kernel, (s.begin, s.end, s.args[0]), s.args[2:]) for s in sends]
        self._last = last.kernel, last.end, last.args[2:]
        self._sent = stage.route.outbox_rows, sum(out.nbytes for out, _ in places)

    def is_current(self) -> bool:
        """A heap that has grown has moved."""
        return self._capacity == self._transport.capacity

    def run(self, x: Tensor, origin: int) -> tuple[Tensor, int]:
        """Collective. The result, and the call's number."""
        transport, address = self._transport, x.data_ptr()
        y = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        number = transport.group.check_collective(self._call, origin)
        try:
            for kernel, front, rest in self._sends:
                kernel(*front, address, *rest)
            transport.signal_and_wait()
        except BaseException as error:
            transport.group.connections.abandon(self._call.op, error)
            raise
        kernel, rows, rest = self._last
        kernel(0, rows, y.data_ptr(), address, *rest)
        count_sent(*self._sent)
        return y, number


class Shortcuts(dict[tuple, Shortcut | None]):
    """One operator's. A call that has run once has None, since most never come again."""

    def note(
        self,
        key: tuple,
        transports: TransportSelector,
        call: Header,
        stage: Stage,
        x: Tensor,
        y: Tensor,
    ) -> None:
        """Take note of an exchange that has just run. Not collective."""
        if transports.backend != "shm" or isinstance(stage, Mixed):
            return
        if not stage.route.largest_inbox or not _is_small(stage, x, y):
            return
        if key in self:
            self[key] = Shortcut(cast("ShmTransport", transports.transport), call, stage, x, y)
            return
        if len(self) >= _MOST_KEPT:
            self.clear()
        self[key] = None


def _is_small(stage: Copy | Sum, x: Tensor, y: Tensor) -> bool:
    if isinstance(stage, Copy):
        entries = len(stage.served)
    else:
        entries = sum(part.csr.entries for part in stage[1:])
    return 0 < y.nbytes < _MOST_BYTES and x.nbytes < _MOST_BYTES and entries < _MOST_ENTRIES
