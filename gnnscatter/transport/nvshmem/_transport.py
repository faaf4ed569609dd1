"""The symmetric heap on GPUs: rows travel by stores, loads and puts from our own kernels."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._control import Group, name_ranks
from ..._kernels import cuda as kernels
from ..._kernels import refuse_capture
from ..._kernels.cuda import ROUNDING, WARP, Runs, bytes_at, current_stream
from ...partition import Partition
from .._heap import HeapTransport, rows_in
from .._interface import Outgoing, Route, Transport
from .._torch import TorchTransport
from ._signals import NvshmemSignals
from ._start import abandoned, refuse_together, together
from ._world import World

_PUT_BYTES = 1 << 26  # NVSHMEM's proxy counts a put's bytes in 32 bits
_SELF_CHECK_SECONDS = 30.0


def nvshmem_transport(group: Group, one_host: bool) -> Transport:
    """Collective."""
    if (kind := group.device.type) != "cuda":
        refuse_together(group, f'it needs a GPU, but the device is {kind}; pass device="cuda"')
    return _Alone(group) if group.size == 1 else NvshmemTransport(group, one_host)


class _Alone(TorchTransport):
    """A group of one rank sends nothing, so it does not start NVSHMEM."""

    def fetch(self, x: Tensor, ids: Tensor, partition: Partition) -> Tensor:  # type: ignore[override]
        kernels.gather(out := x.new_empty(len(ids), *x.shape[1:]), ids, x)
        return out


class _Buffer(NamedTuple):
    """One exchange's use of one half of the windows."""

    inbox: Tensor
    outbox: Runs  # in the inboxes of mapped peers, and behind our own inbox for the others
    puts: Tensor | None  # a `Put` of rma.cu for each piece that then goes to those others


