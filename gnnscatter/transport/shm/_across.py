"""Shared memory within each host, and gloo between the hosts."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._control import Group
from ..._kernels import kernels_for
from .._interface import Outgoing, Route
from .._pending import PendingExchanges
from .._writer import Writer
from ._transport import ShmTransport


class ShmAndTorchTransport(ShmTransport):
    """Each host has a heap of its own, and gloo receives the other hosts' rows straight into it.

    A rank posts those receives itself, so only its own host's ranks can overwrite its inbox.
    """

    overlaps = True

    def __init__(self, group: Group, pending: PendingExchanges, spin: bool) -> None:
        super().__init__(group, pending, spin, group.hosts.own)

    def start(self, route: Route, outgoing: Outgoing) -> Any:
        group, (dtype, shape, _) = self.group, outgoing
        writer: Writer = outgoing.write  # type: ignore[assignment]
        inbox, places, leaving, arriving = self.take_slot(route, outgoing, group.flags)
        sends = {}
        for peer, span in leaving:  # first what takes longest to arrive
            rows = kernels_for(group.device).empty((span[1], *shape), dtype, group.device)
            writer[span](rows, writer.x)
            sends[peer] = _bytes(rows)
        batch = group.waiter.start(group.op, sends, arriving)
        group.transfers.add(batch)  # after a failure, it may never end
        for place, span in places:
            writer[span](place, writer.x)
        return (inbox, self.signal()), batch

    def wait(self, ticket: Any) -> Tensor:
        near, batch = ticket
        self.group.waiter.wait(batch, self.group.op)
        self.group.transfers.discard(batch)
        return super().wait(near)

    def lay_out(self, route: Route, dtype: torch.dtype, shape: tuple, offset: int) -> Any:
        """Also the rows for each rank of another host, and the bytes where its rows land."""
        inbox, places = super().lay_out(route, dtype, shape, offset)
        far = [peer for peer, is_far in enumerate(self.group.hosts.is_far) if is_far]
        firsts, parts = list(accumulate(route.sends, initial=0)), inbox.split(route.receives)
        leaving = [(peer, (firsts[peer], route.sends[peer])) for peer in far if route.sends[peer]]
        arriving = {peer: _bytes(parts[peer]) for peer in far if route.receives[peer]}
        return inbox, places, leaving, arriving


def _bytes(rows: Tensor) -> Tensor:
    return rows.view(-1).view(torch.uint8)
