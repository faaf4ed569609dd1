"""Real rank processes that tests share, because starting torch is slow."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import random
import shutil
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gnnscatter as gs
from gnnscatter.comm import check_claims

# Processes forked from a server that has done the imports start in a fraction of a second.
CONTEXT = multiprocessing.get_context("forkserver")
# Importing PyG starts the CUDA driver, if torch has one, and a forked process cannot use that.
_PYG = [] if torch.version.cuda else ["torch_geometric"]
# This one loads compiled functions. Numba's first such load is most of a new rank's start.
_NUMBA = "gnnscatter.transport.shm._atomics"
CONTEXT.set_forkserver_preload(["gnnscatter", _NUMBA, *_PYG, "pytest"])
DEVICE = os.environ.get("GNNSCATTER_TEST_DEVICE", "cpu")
EMULATED = DEVICE == "emulated"
DEVICE = "cuda" if EMULATED else DEVICE


@functools.cache
def build_emulator():
    """Before any rank needs it. Skips the test where there can be no emulated card."""
    if shutil.which("g++") is None or torch.version.cuda:
        pytest.skip("needs g++ and a CPU build of torch to emulate a card")
    from emulator import builds

    builds.everything()


def emulate(machine, folder):
    """In a rank. Jobs with different folders are on different hosts, as far as cards go."""
    import emulator

    from gnnscatter.transport.nvshmem import _world as _nvshmem_world

    emulator.install(machine)
    _nvshmem_world._BARRIER_FOLDER = folder


@contextlib.contextmanager
def formulas_everywhere(tile=8):
    """In a rank. Rows per edge are a formula however few and narrow they are."""
    from gnnscatter.ops._formulas import _ends, _formula

    with (
        mock.patch.multiple(_formula, NARROW=0, FEW_TILES=0),
        mock.patch.object(_ends, "tile_edges", lambda *_: tile),
    ):
        yield


def counting_sweeps():
    """In a rank. A mock that is called for each sweep over a formula's tiles."""
    from gnnscatter.ops._formulas import _run

    return mock.patch.object(_run, "Program", wraps=_run.Program)


def _forget_earlier_calls():
    """PyG names each Sequential's code by a draw from `random`, and reuses code that has the name.

    So after a second `random.seed(0)`, a Sequential would run the `forward` of an earlier one.
    """
    for name in [n for n in sys.modules if n.startswith("torch_geometric.nn.sequential_")]:
        del sys.modules[name]
    random.seed("which no test uses")
    torch.manual_seed(0)


def _serve(rank, pipe, emulated):
    torch.set_num_threads(1)
    os.environ["LOCAL_RANK"] = str(rank)
    mesh, settings = None, contextlib.ExitStack()
    if os.environ.get("GNNSCATTER_TEST_FORMULAS"):
        settings.enter_context(formulas_everywhere())
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            start, fn, args = pickle.loads(job)
            if start:
                path, size, machine, options = start
                if mesh is not None:
                    gs.shutdown()
                    dist.destroy_process_group()
                    mesh = None
            if start and rank < size:
                os.environ["LOCAL_WORLD_SIZE"] = str(size)
                if emulated:
                    emulate(machine, os.path.dirname(path))
                store, patience = dist.FileStore(path, size), timedelta(seconds=120)
                dist.init_process_group("gloo", None, patience, size, rank, store)
                mesh = gs.init(**options)
            _forget_earlier_calls()
            result = mesh and fn(mesh, *args)
            if mesh and mesh._job.graph.connections.failure is None:
                check_claims(wait=True)  # or a later test would fail for this one
            reply = pickle.dumps(
                (True, result, mesh and mesh._job.graph.connections.failure is not None)
            )
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc(), True))
        pipe.send_bytes(reply)


def _skip_groups_that_share_cards(size, graph_size):
    has_mps = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ
    if 0 < torch.cuda.device_count() < graph_size < size and not has_mps:
        pytest.skip("several graph groups on nvshmem need a card per rank of a group, or MPS")


class Pool:
    """`run(fn, size, *args, **init_options)` is `gs.spawn` on processes that stay.

    `fn` is a module-level function. Every rank starts it with torch's seed at 0. The mesh is kept
    from call to call while the size and options stay the same and it hasn't failed.

    `emulated` ranks have the cards of an `emulator.Machine`, which `run` takes as `machine`.
    """

    def __init__(self, emulated=EMULATED):
        if emulated:
            build_emulator()
        self.workers, self.job, self.jobs, self.emulated = [], None, 0, emulated
        self.folder = tempfile.TemporaryDirectory()

    def run(self, fn, size, *args, machine=None, **options):
        options = {"device": DEVICE, "timeout": 120.0} | options
        if not self.emulated and options.get("backend") == "nvshmem":
            _skip_groups_that_share_cards(size, options.get("graph_parallel") or size)
        while len(self.workers) < size:
            ours, theirs = CONTEXT.Pipe()
            worker = len(self.workers), theirs, self.emulated
            process = CONTEXT.Process(target=_serve, args=worker, daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        start = None
        if self.job != (size, machine, options):
            self.jobs += 1
            start = (f"{self.folder.name}/{self.jobs}", size, machine, options)
        # Ranks that sit a new job out must still leave the old one.
        jobs = dict.fromkeys(range(len(self.workers) if start else size), (start, fn, args))
        self.job = (size, machine, options)
        try:
            replies = self._exchange(jobs)
        except BaseException:
            self.close()
            raise
        if any(broken for _, _, broken in replies.values()):
            self.job = None
            # After a failure, NVSHMEM cannot start again in a process.
            if self.emulated or options["device"] != "cpu":
                self.close()
        return [replies[rank][1] for rank in range(size)]

    def _exchange(self, jobs):
        for rank, job in jobs.items():
            self.workers[rank][1].send_bytes(pickle.dumps(job))
        waiting = {self.workers[rank][1]: rank for rank in jobs}
        replies, errors, deadline = {}, [], time.monotonic() + 280
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                replies[rank] = pickle.loads(pipe.recv_bytes())
                if not replies[rank][0]:
                    errors.append(f"rank {rank}: {replies[rank][1]}")
                    deadline = min(deadline, time.monotonic() + 0.5)
        assert not errors, "\n".join(errors)
        assert not waiting, f"ranks {sorted(waiting.values())} hang"
        return replies

    def close(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers, self.job = [], None
