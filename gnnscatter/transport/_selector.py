"""Choosing a graph group's transport, and running exchanges on it."""

import math
import warnings

from .._control import Group, count_sent
from ._interface import Outgoing, Route, Transport, Unavailable
from ._registry import REGISTERED
from ._requirements import lacks_kernels
from ._streams import StreamOrder
from ._torch import TorchTransport


class TransportSelector:
    """Holds the transport. With `auto`, it moves to `torch` when a faster one cannot serve."""

    transport: Transport

    def __init__(self, group: Group, backend: str, one_host: bool, spin: bool) -> None:
        self.group, self._auto = group, backend == "auto"
        self._retired: list[Transport] = []
        self.backend, self.transport = "torch", TorchTransport(group)
        if group.device.type == "cuda":
            _require_kernels(group)
        self.streams = StreamOrder(group.device)
        if backend in REGISTERED:
            self.backend, self.transport = backend, REGISTERED[backend](group)
        elif backend == "nvshmem" or (self._auto and group.device.type == "cuda"):
            from .nvshmem import nvshmem_transport

            try:
                self.backend, self.transport = "nvshmem", nvshmem_transport(group, one_host)
            except Unavailable as reason:
                self._fall_back(reason, expected=False)
        elif backend == "shm" or (self._auto and group.device.type == "cpu"):
            from .shm import ShmTransport

            try:
                self.backend, self.transport = "shm", ShmTransport(group, spin)
            except Unavailable as reason:
                self._fall_back(reason, expected=not one_host)

    def start(self, route: Route, outgoing: Outgoing) -> None:
        try:
            self.transport.start(route, outgoing)
        except Unavailable as reason:
            self._fall_back(reason, expected=False)
            self.transport.start(route, outgoing)
        size = outgoing.dtype.itemsize * math.prod(outgoing.row_shape)
        count_sent(route._rows_sent, route.outbox_rows * size)

    def close(self) -> None:
        for transport in (self.transport, *self._retired):
            transport.close()

    def _fall_back(self, reason: Unavailable, expected: bool) -> None:
        if not self._auto:
            raise reason
        self._retired.append(self.transport)  # its signals go on carrying the headers
        self.backend, self.transport = "torch", TorchTransport(self.group)
        if not expected and self.group.rank == 0:
            warnings.warn(f'gnnscatter uses backend="torch" because {reason}', stacklevel=2)


def _require_kernels(group: Group) -> None:
    """Collective. Every transport runs our local kernels, so there is nothing to fall back to."""
    if problem := next(filter(None, group.all_gather_json(lacks_kernels())), None):
        raise Unavailable(
            f'gnnscatter cannot run on a GPU: {problem}. Or pass device="cpu" to gs.init.'
        )
