"""The transport on torch.distributed, which touches only the peers that it has rows for."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels import kernels_for
from ._interface import Outgoing, Route, Transport

_TAG = 0x6774  # apart from gs.comm.send's, and from the user's own sends on the process group


class TorchTransport(Transport):
    """A send and a receive per peer on gloo; on NCCL an all-to-all, where an empty part is free.

    Several instances on one group may have an exchange in flight each. All ranks start them in the
    same order, and each waits for them in any order, or never.
    """

    _finish: Callable[[], Tensor]

    def start(self, route: Route, outgoing: Outgoing) -> None:
        dtype, shape, write = outgoing
        device = self.group.device
        outbox = kernels_for(device).empty((route.outbox_rows, *shape), dtype, device)
        inbox = kernels_for(device).empty((route.inbox_rows, *shape), dtype, device)
        write(outbox, 0)
        start = self._all_to_all if self.group.uses_nccl(device) else self._pairwise
        self._finish = start(route, inbox, outbox, dtype.itemsize * math.prod(shape))

    def wait(self) -> Tensor:
        finish = self._finish
        del self._finish
        return finish()

    def _all_to_all(
        self, route: Route, inbox: Tensor, outbox: Tensor, row_bytes: int
    ) -> Callable[[], Tensor]:
        group = self.group
        work = dist.all_to_all_single(
            _bytes(inbox),
            _bytes(outbox),
            [rows * row_bytes for rows in route.receives],
            [rows * row_bytes for rows in route.sends],
            group.process_group,
            async_op=True,
        )
        held = inbox, outbox

        def finish() -> Tensor:
            group.finish(work, group.device)
            return held[0]

        return finish

    def _pairwise(
        self, route: Route, inbox: Tensor, outbox: Tensor, row_bytes: int
    ) -> Callable[[], Tensor]:
        """gloo pairs the transfers of two ranks in the order of posting, so one tag is enough."""
        group, op = self.group, self.group.op
        if not (row_bytes and route.inbox_rows + route.outbox_rows):
            return lambda: inbox
        staged = not inbox.is_cpu  # gloo sends host memory only
        landing = torch.empty_like(inbox, device="cpu") if staged else inbox
        works: list[tuple[int, Any]] = []
        for post, rows, counts in (
            (group.process_group.recv, landing, route.receives),
            (group.process_group.send, outbox.cpu(), route.sends),
        ):
            data, at = _bytes(rows), 0
            for peer, count in enumerate(counts):
                if count:
                    part, at = data[at : at + count * row_bytes], at + count * row_bytes
                    try:
                        works.append((group.ranks[peer], post([part], peer, _TAG)))
                    except RuntimeError as error:
                        group.waiter.add(works)
                        group.connections.explain(op, error, [group.ranks[peer]])
        batch = group.waiter.add(works)

        def finish() -> Tensor:
            group.waiter.wait(batch, op)
            return inbox.copy_(landing) if staged else inbox

        return finish


def _bytes(rows: Tensor) -> Tensor:
    """The backends know fewer dtypes than we do."""
    return rows.view(-1).view(torch.uint8)
