"""Ranks that a test may kill or confine, and so cannot take from the pool."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pool import CONTEXT, DEVICE

import gnnscatter as gs

PATIENCE = 200  # for what must happen, on however busy a machine


def _rank(rank, size, store, pipe, prepare, fn, args, options):
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    try:
        if prepare:
            prepare(rank)
        dist.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
        torch.manual_seed(0)
        pipe.send((True, fn(gs.init(**{"device": DEVICE, "timeout": 120} | options), *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    gs.shutdown()


class Job(contextlib.AbstractContextManager):
    """Runs `fn(mesh, *args)` on new ranks, after `prepare(rank)`. Leaving the block kills them."""

    def __init__(self, fn, size, *args, prepare=None, **options):
        self.folder, self.processes, self.pipes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            job = rank, size, f"{self.folder.name}/store", theirs, prepare, fn, args, options
            self.processes.append(CONTEXT.Process(target=_rank, args=job, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            pipe.close()
        self.folder.cleanup()

    def results(self, ranks=None):
        results = []
        for rank in ranks or range(len(self.pipes)):
            assert self.pipes[rank].poll(PATIENCE), f"rank {rank} hangs"
            fine, result = self.pipes[rank].recv()
            assert fine, f"rank {rank}: {result}"
            results.append(result)
        return results

    def join(self, ranks):
        for rank in ranks:
            self.processes[rank].join(30)
            assert self.processes[rank].exitcode is not None, f"rank {rank} cannot end"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def shared_memory():
    """Our files in /dev/shm. Another job's has a name for a moment, so look twice."""
    first = set(Path("/dev/shm").glob("gnnscatter*"))
    time.sleep(1 if first else 0)
    return {path for path in first if path.exists()}


@contextlib.contextmanager
def tmpfs(folder, size):
    """Yields a `prepare` that gives ranks a mount namespace in which `folder` holds `size`."""
    script = 'mount -t tmpfs -o size="$0" tmpfs "$1" && echo ready && read -r _'
    command = ["unshare", "--mount", "sh", "-c", script, size, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the privilege to make a mount namespace")
        yield _Entering(holder.pid)


class _Entering:
    def __init__(self, pid):
        self.path = f"/proc/{pid}/ns/mnt"

    def __call__(self, _rank):
        libc, file_system_attributes = ctypes.CDLL(None, use_errno=True), 0x200
        with open(self.path) as namespace:
            if libc.unshare(file_system_attributes) or libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the mount namespace")
