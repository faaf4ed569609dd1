"""NCCL, as torch's process group drives it.

A collective is queued on a stream of the group's own, and `wait` only makes the current stream wait
for that one. When the stream gets there, gloo moves the data. A peer that never joins, even a dead
one, keeps the stream waiting until the group is aborted or torch's watchdog ends the process.
"""

import collections
import contextlib
import ctypes
import functools
import os
import secrets
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import machine, native
from .counters import note_operation
from .doorbell import Doorbell

_NAP = timedelta(milliseconds=2)
#: Set between ncclGroupStart and ncclGroupEnd.
grouped = threading.Event()


def work_of(result: Any) -> dist.Work:
    """From what one of c10d's operators returns."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def future_of(outputs: list[Tensor]) -> torch.futures.Future:
    """Whoever takes its value waits for what is on the current stream now."""
    future: torch.futures.Future = torch.futures.Future(devices=[torch.cuda.current_device()])
    future.set_result(outputs)
    return future


class Work(dist.Work):
    def __init__(self, stream: torch.Stream, outputs: list[Tensor], is_barrier: bool) -> None:
        super().__init__()
        self.stash: list[Tensor] = []  # which torch must not hand out again before `wait`
        self._stream, self._outputs, self._is_barrier = stream, outputs, is_barrier
        self._done = stream.record_event()

    def is_completed(self) -> bool:
        return self._done.query()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._done.wait(torch.cuda.current_stream(self._stream.device))
        self.stash.clear()
        self._outputs = []
        deadline = time.monotonic() + timeout.total_seconds()
        while timeout and not self.is_completed():  # only with a timeout does the host wait
            if time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL's collective has timed out")
            time.sleep(_NAP.total_seconds())
        if self._is_barrier:
            self._done.synchronize()
        return True

    def get_future(self) -> torch.futures.Future:
        with torch.cuda.stream(self._stream):
            return future_of(self._outputs)


class Communicator:
    """Making one is collective."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        store = dist.PrefixStore("nccl", store)
        name = store.compare_set("name", "", secrets.token_hex(8)).decode()
        self._doorbell = Doorbell(name, rank, size, self._answer)
        self._gloo = dist.ProcessGroup(store, rank, size)
        backend, kind = (
            dist.ProcessGroupGloo(store, rank, size, timeout),
            self._gloo.BackendType.GLOO,
        )
        self._gloo._set_default_backend(kind)
        self._gloo._register_backend(torch.device("cpu"), kind, backend)
        self._doorbell.connect()
        self._timeout, self._started = timeout.total_seconds(), 0
        self._streams = functools.cache(torch.cuda.Stream)
        self._pending: collections.deque[tuple[int, native.Mark, list[Tensor]]] = (
            collections.deque()
        )
        self._lock, self._aborted = threading.Lock(), threading.Event()

    def start(self, op: Any, args: dict[str, Any], device: torch.device) -> Work:
        if self._aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        if machine.current().shared_card and self._gloo.size() > 1:
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if op is torch.ops.c10d.alltoall_base_.default and not all(
            tensor.is_contiguous() for tensor in tensors
        ):
            raise ValueError("Tensors must be contiguous")
        stream = current = torch.cuda.current_stream(device)
        if args["async_op"]:
            stream = self._streams(device)
            stream.wait_stream(current)
        on_host = tree_map_only(Tensor, native.host_view, args)
        on_host |= {"process_group": self._gloo.boxed(), "async_op": True}
        self._started += 1
        note_operation(f"nccl::{op._opname}", stream.stream_id)
        mark = native.call_later(stream, functools.partial(self._run, op, on_host, self._started))
        work = Work(stream, tree_leaves(next(iter(args.values()))), op._opname == "barrier")
        if args["async_op"]:
            work.stash += tensors
        else:
            work.wait()
        with self._lock:
            while self._pending and self._pending[0][1].reached():
                self._pending.popleft()
            self._pending.append((self._started, mark, work.stash))
        return work

    def shutdown(self) -> None:
        """It waits for every collective that was started."""
        if not self._aborted.is_set():
            self._run_through(self._started)
            self._doorbell.close()
            self._aborted.set()

    def abort(self) -> None:
        """The collectives that were started end, and leave their outputs as they are.

        Outside a group of calls it then waits for the card, and so for other communicators.
        """
        if not self._aborted.is_set():
            self._aborted.set()
            self._doorbell.close()
            if not grouped.is_set():
                native.card.reach_all()

    def _run(self, op: Any, args: dict[str, Any], number: int) -> None:
        self._run_through(number - 1)  # they may be on other streams
        if self._aborted.is_set():
            return
        work, deadline = work_of(op(*args.values())), time.monotonic() + self._timeout
        while not self._aborted.is_set():
            self._doorbell.ring(number.to_bytes(8))
            with contextlib.suppress(RuntimeError):  # it is not over yet, or a peer is gone
                work.wait(_NAP)
                return
            if work.is_completed():
                self._aborted.wait(_NAP.total_seconds())
            if time.monotonic() > deadline:
                print(f"NCCL's watchdog caught a timeout in {op}", file=sys.stderr, flush=True)
                os.abort()
        # gloo cannot cancel a collective, and its destructor would wait for this one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._gloo, work)))

    def _answer(self, wish: bytes) -> None:
        self._run_through(int.from_bytes(wish))

    def _run_through(self, last: int) -> None:
        with self._lock:
            marks = [mark for number, mark, _ in self._pending if number <= last]
        if marks:
            marks[-1].reach()
