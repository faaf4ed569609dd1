"""Choosing a graph group's transport."""

import logging
import warnings

from .._control import Group
from ._interface import Transport, Unavailable
from ._kernel_choice import choose_kernels
from ._pending import PendingExchanges
from ._registry import REGISTERED
from ._streams import StreamOrder
from ._torch import TorchTransport

_log = logging.getLogger("gnnscatter.backend")


class TransportSelector:
    """Holds the transport. With `auto`, it moves to `torch` when a faster one cannot serve."""

    transport: Transport

    def __init__(self, group: Group, backend: str, one_host: bool, spin: bool) -> None:
        self.group, self._auto = group, backend == "auto"
        self._retired: list[Transport] = []
        self.backend, self.transport = "torch", TorchTransport(group)
        self.streams: StreamOrder | None = None
        in_cuda = False
        if group.device.type == "cuda":
            in_cuda = choose_kernels(group, backend)
            self.streams = StreamOrder(group.device)
        self.pending = pending = PendingExchanges(group, self.streams)
        if backend in REGISTERED:
            self.backend, self.transport = backend, REGISTERED[backend](group)
            if not isinstance(self.transport, Transport):
                raise TypeError(
                    f"the factory of the backend {backend!r} must return a gs.transport.Transport, "
                    f"but returned a {type(self.transport).__name__}; make its class a subclass"
                )
        elif backend == "nvshmem" or (self._auto and in_cuda):
            from .nvshmem import nvshmem_transport

            try:
                self.transport = nvshmem_transport(group, pending, one_host)
                self.backend = "nvshmem"
            except Unavailable as reason:
                self.fall_back(reason)
        elif backend in ("shm", "shm+torch") or (self._auto and group.device.type == "cpu"):
            from .shm import ShmAndTorchTransport, ShmTransport

            both = backend == "shm+torch" or (self._auto and group.hosts.has_two_levels)
            name, kind = ("shm+torch", ShmAndTorchTransport) if both else ("shm", ShmTransport)
            try:
                self.backend, self.transport = name, kind(group, pending, spin)
            except Unavailable as reason:
                self.fall_back(reason, expected=not (one_host or both))
        _log.info(
            "rank %d on %s moves rows by %s, and headers by %s",
            group.connections.rank,
            group.device,
            self.backend,
            "sockets" if group.host_headers is None else "shared memory within a host",
        )

    def close(self) -> None:
        try:
            for transport in (self.transport, *self._retired):
                transport.close()
        finally:  # only now has a device stopped reading their rows
            self.pending.discard_all()

    def fall_back(self, reason: Unavailable, expected: bool = False) -> None:
        """Collective. Go on with `torch` under `auto`, and otherwise raise `reason`."""
        if not self._auto:
            raise reason
        self.pending.end_all()
        self._retired.append(self.transport)  # it is closed when the job ends
        self.backend, self.transport = "torch", TorchTransport(self.group)
        _log.info("rank %d falls back to torch because %s", self.group.connections.rank, reason)
        if not expected and self.group.rank == 0:
            warnings.warn(f'gnnscatter uses backend="torch" because {reason}', stacklevel=2)
