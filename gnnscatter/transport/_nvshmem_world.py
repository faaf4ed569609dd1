"""NVSHMEM's host library, started for one graph group.

Each graph group is an NVSHMEM job of its own, with its own unique id, and a PE is a graph rank. So
allocations and barriers, which involve all PEs, never tie one replica to another.

We call `nvshmem.bindings`, which takes plain addresses. A collective call in it has no deadline, so
the hosts meet just before each one, and a rank that is dead by then is an exception, not a hang.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from ..control import Group
from ..control._links import NAP_SECONDS
from ..kernels.cuda._compile import RMA
from ..kernels.cuda._launch import Module
from . import _requirements
from ._interface import Unavailable

_BOOTSTRAPPED, _READY, _SHARING_WITHOUT_MPS = 1, 2, 3  # values of init_status()
_UNIQUE_ID_BYTES = 128
_HEAP_STEP = 512 << 20  # NVSHMEM takes device memory in such steps
_BARRIER_FOLDER = "/dev/shm"
# What a job that could not finalise left behind. The device may still be using it.
abandoned: list[object] = []


def refuse_together(group: Group, problem: str | None) -> None:
    """Collective. Raise Unavailable on all ranks if any has a problem."""
    for rank, found in zip(group.ranks, group.share(problem), strict=True):
        if found:
            raise Unavailable(
                f'the nvshmem backend cannot run on rank {rank}: {found}. Or use backend="torch".'
            )


@contextlib.contextmanager
def together(group: Group) -> Iterator[None]:
    """Collective. An error in the block, which must not communicate, is Unavailable to all."""
    problem = None
    try:
        yield
    except Exception as error:  # the libraries' own errors share no narrower base
        problem = str(error)[:2000] or repr(error)
    refuse_together(group, problem)


def lacks(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f'it needs a GPU, but the device is {device.type}; pass device="cuda"'
    return _requirements.lacks_nvshmem()


def bootstrap(group: Group, enter_device: Callable[[], object]) -> None:
    """Collective. Start the library, which `lacks_nvshmem` has loaded, from a unique id.

    `enter_device` makes the rank's CUDA context current on the calling thread.
    """
    from nvshmem import bindings

    unique_id, attributes, status = bindings.uniqueid(), bindings.InitAttr(), bindings.init_status()
    ctypes.memset(unique_id.ptr, 0, _UNIQUE_ID_BYTES)
    with together(group):
        if abandoned or status == _BOOTSTRAPPED:
            raise RuntimeError("an earlier job in this process failed in NVSHMEM; start a new one")
        # Starting it again would only count a reference, and ignore our ranks.
        if status and (bindings.my_pe(), bindings.n_pes()) != (group.rank, group.size):
            raise RuntimeError(
                f"another library has started NVSHMEM on {bindings.n_pes()} ranks that are not "
                f"this graph group's {group.size}; set graph_parallel to match"
            )
        for unused in ("NCCL", "NVLS"):  # they serve its collectives, and cost memory and time
            os.environ.setdefault(f"NVSHMEM_DISABLE_{unused}", "1")
        if group.rank == 0 and not status:
            bindings.get_uniqueid(unique_id.ptr)
    first = group.share(ctypes.string_at(unique_id.ptr, _UNIQUE_ID_BYTES).hex())[0]
    ctypes.memmove(unique_id.ptr, bytes.fromhex(first), _UNIQUE_ID_BYTES)
    outcome: list[str | None] = []

    def start() -> None:
        try:
            enter_device()
            bindings.set_attr_uniqueid_args(group.rank, group.size, unique_id.ptr, attributes.ptr)
            bindings.hostlib_init_attr(bindings.Flags.INIT_WITH_UNIQUEID, attributes.ptr)
            # It returns as if all were well, and the next call would end the process.
            if bindings.init_status() < _READY:
                raise RuntimeError("the ranks found each other, but the GPU set-up failed")
            outcome.append(None)
        except Exception as error:
            outcome.append(f"NVSHMEM did not start ({error}); NVSHMEM_DEBUG=INFO shows why")

    # On a thread, since the call blocks for ever if another rank's fails or dies.
    thread = threading.Thread(target=start, name="gnnscatter-nvshmem-init", daemon=True)
    abandoned.append(thread)
    thread.start()

    def missing() -> list[int]:
        hopeless = any(any(group.links._mail[peer, group.name]) for peer in group.peers)
        return [] if outcome or hopeless else group.peers or group.ranks

    group.links.wait("starting NVSHMEM", missing, lambda: thread.join(NAP_SECONDS), False)
    refuse_together(group, outcome[0] if outcome else None)
    abandoned.remove(thread)


class World:
    """The started library, with the kernels of rma.cu registered. All methods are collective."""

    def __init__(self, group: Group) -> None:
        self._group, device = group, group.device
        refuse_together(group, lacks(device))
        from nvshmem import bindings

        self._library: Any = bindings
        with together(group):
            self.kernels = Module(RMA, device)
        card = [socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)]
        cards = group.share(card)
        self._sharers, self._largest = cards.count(card), 0
        shares_first = [each for each in cards if each[0] == card[0] and cards.count(each) > 1]
        self._claim: int | None = None
        try:
            with together(group):
                if shares_first and cards.index(shares_first[0]) == group.rank:
                    self._claim_barriers()
            self._check_room(0)
            bootstrap(group, self._enter_device)
            abandoned.append(self)  # until `finalize`
            with together(group):
                if status := bindings.cumodule_init(self.kernels.handle):
                    raise RuntimeError(f"NVSHMEM rejects our kernels with status {status}")
        except BaseException:
            self.release_claim()
            raise
        #: Whether kernels may wait for signals. Without MPS, PEs on one GPU never run at once.
        self.signals = _SHARING_WITHOUT_MPS not in group.share(bindings.init_status())

    def allocate(self, size: int) -> int:
        """Symmetric memory, not zeroed. `size` must be positive and the same on all ranks."""
        if size > self._largest:  # the heap never shrinks
            self._check_room(size)
        address = self._library.malloc(size)
        if not all(self._group.share(bool(address))):
            self._too_large(size)
        self._largest = max(self._largest, size)
        return address

    def free(self, address: int) -> None:
        """This rank's streams must have finished with the memory."""
        self._group.share(None)
        self._library.free(address)

    def barrier(self) -> None:
        """On the current stream. It completes this PE's puts."""
        self._group.share(None)
        stream = torch.cuda.current_stream(self._group.device)
        self._library.barrier_all_on_stream(stream.cuda_stream)

    def mapped(self, address: int, rank: int) -> int:
        """Not collective. Where this device reaches a rank's copy of `address`; 0 if it can't."""
        return address if rank == self._group.rank else self._library.ptr(address, rank)

    def finalize(self, addresses: list[int]) -> None:
        """All ranks have agreed to call this, and their streams are idle."""
        self._library.cumodule_finalize(self.kernels.handle)
        for address in addresses:
            self._library.free(address)
        self._library.hostlib_finalize()
        abandoned.remove(self)

    def release_claim(self) -> None:
        """Not collective."""
        if self._claim is not None:
            fcntl.flock(self._claim, fcntl.LOCK_UN)  # a forked child may hold it open too
            os.close(self._claim)
            self._claim = None

    def _enter_device(self) -> None:
        torch.cuda.set_device(self._group.device)
        torch.cuda.synchronize(self._group.device)

    def _claim_barriers(self) -> None:
        """Without MPS, NVSHMEM's barrier is a file of a fixed name, which two jobs corrupt."""
        if "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ:
            return
        self._claim = os.open(_BARRIER_FOLDER, os.O_RDONLY)
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                "without MPS, only one graph group on a host may have ranks that share a GPU, and "
                "another one does; give each rank a GPU, or start MPS"
            ) from None

    def _check_room(self, size: int) -> None:
        """Running out of memory inside NVSHMEM can leave the other ranks waiting."""
        device, needed = self._group.device, self._sharers * (size + _HEAP_STEP)
        if torch.cuda.mem_get_info(device)[0] < needed:
            torch.cuda.empty_cache()
        self._group.share(None)  # ranks on one card free memory for each other
        if not all(self._group.share(torch.cuda.mem_get_info(device)[0] >= needed)):
            self._too_large(size)

    def _too_large(self, size: int) -> NoReturn:
        raise Unavailable(
            f"the nvshmem backend cannot allocate {size / 2**20:.1f} MiB of symmetric memory on "
            f"every rank, beside {_HEAP_STEP >> 20} MiB for NVSHMEM's own use. Free some GPU "
            "memory, use more ranks or narrower rows, or raise NVSHMEM_SYMMETRIC_SIZE if you have "
            'set it. Or use backend="torch".'
        )
