"""The exchanges of a plan's stages, with their kernels' arguments worked out once."""

from typing import Any

from torch import Tensor

from .._control import Header
from .._kernels import ACCUMULATOR, Combine, Launch, Like, kernels_for
from ..transport import TransportSelector
from ._exchange import Exchange
from ._outbox import as_float32, outgoing_of
from ._stages import Copy, Epilogue, Mixed, Stage, Sum

_ENTRIES_PER_PASS = 4096  # what one more kernel call costs


def prepare_exchange(
    transports: TransportSelector,
    call: Header,
    stage: Stage,
    x: Like,
    combine: Combine,
    handed: int = 0,
) -> Exchange:
    """The inbox that the last pass reads may have `handed` more rows than the route brings."""
    if isinstance(stage, Copy):
        return PreparedCopy(transports, call, stage, x)
    return PreparedSum(transports, call, stage, x, combine, handed)


class PreparedExchange(Exchange):
    """The exchange of one stage for rows like `x`, with a result like `y`."""

    def __init__(
        self,
        transports: TransportSelector,
        call: Header,
        stage: Stage,
        x: Like,
        y: Like,
        combine: Combine,
    ) -> None:
        device = transports.group.device
        self.kernels = kernels_for(device)
        super().__init__(
            transports, call, stage.route, outgoing_of(self.kernels, stage, x, combine)
        )
        self.new_result = self.kernels.prepare_empty(y, device)


class PreparedCopy(PreparedExchange):
    """A gather: one kernel picks each row of the result from `x` or from the inbox."""

    def __init__(self, transports: TransportSelector, call: Header, stage: Copy, x: Like) -> None:
        y = Like((stage.slots.shape[0], *x.shape[1:]), x.dtype)
        super().__init__(transports, call, stage, x, y, "sum")
        self._gather = self.kernels.prepare_gather(stage.slots, x)

    def first_pass(self, x: Tensor) -> Tensor:
        return self.new_result()

    def last_pass(self, y: Any, x: Tensor, inbox: Tensor | None, epilogue: Epilogue) -> Tensor:
        self._gather(y, x, inbox)
        return y.to(ACCUMULATOR[y.dtype]) if epilogue.widen else y


class PreparedSum(PreparedExchange):
    """Reduces own and remote entries in one pass, or the own ones while the rows travel.

    Both ways add a row's own entries first and its remote ones after, so their bits are equal.
    """

    def __init__(
        self,
        transports: TransportSelector,
        call: Header,
        stage: Sum | Mixed,
        x: Like,
        combine: Combine,
        handed: int,
    ) -> None:
        row_shape, total = x.shape[1:], ACCUMULATOR[x.dtype]
        inbox_rows = stage.route.inbox_rows + handed
        y = Like((stage.own.csr.rows, *row_shape), x.dtype)
        super().__init__(transports, call, stage, x, y, combine)
        # The matrices that read the inbox, each with the type that it reads it as.
        if not inbox_rows or 0 in row_shape:
            remote, worth_two = [], False
        elif isinstance(stage, Mixed):
            both = (stage.copies, x.dtype), (stage.sums, total)
            remote = [(matrix, dtype) for matrix, dtype in both if matrix.csr.entries]
            worth_two = stage.copies.csr.entries > 0  # only a kernel's first term may be halves
        else:
            # With many remote entries two passes pay anyway: each reads from half as much memory,
            # and the first fills the time in which a slower rank finishes its outbox.
            many = stage.remote.csr.entries > 2 * stage.own.csr.rows + _ENTRIES_PER_PASS
            remote, worth_two = [(stage.remote, total)], many and total is x.dtype
        matrices, prepare = [matrix for matrix, _ in remote], self.kernels.prepare_reduce
        self._has_remote, mixed = bool(remote), isinstance(stage, Mixed)
        # Only in a Mixed stage: for each of those matrices, whether it reads float32 rows.
        self._reads_wide = [dtype is total for _, dtype in remote if mixed]
        self._sum_own: Launch | None = None
        self._new_partial = None
        if remote and combine == "sum" and (worth_two or transports.transport.overlaps):
            partial, (_, lead) = Like(y.shape, total), remote[0]
            if total is not x.dtype:
                self._new_partial = self.kernels.prepare_empty(partial, transports.group.device)
            if mixed and lead is total:
                inbox_rows //= 2
            self._sum_own = prepare(partial, [stage.own], x)
            self._reduce = prepare(y, matrices, Like((inbox_rows, *row_shape), lead))
        else:
            self._reduce = prepare(y, [stage.own, *matrices], x, combine)

    def first_pass(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result's memory, and the own entries' sums if they have a pass to themselves."""
        y = self.new_result()
        if self._sum_own is None:
            return y, None
        partial = y if self._new_partial is None else self._new_partial()
        self._sum_own(partial, x)
        return y, partial

    def last_pass(self, begun: Any, x: Tensor, inbox: Tensor | None, epilogue: Epilogue) -> Tensor:
        (y, partial), (_, divisor, bias, widen) = begun, epilogue
        remote, more = inbox if self._has_remote else None, None
        if self._reads_wide and inbox is not None:
            views = [as_float32(inbox) if wide else inbox for wide in self._reads_wide]
            remote, more = views[0], views[1] if len(views) > 1 else None
        if partial is None:
            self._reduce(y, x, remote, None, divisor, bias)
        else:
            self._reduce(y, remote, more, partial, divisor, bias)
        return y.to(ACCUMULATOR[y.dtype]) if widen else y
