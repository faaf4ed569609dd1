"""The transport on torch.distributed: one all-to-all per exchange, on gloo or NCCL."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels import kernels_for
from ._interface import Outgoing, Route, Transport


class TorchTransport(Transport):
    _flight: tuple[Any, Tensor, Tensor]

    def start(self, route: Route, outgoing: Outgoing) -> None:
        dtype, shape, write = outgoing
        device = self.group.device
        outbox = kernels_for(device).empty((route.outbox_rows, *shape), dtype, device)
        inbox = kernels_for(device).empty((route.inbox_rows, *shape), dtype, device)
        write(outbox, 0)
        size = dtype.itemsize * torch.Size(shape).numel()
        work = dist.all_to_all_single(  # as bytes: the backends know fewer dtypes than we do
            inbox.view(-1).view(torch.uint8),
            outbox.view(-1).view(torch.uint8),
            [rows * size for rows in route.receives],
            [rows * size for rows in route.sends],
            self.group.process_group,
            async_op=True,
        )
        self._flight = work, inbox, outbox

    def wait(self) -> Tensor:
        work, inbox, _outbox = self._flight
        del self._flight
        self.group.finish(work, inbox.device)
        return inbox
