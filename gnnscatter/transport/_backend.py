"""Transports as the engine drives them: prepared once, and with several exchanges in flight."""

import abc
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._control import Group
from .._kernels import Launch
from ..partition import Partition
from ._interface import Outgoing, Route, Transport
from ._torch import TorchTransport

_MOST_WRITERS = 4096  # a user's transport may cut the outbox differently each time


class Writers(dict[tuple[int, int], Launch]):
    """`writers[first, count](out, x)` makes those rows of the outbox from the rank's rows `x`."""

    def __init__(self, prepare: Callable[[int, int], Launch]) -> None:
        self._prepare = prepare

    def __missing__(self, span: tuple[int, int]) -> Launch:
        if len(self) >= _MOST_WRITERS:
            self.clear()
        writer = self[span] = self._prepare(*span)
        return writer


class Transfer:
    """What stays the same each time that rows of one type are sent along one route.

    Args:
        dtype, row_shape: of a row on the wire.
        prepare_writer: is given a first row and a count; see Writers.
    """

    def __init__(
        self,
        route: Route,
        dtype: torch.dtype,
        row_shape: tuple[int, ...],
        prepare_writer: Callable[[int, int], Launch],
    ) -> None:
        self.route, self.dtype, self.row_shape = route, dtype, row_shape
        self.row_bytes = dtype.itemsize * math.prod(row_shape)
        self.writers = Writers(prepare_writer)
        #: Where the rows go in a symmetric heap, by `slot_bit`. The heap fills and clears this.
        self.buffers: dict[int, Any] = {}

    def outgoing(self, x: Tensor) -> Outgoing:
        writers = self.writers
        return Outgoing(
            self.dtype, self.row_shape, lambda out, first: writers[first, out.shape[0]](out, x)
        )


class Backend(abc.ABC):
    """Each `start` gives a ticket, and the tickets are passed to `wait` in any order, or never."""

    #: As in Transport.
    overlaps = True
    fetch: Callable[[Tensor, Tensor, Partition], Tensor] | None = None
    #: Whether a rank that only exits should wait for the others, as in `gs.shutdown()`.
    lingers = False
    #: Whether an exchange must be complete before the group's next collective call.
    one_at_a_time = False
    #: Whether a CUDA graph holds an exchange. Its replays overwrite an inbox without notice.
    captured = False
    #: On a symmetric heap, the bit of the slot that the last `start` took.
    slot_bit = 0

    def __init__(self, group: Group) -> None:
        self.group = group

    @abc.abstractmethod
    def start(self, transfer: Transfer, x: Tensor, busy: int) -> Any:
        """Collective. Begin to deliver the outbox made from `x`, which lives until `wait`.

        `busy` has the `slot_bit` of each exchange that was pending on any rank at the header.
        """

    @abc.abstractmethod
    def wait(self, ticket: Any) -> Tensor:
        """The inbox. Read it (on a GPU: queue that work) before the next exchange begins."""

    def close(self) -> None:  # noqa: B027
        """As in Transport."""


class TorchBackend(Backend):
    """Each exchange has a TorchTransport of its own, and so its own buffers."""

    def start(self, transfer: Transfer, x: Tensor, busy: int) -> Transport:
        transport = TorchTransport(self.group)
        self.group.transfers.add(transport)  # after a failure, its collective may never end
        transport.start(transfer.route, transfer.outgoing(x))
        return transport

    def wait(self, ticket: Transport) -> Tensor:
        inbox = ticket.wait()
        self.group.transfers.discard(ticket)
        return inbox


class RegisteredBackend(Backend):
    """A user's Transport, which knows of one exchange at a time."""

    one_at_a_time = True

    def __init__(self, group: Group, transport: Transport) -> None:
        super().__init__(group)
        self._transport, self.overlaps, self.fetch = transport, transport.overlaps, transport.fetch

    def start(self, transfer: Transfer, x: Tensor, busy: int) -> Outgoing:
        self._transport.start(transfer.route, outgoing := transfer.outgoing(x))
        return outgoing

    def wait(self, ticket: Outgoing) -> Tensor:
        return self._transport.wait()

    def close(self) -> None:
        self._transport.close()
