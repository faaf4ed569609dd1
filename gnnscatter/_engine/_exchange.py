"""The one protocol by which rows cross between the ranks of a graph group.

    begin   compare the header, order the streams, produce the outbox, do what needs no inbox
    end     wait for the inbox, and make the last pass

A rank that is interrupted after the header abandons the job, since its peers would wait for it.
"""

from __future__ import annotations

import abc
from typing import Any

from torch import Tensor

from .._control import Header, count_sent
from ..transport import HomeStream, Outgoing, Route, TransportSelector, Unavailable, rows_sent
from ._stages import PLAIN, Epilogue


class Exchange(abc.ABC):
    """Made once for a kind of call and a row type, which is not collective, and run many times.

    It may be in flight several times, if the transport allows that. A subclass gives the
    local work. Every `x` is contiguous, and has the same shape and dtype.

    Args:
        call: what the ranks compare before any row moves.
        route, outgoing: the rows that travel, whose `write` is a Writer. `outgoing` is None if,
            on all ranks, none do.
    """

    #: Whether a heap that has no room makes `auto` move to `torch`. If not, all ranks raise
    #: Unavailable, and the caller goes another way.
    falls_back = True

    def __init__(
        self,
        transports: TransportSelector,
        call: Header,
        route: Route | None = None,
        outgoing: Outgoing | None = None,
    ) -> None:
        self.transports, self.call = transports, call
        self._route: Any = route
        self._outgoing = outgoing
        self._writer: Any = outgoing and outgoing.write
        #: What a run adds to the profile.
        self.rows_sent = self.bytes_sent = self.bytes_between_hosts = 0
        if route is not None and outgoing is not None:
            self.rows_sent = rows_sent(route)
            self.bytes_sent = route.outbox_rows * outgoing.row_bytes
            far = transports.group.hosts.far_total(route.sends)
            self.bytes_between_hosts = far * outgoing.row_bytes

    @abc.abstractmethod
    def first_pass(self, x: Tensor) -> Any:
        """The work that needs no inbox, done while rows travel. Its result goes to `last_pass`."""

    @abc.abstractmethod
    def last_pass(self, begun: Any, x: Tensor, inbox: Tensor | None, epilogue: Epilogue) -> Tensor:
        """The result, which is no view of `inbox`. That is None if nothing travels."""

    def run(self, x: Tensor, epilogue: Epilogue = PLAIN, origin: int = 0) -> Tensor:
        """Collective. Begin, and end at once. `origin` is as in `check_collective`."""
        ticket, begun = self._begin(x, origin)
        return self.end(ticket, begun, x, epilogue)

    def begin(self, x: Tensor, epilogue: Epilogue = PLAIN, origin: int = 0) -> PendingExchange:
        """Collective, and the same to the peers as `run`. Keep `x` unchanged until the end."""
        transports = self.transports
        ticket, begun = self._begin(x, origin)
        exchange = PendingExchange(self, (ticket, begun, x, epilogue))
        transport = transports.transport
        if transport.captured or self._outgoing is None:
            exchange.complete()  # a replay may overwrite the inbox, or there is nothing to wait for
        else:
            transports.pending.add(exchange, transport.slot_bit)
            if not transport.several_in_flight:
                transports.group.pending = transports.pending.end_all
        return exchange

    def end(self, ticket: Any, begun: Any, x: Tensor, epilogue: Epilogue) -> Tensor:
        """Not collective. The second half of `run`; after `begin`, PendingExchange calls it."""
        try:
            if self._outgoing is None:
                inbox = None
            elif (transport := self.transports.transport).several_in_flight:
                inbox = transport.wait(ticket)
            else:
                inbox, self._writer.x = transport.wait(), None
            return self.last_pass(begun, x, inbox, epilogue)
        except BaseException as error:
            self.transports.group.connections.abandon(self.call.op, error)
            raise

    def _begin(self, x: Tensor, origin: int) -> tuple[Any, Any]:
        """The transport's ticket, and the result of the first pass."""
        transports, outgoing = self.transports, self._outgoing
        group, pending = transports.group, transports.pending
        if pending.exchanges:
            pending.end_old()
        # The header's flags tell every rank which slots of the heap any rank still needs.
        group.check_collective(self.call, origin, pending.slots)
        try:
            if transports.streams is not None:
                transports.streams.follow()
            if outgoing is None:
                return None, self.first_pass(x)
            transport, self._writer.x = transports.transport, x
            try:
                ticket = transport.start(self._route, outgoing)
            except Unavailable as reason:
                if not self.falls_back:
                    raise
                transports.fall_back(reason)
                ticket = transports.transport.start(self._route, outgoing)
            finally:
                if transport.several_in_flight:  # any other may go on writing until its `wait`
                    self._writer.x = None
            count_sent(self.rows_sent, self.bytes_sent, self.bytes_between_hosts)
            return ticket, self.first_pass(x)
        except Unavailable:  # raised on all ranks, so they are still in step
            raise
        except BaseException as error:
            group.connections.abandon(self.call.op, error)
            raise


class PendingExchange:
    """One run of an Exchange that has begun. It holds its rows and its plan until it is complete.

    A later exchange may complete it, to free its buffers. It then keeps the result for `end`.
    """

    def __init__(self, exchange: Exchange, arguments: tuple) -> None:
        self._transports, self._op = exchange.transports, exchange.call.op
        self._home = HomeStream(exchange.transports.group.device)
        self._in_flight: tuple[Exchange, tuple] | None = exchange, arguments
        self._result: Tensor | None = None

    def end(self) -> Tensor:
        """Not collective. The result, ready for the current stream; twice is harmless."""
        self._transports.pending.end(self)
        if (result := self._result) is None:  # the job has failed or is shut down, and this raises
            self._transports.group.connections.check(self._op)
            raise RuntimeError(f"{self._op} must end before its job does; call wait() earlier")
        return self._home.run(lambda: result)

    def complete(self) -> None:
        """Make the last pass, on the stream on which the exchange began, unless that is done."""
        if self._in_flight is None:
            return
        (exchange, arguments), group = self._in_flight, self._transports.group
        self.discard()
        current, group.op = group.op, self._op  # a wait that fails names `group.op`
        try:
            streams = self._transports.streams
            self._result = self._home.queue(lambda: exchange.end(*arguments), streams)
        finally:
            group.op = current

    def discard(self) -> None:
        """Let go of the rows and the buffers."""
        self._in_flight = None
