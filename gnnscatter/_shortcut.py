"""Repeating a small exchange on `shm`, where the time goes to Python and not to the rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._stages import Copy, Sum
from .control import Header, count_sent
from .kernels import ACCUMULATOR, Term
from .kernels.cpu._gather import prepare_gather
from .kernels.cpu._reduce import prepare_reduce

if TYPE_CHECKING:
    from .transport._shm import ShmTransport


class Shortcut:
    """An exchange that has just run, with all but the addresses of `x` and `y` worked out.

    The ranks meet exactly as they do without one, so each rank decides alone whether to take it.
    """

    def __init__(
        self, transport: ShmTransport, call: Header, stage: Copy | Sum, x: Tensor, y: Tensor
    ) -> None:
        self.transport, self.capacity = transport, transport.capacity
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

    def run(self, x: Tensor, origin: int) -> tuple[Tensor, int]:
        """Collective. The result, and the call's number."""
        transport, address = self.transport, x.data_ptr()
        y = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        number = transport.group.agree(self._call, origin)
        try:
            for kernel, front, rest in self._sends:
                kernel(*front, address, *rest)
            transport.signal_and_wait()
        except BaseException as error:
            transport.group.links.abandon(self._call.op, error)
            raise
        kernel, rows, rest = self._last
        kernel(0, rows, y.data_ptr(), address, *rest)
        count_sent(*self._sent)
        return y, number
