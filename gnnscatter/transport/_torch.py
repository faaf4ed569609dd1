"""The transport on torch.distributed, which touches only the peers that it has rows for."""

from collections.abc import Callable

from torch import Tensor

from .._kernels import kernels_for
from ._interface import Outgoing, Route, Transport


class TorchTransport(Transport):
    """One `Group.start_all_to_all` per exchange, on gloo or NCCL.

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
        self._finish = self.group.start_all_to_all(inbox, outbox, route.sends, route.receives)

    def wait(self) -> Tensor:
        finish = self._finish
        del self._finish
        return finish()
