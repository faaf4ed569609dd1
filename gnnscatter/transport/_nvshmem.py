"""The symmetric heap on GPUs: rows travel by stores, puts and gets from our own kernels."""

import contextlib
import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from ..control import Group
from ..control._links import NAP_SECONDS, name_ranks
from ..kernels import cuda as kernels
from ..kernels.cuda._launch import WARP, alignment, bytes_at
from ..partition import Partition
from ._heap import HeapTransport
from ._interface import Outgoing, Route
from ._nvshmem_signals import Signals
from ._nvshmem_world import World, abandoned, refuse_together, together

_BLOCK = 128
_PUT_BYTES = 1 << 20  # per block
_STAGING_BYTES, _STAGING_BLOCKS = 32 << 20, 1024  # the most that a fetch's gets have in flight
_SELF_CHECK_SECONDS = 30.0


class NvshmemTransport(HeapTransport):
    """The window is one symmetric allocation, kept until an exchange needs a larger one.

    An exchange is: meet, so that every stream is done with the last inbox; produce the rows in the
    inboxes of mapped peers, and behind our own inbox for the others, to be put; meet again. It runs
    on a second stream between a fork from torch's current one and a join, beside the local work.
    After its last meeting no rank touches another's window.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._world, self._signals, self._address = World(group), None, 0
        self._windows: dict[int, Tensor] = {}
        self._outgoing: Outgoing | None = None
        self._stream = torch.cuda.Stream(group.device, priority=-1)
        self._last = torch.cuda.current_stream(group.device)
        try:
            self.overlaps = self._world.signals
            if self._world.signals:
                self._signals = Signals(group, self._world)
            self._reserve(1)
            self._all_mapped = all(group.share(len(self._windows) == group.size))
            self._check_self()
        except BaseException:
            self._abandon()
            raise
        group.board = self._signals

    def start(self, route: Route, outgoing: Outgoing) -> None:
        dtype, shape, write = outgoing
        self._inbox, places = self._layout(route, dtype, shape)
        size = dtype.itemsize * math.prod(shape)
        # Torch doesn't know that our stream reads these rows, and would reuse them once freed.
        self._outgoing = outgoing
        with self._forked():
            self._meet(None)
            for peer, (place, first) in zip(self._receivers(route), places, strict=True):
                write(place, first)
                if peer not in self._windows:
                    self._world.kernels.launch(
                        "put", -(-place.nbytes // _PUT_BYTES) * _BLOCK, _BLOCK,
                        self._address + route.lands_at[peer] * size, place, place.nbytes,
                        _PUT_BYTES, peer,
                    )  # fmt: skip
            self._meet(self._inbox)

    def wait(self) -> Tensor:
        self._join()
        self._outgoing = None
        return self._inbox

    def fetch(self, x: Tensor, ids: Tensor, partition: Partition) -> Tensor:  # type: ignore[override]
        """Every rank shows its rows in its window, and reads what it wants from the others'."""
        group, out = self.group, x.new_empty(len(ids), *x.shape[1:])
        if not (size := x.itemsize * math.prod(x.shape[1:])):
            return out
        if group.size == 1:
            kernels.gather(out, ids, x)
            return out
        shown, threads, staging = max(partition.sizes) * size, len(ids), 0
        if not self._all_mapped:  # a row of staging per thread
            staging = min(max(_STAGING_BYTES // size // _BLOCK, 1), _STAGING_BLOCKS) * _BLOCK
            threads = min(threads, staging)
        self._reserve(shown + staging * size)
        offsets, word = ids.new_tensor(partition.offsets), alignment(size, x, out)
        with self._forked():
            self._rows(group.rank, 0, len(x), x.dtype, tuple(x.shape[1:])).copy_(x.detach())
            self._meet(None)
            if threads:
                self._world.kernels.launch(
                    f"fetch_{word}", threads, _BLOCK, out, ids, len(ids), size // word, offsets,
                    group.rank, group.size, x, self._address, self._address + shown,
                )  # fmt: skip
            self._meet(out)
        self._join()
        return out

    def close(self) -> None:
        """Finalise only if every rank does, since NVSHMEM would wait for a missing one for ever."""
        links, orderly = self.group.links, False
        self.group.board = None
        try:
            if links.failure is None and not links._died:
                self._drain()  # also when this rank only exits: the others await its signals
                if self._signals is not None:
                    self._signals.check("shutdown")
                orderly = links._left.issuperset(self.group.peers)
        finally:
            if self._all_vote(orderly):
                addresses = [self._address] if self._address else []
                if self._signals is not None:
                    self._signals.stop()
                    addresses.append(self._signals.address)
                self._world.finalize(addresses)
                self._world.release_claim()
            else:
                self._abandon()

    def _window(self, rank: int) -> Tensor:
        return self._windows[rank]

    def _rows_needed(self, route: Route) -> int:
        return route.largest_inbox + (0 if self._all_mapped else route.largest_outbox)

    def _place(self, route: Route, peer: int, first: int) -> tuple[int, int]:
        if peer in self._windows:
            return super()._place(route, peer, first)
        return self.group.rank, route.largest_inbox + first

    def _resize(self, capacity: int) -> None:
        """The old window goes first, so that its memory can be part of the new one."""
        self._drain()
        self._windows.clear()
        if self._address:
            self._world.free(self._address)
        self._address = self.capacity = 0
        self._address = self._world.allocate(capacity)
        with together(self.group):
            for rank in range(self.group.size):
                if address := self._world.mapped(self._address, rank):
                    self._windows[rank] = bytes_at(address, capacity, self.group.device)

    @contextlib.contextmanager
    def _forked(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.group.device)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot hold an exchange; capture only local layers")
        self._stream.wait_stream(current)
        if self._last != current:  # the last inbox may still be read there
            self._stream.wait_stream(self._last)
        with torch.cuda.stream(self._stream):
            yield

    def _join(self) -> None:
        self._last = torch.cuda.current_stream(self.group.device)
        self._last.wait_stream(self._stream)

    def _drain(self) -> None:
        """Wait until the device is done with the window. Failed meetings end by themselves."""
        self._stream.wait_stream(self._last)
        self._stream.synchronize()

    def _meet(self, delivered: Tensor | None) -> None:
        if self._signals is None:
            self._world.barrier()
        else:
            self._signals.meet(delivered)

    def _check_self(self) -> None:
        """Collective. Move a row from each rank to each other one, in both ways."""
        group, signals = self.group, self._signals
        rows = torch.arange(group.size * WARP, dtype=torch.float32, device=group.device)
        rows, ids = rows.view(-1, WARP), torch.arange(group.size, device=group.device)
        mine, zeros = rows[group.rank, None], torch.zeros_like(ids)

        def write(out: Tensor, _: int) -> None:
            kernels.gather(out, zeros[: len(out)], mine)

        # First what can fail on one rank alone, or take it time to compile.
        with together(group), self._forked():
            for window in self._windows.values():
                write(window[: mine.nbytes].view(mine.dtype)[None], 0)
            self._world.kernels.launch("fetch_16", 1, _BLOCK, *[0] * 10)  # of no rows
            self._drain()
        if signals is not None:
            signals.patience = _SELF_CHECK_SECONDS
        route, _ = Route._negotiate(group, [int(peer != group.rank) for peer in range(group.size)])
        self.start(route, Outgoing(rows.dtype, (WARP,), write))
        right = torch.equal(self.wait(), rows[ids != group.rank])
        right &= torch.equal(self.fetch(mine, ids, Partition([1] * group.size)), rows)
        problem = None if right else "its self-check received wrong rows"
        if signals is not None:
            signals.patience = None
            if late := signals.late():
                problem = f"its self-check received no signal from {name_ranks(late)}"
        refuse_together(group, problem and f"{problem}; NVSHMEM_DEBUG=INFO shows the set-up")

    def _all_vote(self, orderly: bool) -> bool:
        """Only a rank that votes yes waits, and by then the others have left and will vote."""
        links, peers = self.group.links, self.group.peers
        for peer in peers:
            links.post(peer, "finalize", orderly)
        votes = [links._mail[peer, "finalize"] for peer in peers]
        deadline = time.monotonic() + links.timeout
        while orderly and not all(votes):
            links._poll(NAP_SECONDS)
            silent = [peer for peer, vote in zip(peers, votes, strict=True) if not vote]
            orderly = links._sockets.keys() >= set(silent) and time.monotonic() < deadline
        return orderly and all(vote[0] for vote in votes)

    def _abandon(self) -> None:
        if self._signals is not None:
            self._signals.stop()
        self._world.release_claim()
        abandoned.append(self)
