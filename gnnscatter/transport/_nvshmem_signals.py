"""Meetings of a graph group's streams, with a deadline, that the host never waits for."""

import select
import socket
import threading

import torch
from torch import Tensor

from ..control import Group
from ..control._links import NAP_SECONDS, name_ranks
from ..errors import RankFailure
from ..kernels.cuda._launch import WARP, bytes_at
from ._nvshmem_world import World, together


class Signals:
    """The host's side of the `meet` kernel. Making one is collective.

    The kernel reports in pinned host memory, which every later call looks at as it compares its
    header: this is the group's Board.
    """

    def __init__(self, group: Group, world: World) -> None:
        self._group, self._kernels, self._count = group, world.kernels, 0
        self.patience: float | None = None  # seconds, in place of the job's timeout
        size = 8 * (group.size + 1)
        self.address = world.allocate(size)
        with together(group):  # so nobody signals before all have zeroed
            bytes_at(self.address, size, group.device).zero_()
            torch.cuda.current_stream(group.device).synchronize()
            words = torch.zeros(2, group.size, dtype=torch.int64, device="cpu").pin_memory()
        self._gone, self._late = words.numpy()
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="gnnscatter-watch", daemon=True)
        self._watcher.start()

    def meet(self, delivered: Tensor | None) -> None:
        """Queue a meeting on the current stream. If it fails, `delivered` is filled with NaN."""
        group = self._group
        seconds = min(self.patience or group.links.timeout, 1e9)  # fits int64 as nanoseconds
        self._count += 1
        self._kernels.launch(
            "meet", WARP, WARP, self.address, group.rank, group.size, self._count,
            int(seconds * 1e9), self._gone.ctypes.data, self._late.ctypes.data,
            delivered, 0 if delivered is None else delivered.nbytes,
        )  # fmt: skip

    def late(self) -> list[int]:
        """The ranks that a meeting has given up on so far."""
        return [self._group.ranks[peer] for peer in self._late.nonzero()[0]]

    def all_equal(self, call: int, digest: int, origin: int, op: str) -> bool:
        self.check(op)
        mine = [call, digest, origin]
        return all(theirs == mine for theirs in self._group.share(mine))

    def check(self, op: str) -> None:
        if late := self.late():
            links = self._group.links
            how = f"within {links.timeout:g} s; if it is only slow, raise gs.init(timeout=...)"
            if self._gone.any():
                links._poll(0)
                links.check(op)  # it knows better who is to blame
                how = "before the job ended"
            links.fail(
                RankFailure(
                    f"the GPU of {name_ranks(late)} did not arrive at an exchange {how}. Noticed "
                    f"in {op}; results since that exchange are void"
                )
            )

    def stop(self) -> None:
        """End every wait on the device, now and later."""
        self._stop.set()
        self._watcher.join()

    def _watch(self) -> None:
        """End the device's wait for a dead peer, as the main thread may be stuck in `.item()`."""
        links = self._group.links
        while not self._stop.wait(NAP_SECONDS) and links.failure is None:
            for peer, rank in enumerate(self._group.ranks):
                if rank != links.rank and _hung_up(links._sockets.get(rank)):
                    self._gone[peer] = 1
        self._gone[:] = 1


def _hung_up(link: socket.socket | None) -> bool:
    """Reads nothing, since the messages are the main thread's."""
    if link is None or (file := link.fileno()) < 0:
        return True
    closing = select.poll()
    closing.register(file, select.POLLRDHUP)
    return bool(closing.poll(0))
