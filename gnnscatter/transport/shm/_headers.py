"""Comparing headers through shared memory within a host, and over sockets only between hosts.

This serves every transport, and has a file of its own, apart from the heap of the `shm` transport.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Sequence

from ..._control import Group, Rounds, memory_id, split_by_host, steps_among
from ._signals import FUTEX, HEADER, SLOT_BYTES, VERDICT, ShmSignals

_FOLDER = "/dev/shm"
_SETTING = "GNNSCATTER_HEADERS"


def shared_memory_id() -> str | None:
    """Not collective. Equal for ranks that see one /dev/shm; None if this one is not to use it."""
    if (choice := os.environ.get(_SETTING) or "auto") not in ("auto", "sockets"):
        raise ValueError(f'{_SETTING} must be "auto" or "sockets", but is {choice!r}; unset it')
    if choice == "auto" and sys.platform == "linux" and FUTEX and os.access(_FOLDER, os.W_OK):
        return memory_id()
    return None


class HostHeaders:
    """A group's `HeaderChannel` if any of its ranks share a host.

    On one host, every rank reads every other's header. On several, the first rank of each host
    does that, reduces with the other hosts' first ranks, and posts the verdict for its host.
    `memory` is None for a rank that is alone on its host.
    """

    def __init__(
        self, group: Group, hosts: list[list[int]], memory: mmap.mmap | None, spin: bool
    ) -> None:
        connections, leaders = group.connections, [local[0] for local in hosts]
        self._group, self._memory, self._one_host = group, memory, len(hosts) == 1
        self._between_hosts: Rounds | None = None
        if connections.rank in leaders:
            self._between_hosts = Rounds(connections, steps_among(leaders, connections.rank))
        self._signals: ShmSignals | None = None
        if memory is not None:
            local = next(local for local in hosts if connections.rank in local)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            self._words = memoryview(memory).cast("q")
            self._signals = ShmSignals(group, self._words, address, spin, local)

    def compare(self, call: int, digest: int, origin: int, flags: int, op: str) -> int:
        """Collective. See `HeaderChannel`."""
        signals = self._signals
        if signals is not None:
            if self._one_host:
                return signals.meet(HEADER, call, digest, origin, flags, True, op)
            if self._between_hosts is None:
                signals.post(HEADER, call, digest, origin, flags)
                return signals.meet(VERDICT, call, 0, 0, 0, False, op, first=1)
            flags = signals.meet(HEADER, call, digest, origin, flags, True, op)
        assert self._between_hosts is not None
        within = self._group.current_round()
        flags = self._between_hosts.reduce_headers(within, op, call, digest, origin, flags)
        if signals is not None:
            signals.post(VERDICT, call, flags=flags)
        return flags

    def close(self) -> None:
        """Not collective."""
        if self._memory is not None:
            self._signals = None
            self._words.release()
            self._memory.close()


def share_headers(group: Group, ids: Sequence[str | None], spin: bool) -> None:
    """Collective. Move the group's headers to shared memory, unless any rank fails to.

    `ids` has every rank's `shared_memory_id`. A host's file has a name only while its ranks open
    it, and is empty until then.
    """
    hosts, rank = split_by_host(group.ranks, ids), group.connections.rank
    if len(hosts) == group.size:
        return
    local = next(local for local in hosts if rank in local)
    path = f"{_FOLDER}/gnnscatter-{group.all_gather_json(secrets.token_hex(12))[0]}-{local[0]}"
    with contextlib.ExitStack() as cleanup:
        file, headers = None, None
        try:
            # A host's first rank makes the file; after a barrier, the others open it.
            for turn, create in (rank == local[0], os.O_CREAT | os.O_EXCL), (rank != local[0], 0):
                if turn and len(local) > 1:
                    with contextlib.suppress(OSError):
                        file = os.open(path, os.O_RDWR | create, 0o600)
                        cleanup.callback(os.close, file)
                group.all_gather_json(None)
        finally:
            with contextlib.suppress(OSError):  # every rank tries, in case the first has died
                os.unlink(path)
        if len(local) == 1:
            headers = HostHeaders(group, hosts, None, spin)
        elif file is not None:
            # A full /dev/shm, or Numba without a folder for its cache, leaves the sockets.
            with contextlib.suppress(OSError, ImportError, RuntimeError):
                os.posix_fallocate(file, 0, size := len(local) * SLOT_BYTES)  # or risk a SIGBUS
                headers = HostHeaders(group, hosts, mmap.mmap(file, size), spin)
        if all(group.all_gather_json(headers is not None)):
            group.host_headers = headers
        elif headers is not None:
            headers.close()