class NvshmemTransport(HeapTransport):
    """The window is one symmetric allocation, kept until an exchange needs a larger one.

    An exchange is one kernel that makes the rows for all peers, and one meeting. Both run on a
    second stream, between a fork from torch's current one and a join, beside the local work.

    Exchanges use the two halves of the windows in turn. A rank that has reached a meeting has read
    its earlier inboxes, so after each meeting the other half is free on all ranks.
    """

    def __init__(self, group: Group, one_host: bool) -> None:
        super().__init__(group)
        self._world, self._signals = World(group, one_host), None
        self._addresses: list[int] = []  # of the ranks' windows; 0 for one that is not mapped
        self._half = 0
        # Between hosts NVSHMEM has a proxy thread, which must be ended before the process is.
        self._lingers = not one_host
        self._outgoing: Outgoing | None = None
        # What CUDA graphs refer to, and so must stay: buffers, and windows that were outgrown.
        self._captured: list[_Buffer] = []
        self._outgrown: list[int] = []
        self._stream = torch.cuda.Stream(group.device, priority=-1)
        self._forking, self._joining = torch.cuda.Event(), torch.cuda.Event()
        try:
            self.overlaps = self._world.signals
            if self._world.signals:
                self._signals = NvshmemSignals(group, self._world)
            self._reserve(1)
            self._all_mapped = all(group.all_gather_json(all(self._addresses)))
            # Else it would read each entry over the network, repeated ones too.
            self.fetch = self._fetch if self._all_mapped else None
            self._check_self()
        except BaseException:
            self._abandon()
            raise

    def start(self, route: Route, outgoing: Outgoing) -> None:
        dtype, shape, write = outgoing
        capturing = torch.cuda.is_current_stream_capturing()
        if capturing and self._signals is None:
            raise RuntimeError(
                "a CUDA graph cannot hold an exchange between ranks that share a GPU without MPS; "
                "give each rank a GPU, or start MPS"
            )
        buffer = self._layout(route, dtype, shape)[self._half]
        self._half ^= 1
        if capturing:
            self._captured.append(buffer)
            self._in_a_graph = True
        # Torch doesn't know that our stream reads these rows, and would reuse them once freed.
        self._inbox, self._outgoing = buffer.inbox, outgoing
        with self._forked():
            if self._in_a_graph:  # replays break the turns, so wait until this half is free
                self._meet(None)
            write(buffer.outbox, 0)
            self._meet(buffer.inbox, buffer.puts)

    def wait(self) -> Tensor:
        self._join()
        self._outgoing = None
        return self._inbox

    def close(self) -> None:
        """Finalise only if every rank does, since NVSHMEM would wait for a missing one for ever."""
        connections, orderly = self.group.connections, False
        self.group.op = "shutdown"
        try:
            if not connections.broken():
                self._drain()  # also when this rank only exits: the others await its signals
                if self._signals is not None:
                    self._signals.check("shutdown")
                orderly = True
        finally:
            if self.group.all_leave_in_order(orderly):
                addresses = [*self._outgrown, self._addresses[self.group.rank]]
                if self._signals is not None:
                    self._signals.stop()
                    addresses.append(self._signals.address)
                self._world.finalize(addresses)
                self._world.release_claim()
            else:
                self._abandon()

    def _fetch(self, x: Tensor, ids: Tensor, partition: Partition) -> Tensor:
        """Every rank shows its rows in its window, and reads what it wants from the others'."""
        group, out = self.group, x.new_empty(len(ids), *x.shape[1:])
        if not (size := x.itemsize * math.prod(x.shape[1:])):
            return out
        self._reserve(max(partition.sizes) * size)
        with self._forked():
            rows_in(self._window, 0, len(x), x.dtype, x.shape[1:]).copy_(x.detach())
            runs = [(*run, 0) for run in zip(partition.offsets, self._addresses, strict=False)]
            shown = Runs(kernels.upload(runs, group.device), (partition.total, *x.shape[1:]))
            self._meet(None)
            kernels.gather(out, ids, shown)
            self._meet(out)
        self._join()
        return out

    def _lay_out(self, route: Route, dtype: torch.dtype, shape: tuple[int, ...]) -> list[_Buffer]:
        """The buffers in both halves."""
        refuse_capture(self.group.device)
        size, rank = dtype.itemsize * math.prod(shape), self.group.rank
        staged = 0 if self._all_mapped else route.largest_outbox
        self._reserve(2 * -(-(route.largest_inbox + staged) * size // 256) * 256)
        begins = Partition(route.sends).offsets
        shift = next((part.first for part in route._parts if part.peer > rank), 0)

        def buffer(offset: int) -> _Buffer:
            ours = self._addresses[rank] + offset
            targets, puts = [], []  # where each peer's rows are made
            for peer, (window, rows) in enumerate(zip(self._addresses, route.sends, strict=True)):
                place = route.lands_at[peer] * size
                staging = ours + (route.largest_inbox + begins[peer]) * size
                targets.append(window + offset + place if window else staging)
                for at in range(0, 0 if window else rows * size, _PUT_BYTES):
                    length = min(_PUT_BYTES, rows * size - at)
                    puts.append((ours + place + at, staging + at, length, peer))
            runs = [
                (first, targets[peer] + (place - begins[peer]) * size, 0 if wide else rounding)
                for peer, first, _, place, wide in route._parts
            ]
            table = kernels.upload(runs, self.group.device)
            return _Buffer(
                rows_in(self._window[offset:], 0, route.inbox_rows, dtype, shape),
                Runs(table, (route._rows_sent, *shape), shift, halted),
                kernels.upload(puts, self.group.device) if puts else None,
            )

        rounding, halted = ROUNDING.get(dtype, 0), self._signals.failed if self._signals else 0
        with torch.cuda.stream(self._stream):  # where the tables are read
            return [buffer(0), buffer(self.capacity // 2)]

    def _resize(self, capacity: int) -> None:
        """The old window goes first, so that its memory can be part of the new one."""
        self._drain()
        old = self._addresses[self.group.rank] if self._addresses else 0
        if self._in_a_graph:
            address = self._world.allocate(capacity)
            self._outgrown.append(old)
        elif not (address := self._world.reallocate(old, capacity)):
            if old:
                self._map(self._world.allocate(self.capacity), self.capacity)
            self._world.refuse(capacity)
        self._map(address, capacity)

    def _map(self, address: int, capacity: int) -> None:
        self._addresses = [self._world.mapped(address, rank) for rank in range(self.group.size)]
        self._window = bytes_at(address, capacity, self.group.device)

    @contextlib.contextmanager
    def _forked(self) -> Iterator[None]:
        self._forking.record(current_stream(self.group.device))
        self._stream.wait_event(self._forking)
        with torch.cuda.stream(self._stream):
            yield
        self._joining.record(self._stream)

    def _join(self) -> None:
        current_stream(self.group.device).wait_event(self._joining)

    def _drain(self) -> None:
        """Wait until the device is done with the window. Failed meetings end by themselves."""
        torch.cuda.synchronize(self.group.device)

    def _meet(self, delivered: Tensor | None, puts: Tensor | None = None) -> None:
        if self._signals is not None:
            return self._signals.meet(delivered, puts)
        if puts is not None:
            self._world.kernels.launch("put", WARP, WARP, puts, len(puts))
        self._world.barrier()

    def _check_self(self) -> None:
        """Collective. Move a row from each rank to each other one, in each way that there is."""
        group, signals = self.group, self._signals
        rows = torch.arange(group.size * WARP, dtype=torch.float32, device=group.device)
        rows, ids = rows.view(-1, WARP), torch.arange(group.size, device=group.device)
        mine, zeros = rows[group.rank, None], torch.zeros_like(ids)

        def write(out: Tensor, _: int) -> None:
            kernels.gather(out, zeros, mine)

        with together(group):  # first what can fail on one rank alone, or take it time to compile
            write(torch.empty_like(mine), 0)
            self._drain()
        if signals is not None:
            signals.patience = _SELF_CHECK_SECONDS
        route, _ = Route._negotiate(group, [int(peer != group.rank) for peer in range(group.size)])
        self.start(route, Outgoing(rows.dtype, (WARP,), write))
        right = torch.equal(self.wait(), rows[ids != group.rank])
        if self.fetch is not None:
            right &= torch.equal(self.fetch(mine, ids, Partition([1] * group.size)), rows)
        problem = None if right else "its self-check received wrong rows"
        if signals is not None:
            signals.patience = None
            if late := signals.late():
                problem = f"its self-check received no signal from {name_ranks(late)}"
        refuse_together(group, problem and f"{problem}; NVSHMEM_DEBUG=INFO shows the set-up")

    def _abandon(self) -> None:
        if self._signals is not None:
            self._signals.stop()
        self._world.release_claim()
        abandoned.append(self)
