"""The forms that one direction of a distributed linear map takes."""

from typing import NamedTuple

from torch import Tensor

from .._kernels import Combine, Sparse
from ..transport import Route


class Epilogue(NamedTuple):
    """How a Sum stage combines, and what it folds into its last pass.

    With `widen`, the result has the accumulator's type, and so its gradient travels in that type.
    """

    combine: Combine = "sum"
    divisor: Tensor | None = None
    bias: Tensor | None = None
    widen: bool = False


PLAIN, WIDENED = Epilogue(), Epilogue(widen=True)


class Copy(NamedTuple):
    """A stage that copies rows: the outbox is `x[served]`, and `y = cat([x, inbox])[slots]`."""

    route: Route
    served: Tensor
    slots: Tensor


class Sum(NamedTuple):
    """A stage that reduces rows: the outbox is `send @ x`, and `y = own @ x + remote @ inbox`."""

    route: Route
    send: Sparse
    own: Sparse
    remote: Sparse


class Mixed(NamedTuple):
    """A Sum of halves. Outbox rows that copy a row of `x` travel as halves, and sums as float32.

    The route counts rows of halves, of which a sum takes two. `copies` reads the inbox as halves,
    and `sums` reads it as float32.
    """

    route: Route
    send: Sparse
    own: Sparse
    copies: Sparse
    sums: Sparse


Stage = Copy | Sum | Mixed


class Collect(NamedTuple):
    """A hop that sends `send @ x`. The next hop's outbox then takes in `into @ inbox`."""

    route: Route
    send: Sparse
    into: Sparse


class Relayed(NamedTuple):
    """A stage in two or three hops, of which only `crossing` uses the network.

    Before it, a host's ranks `collect` their partial sums for a row in one of them. After it, they
    `hand_on` rows to each other: that is a gather from the inbox, and the last pass of `crossing`
    reads its result as the inbox. A hop is None on all ranks or on none.
    """

    collect: Collect | None
    crossing: Stage
    hand_on: Copy | None
