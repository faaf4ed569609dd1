"""Running a Relayed stage: up to three ordinary exchanges, one after the other.

Each hop compares a header of its own, so a rank that dies or stalls between two of them is found as
in any other call. A transport may reuse an inbox for the next hop, so each is copied out first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._control import Header
from .._kernels import Combine, Like, kernels_for
from ..transport import Outgoing, Route, TransportSelector, Unavailable
from ._exchange import Exchange, PendingExchange
from ._outbox import outgoing_of
from ._prepared import prepare_exchange
from ._stages import PLAIN, Epilogue, Relayed


class _Held(NamedTuple):
    """What a rank has before a hop, in place of an ordinary exchange's `x`."""

    x: Tensor
    inbox: Any = None  # of the hop before
    begun: Any = None  # the result of the first pass, once that is made


class _Hop(Exchange):
    """Its result is the next hop's `_Held`, unless it is given a way to `finish`."""

    def __init__(
        self,
        transports: TransportSelector,
        call: Header,
        route: Route,
        outgoing: Outgoing | None,
        meanwhile: Callable[[Tensor], Any] | None = None,
        finish: Callable[[Any, _Held, Tensor, Epilogue], Tensor] | None = None,
    ) -> None:
        super().__init__(transports, call, route, outgoing)
        self._meanwhile, self._finish = meanwhile, finish

    def first_pass(self, held: Any) -> Any:
        return held.begun if self._meanwhile is None else self._meanwhile(held.x)

    def last_pass(self, begun: Any, held: Any, inbox: Any, epilogue: Epilogue) -> Any:
        if self._finish is not None:
            return self._finish(begun, held, inbox, epilogue)
        kept = kernels_for(inbox.device).empty(inbox.shape, inbox.dtype, inbox.device)
        return _Held(held.x, kept.copy_(inbox), begun)


class RelayedExchange:
    """Used as an Exchange is. The own entries are summed while rows cross the network."""

    def __init__(
        self, transports: TransportSelector, call: Header, stage: Relayed, x: Like, combine: Combine
    ) -> None:
        (collect, crossing, hand_on), device = stage, transports.group.device
        kernels, row_shape = kernels_for(device), x.shape[1:]
        self._connections, self._op = transports.group.connections, call.op
        handed = 0 if hand_on is None else hand_on.route.inbox_rows
        local = prepare_exchange(transports, call, crossing, x, combine, handed)  # for its passes

        def finish(begun: Any, held: _Held, inbox: Tensor, epilogue: Epilogue) -> Tensor:
            return local.last_pass(begun, held.x, inbox, epilogue)

        self._hops: list[_Hop] = []
        if collect is not None:
            outgoing = outgoing_of(kernels, collect, x, combine, lambda held: (held.x,))
            self._hops.append(_Hop(transports, call, collect.route, outgoing))
        into = collect.into if collect is not None and collect.into.csr.entries else None
        outgoing = outgoing_of(
            kernels, crossing, x, combine, lambda held: held[: 1 + bool(into)], into
        )
        passes = local.first_pass, finish if hand_on is None else None
        self._hops.append(_Hop(transports, call, crossing.route, outgoing, *passes))
        if hand_on is None:
            return
        assert outgoing is not None
        arrived = Like((crossing.route.inbox_rows, *row_shape), outgoing.dtype)
        new_inbox = kernels.prepare_empty(
            Like((len(hand_on.slots), *row_shape), arrived.dtype), device
        )
        join = kernels.prepare_gather(hand_on.slots, arrived)

        def join_and_finish(begun: Any, held: _Held, inbox: Tensor, epilogue: Epilogue) -> Tensor:
            join(whole := new_inbox(), held.inbox, inbox)
            return finish(begun, held, whole, epilogue)

        outgoing = outgoing_of(kernels, hand_on, arrived, combine, lambda held: (held.inbox,))
        self._hops.append(_Hop(transports, call, hand_on.route, outgoing, None, join_and_finish))

    def run(self, x: Tensor, epilogue: Epilogue = PLAIN, origin: int = 0) -> Tensor:
        """Collective."""
        return self._through(self._hops[-1].run, x, epilogue, origin)

    def begin(self, x: Tensor, epilogue: Epilogue = PLAIN, origin: int = 0) -> PendingExchange:
        """Collective. Only the last hop stays in flight: a peer must not depend on our `end`."""
        return self._through(self._hops[-1].begin, x, epilogue, origin)

    def _through(self, last: Callable, x: Tensor, epilogue: Epilogue, origin: int) -> Any:
        first, *between = self._hops[:-1]
        held: Any = first.run(_Held(x), PLAIN, origin)  # type: ignore[arg-type]
        try:
            for hop in between:
                held = hop.run(held, PLAIN, origin)
            return last(held, epilogue, origin)
        except Unavailable:  # raised on all ranks, so they are still in step
            raise
        except BaseException as error:
            self._connections.abandon(self._op, error)
            raise
