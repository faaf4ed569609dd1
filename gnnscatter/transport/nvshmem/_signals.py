"""Barriers between a graph group's streams, with a deadline, that the host never waits for."""

import threading

import torch
from torch import Tensor

from ..._control import NAP_SECONDS, Group, name_ranks
from ..._kernels.cuda import WARP, bytes_at
from ...errors import CollectiveMismatch, RankFailure
from ._start import together
from ._world import World

_TAGS, _LATE, _IN_ANOTHER_EXCHANGE = 1 << 16, 1, 2  # as in rma.cu


class NvshmemSignals:
    """The host's side of the `meet` kernel. Making one is collective.

    The kernel reports in pinned host memory, which every later call on the group looks at before
    it compares its header.
    """

    def __init__(self, group: Group, world: World) -> None:
        self._group, self._kernels = group, world.kernels
        self._ops: dict[int, str] = {}  # by tag
        self.patience: float | None = None  # seconds, in place of the job's timeout
        size = 8 * (2 + 2 * group.size)  # of the struct `Cells` in rma.cu
        self.address = world.allocate(size)
        self.failed = self.address + 8  # of the word that is set once a barrier has failed
        with together(group):  # so nobody signals before all have zeroed
            bytes_at(self.address, size, group.device).zero_()
            torch.cuda.current_stream(group.device).synchronize()
            words = torch.zeros(group.size, 3, dtype=torch.int64, device="cpu").pin_memory()
        self._reports = words.data_ptr()
        self._gone, self._trouble, self._busy = words.numpy().T
        world.watchdog.on_device = self._current_barrier
        group.before_check = self.check
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="gnnscatter-watch", daemon=True)
        self._watcher.start()

    def meet(self, delivered: Tensor | None, puts: Tensor | None) -> None:
        """Collective. Queue `puts` and a barrier; if that fails, `delivered` is filled with NaN."""
        group = self._group
        seconds = min(self.patience or group.connections.timeout, 1e9)  # fits int64 as nanoseconds
        # The hosts compare no headers when CUDA graphs are replayed, so the devices compare tags.
        kind = 2 * torch.cuda.is_current_stream_capturing() + (delivered is None)
        self._ops[tag := (4 * group.calls + kind) % _TAGS] = group.op
        self._kernels.launch(
            "meet", WARP, WARP, self.address, group.rank, group.size, tag, int(seconds * 1e9),
            self._reports, puts, 0 if puts is None else puts.shape[0],
            delivered, 0 if delivered is None else delivered.nbytes,
        )  # fmt: skip

    def late(self) -> list[int]:
        """Not collective. The ranks that a barrier has given up on so far."""
        return self._ranks_with(_LATE)

    def check(self, op: str) -> None:
        """Not collective. End the job if the device has reported a failed barrier."""
        if not self._trouble.any():
            return
        connections, void = (
            self._group.connections,
            f"Noticed in {op}; results since that exchange are void",
        )
        if others := self._ranks_with(_IN_ANOTHER_EXCHANGE):
            connections.fail(
                CollectiveMismatch(
                    f"the GPU of {name_ranks(others)} was in another exchange than that of rank "
                    f"{connections.rank}. All ranks must capture and replay the same CUDA graphs "
                    f"in the same order. {void}"
                )
            )
        how = f"within {connections.timeout:g} s; if it is only slow, raise gs.init(timeout=...)"
        if self._gone.any():
            connections.poll()
            connections.check(op)  # it knows better who is to blame
            how = "before the job ended"
        late = name_ranks(self.late())
        connections.fail(
            RankFailure(f"the GPU of {late} did not arrive at an exchange {how}. {void}")
        )

    def stop(self) -> None:
        """Not collective. End every wait on the device, now and later."""
        self._group.before_check = None
        self._stop.set()
        self._watcher.join()

    def _ranks_with(self, trouble: int) -> list[int]:
        return [self._group.ranks[peer] for peer in (self._trouble == trouble).nonzero()[0]]

    def _current_barrier(self) -> tuple[int, str] | None:
        """The one that the device is in. Only NVSHMEM's wait for the network can outlast it."""
        if signal := int(self._busy[self._group.rank]):
            return signal, f"a transfer over the network in {self._ops[signal % _TAGS]}"
        return None

    def _watch(self) -> None:
        """End the device's wait for a dead peer, as the main thread may be stuck in `.item()`."""
        connections = self._group.connections
        while not self._stop.wait(NAP_SECONDS) and connections.failure is None:
            for peer, rank in enumerate(self._group.ranks):
                if connections.has_ended(rank):
                    self._gone[peer] = 1
        self._gone[:] = 1
