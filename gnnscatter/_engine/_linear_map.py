"""Distributed linear maps. Gather, scatter and aggregation are all one formula:

    y = local(x, inbox),   inbox = exchange(outbox(x))

and the transpose of such a map is another, on the reversed route.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from .._control import header
from .._job import Job
from .._kernels import Like, is_plain, kernels_for
from ._exchange import Exchange
from ._hops import RelayedExchange
from ._prepared import prepare_exchange
from ._stages import PLAIN, Epilogue, Relayed, Stage

_MOST_PREPARED = 64  # per operator


class LinearMap(abc.ABC):
    """A map and its transpose.

    `number` is the number of the call that built it. It is the same on all ranks, and is in every
    header, so that ranks that pass different plans get an error.
    """

    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number = job, number
        # Preparing is not collective, so it does no harm if the ranks' caches differ.
        self._exchanges: dict[tuple, Exchange | RelayedExchange] = {}
        self._prepared_for = job.transports.transport

    @abc.abstractmethod
    def stage(self, transposed: bool, dtype: torch.dtype) -> Stage | Relayed:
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
        exchange = self._exchange(op, x, transposed, epilogue, grad)
        return exchange.run(x if is_plain(x) else _packed(x), epilogue, origin)

    def begin(
        self,
        op: str,
        x: Tensor,
        transposed: bool,
        epilogue: Epilogue = PLAIN,
        origin: int = 0,
        grad: bool = False,
    ) -> Callable[[], Tensor]:
        """Collective. Send this rank's rows; the function returned gives the result.

        Autograd sees none of this. `origin` and `grad`, whether the caller will give the result a
        derivative, only go into the header. This makes a `check_collective` for each hop.
        """
        exchange = self._exchange(op, x, transposed, epilogue, grad)
        return exchange.begin(x if is_plain(x) else _packed(x), epilogue, origin).end

    def _exchange(
        self, op: str, x: Tensor, transposed: bool, epilogue: Epilogue, grad: bool
    ) -> Exchange | RelayedExchange:
        """The exchange for calls like this one, prepared at the first of them."""
        combine, divisor, _, _ = epilogue
        key = op, transposed, x.dtype, x.shape, grad, combine, divisor is None
        transports = self.job.transports
        if self._prepared_for is not transports.transport:  # it decides the number of passes
            self._prepared_for = transports.transport
            self._exchanges.clear()
        if (exchange := self._exchanges.get(key)) is not None:
            return exchange
        if transports.streams is not None:  # preparing reads what earlier calls have built
            transports.streams.follow()
        like, reduce = Like(tuple(x.shape), x.dtype), combine if divisor is None else "mean"
        call = header(
            op,
            plan=self.number,
            reduce=reduce,
            dtype=x.dtype,
            row_shape=like.shape[1:],
            requires_grad=grad,
        )
        stage = self.stage(transposed, x.dtype)
        if not isinstance(stage, Relayed):
            exchange = prepare_exchange(transports, call, stage, like, combine)
        elif 0 in like.shape[1:] or not (stage.collect or stage.hand_on):  # nothing to relay
            exchange = prepare_exchange(transports, call, stage.crossing, like, combine)
        else:
            exchange = RelayedExchange(transports, call, stage, like, combine)
        if len(self._exchanges) >= _MOST_PREPARED:
            del self._exchanges[next(iter(self._exchanges))]
        self._exchanges[key] = exchange
        return exchange


def _packed(x: Tensor) -> Tensor:
    return kernels_for(x.device).empty(x.shape, x.dtype, x.device).copy_(x.detach())
