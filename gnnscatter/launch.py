"""Starting the ranks of a job on this machine, unless a launcher has."""

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ._cells import Settings, generator_states, pack, set_generators, unpack, without_false_script
from ._control import RunningClock, reserve_descriptors
from ._launchers import has_torchs_variables, launched_task
from .errors import RankFailure
from .mesh import START_SECONDS, init, leave, shutdown, usable_cores

__all__ = ["rank_and_size", "spawn"]

_T = TypeVar("_T")
_GRACE_SECONDS = 3.0  # for the other ranks to report, after one has failed
_GUARD = (
    " while it imported the main script; each rank does that, so call gs.spawn only under "
    'the guard `if __name__ == "__main__":`'
)


def spawn(
    fn: Callable[..., _T],
    nprocs: int,
    *args: Any,
    deadline: float | None = None,
    bind: bool = True,
    **init_options: Any,
) -> list[_T]:
    """Run `fn(mesh, *args)` on `nprocs` new ranks, and return their results in rank order.

    Not collective: call it from one process, in a script under `if __name__ == "__main__":`. `fn`,
    `args` and the results must be picklable. From a notebook, each rank gets a copy of the
    functions, classes and globals that they use, and its default dtype. If it has seeded torch or
    NumPy, they go on with its generators, and it then with the first rank's. The ranks share the
    cores, unless OMP_NUM_THREADS is set.

    If a rank raises, the others are ended and its exception is raised here with its traceback. No
    rank outlives this call, or this process.

    Args:
        deadline: seconds that the whole job may take. With or without it, once one rank has
            returned the others have the job's `timeout` to follow.
        bind: keep each rank of a CPU job on its own share of the cores, as MPI does. Else a rank
            that wakes may land on its peer's core, and a short step takes twice as long.
        init_options: passed to `gs.init`.
    """
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ValueError(f"nprocs must be a positive integer, but is {nprocs!r}")
    if deadline is not None and not (isinstance(deadline, int | float) and deadline > 0):
        raise ValueError(f"deadline must be a positive number of seconds, but is {deadline!r}")
    job = pack((fn, args, bind, init_options, Settings.of_notebook()))
    reserve_descriptors(nprocs)
    clock = RunningClock()
    ends_at = clock() + (math.inf if deadline is None else deadline)
    listener = socket.create_server(("127.0.0.1", 0))  # held from here on, so nobody can take it
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    context = multiprocessing.get_context("spawn")
    processes: list[Any] = []
    readers: dict[Connection, int] = {}
    grace = 0.0
    try:
        for rank in range(nprocs):
            reader, writer = context.Pipe()
            process = context.Process(target=_run_rank, args=(rank, nprocs, writer, port))
            with writer, without_false_script():
                process.start()
            processes.append(process)
            readers[reader] = rank
        timeout = init_options.get("timeout", 600.0)
        results = _collect(readers.copy(), processes, job, clock, ends_at, timeout)
        grace = START_SECONDS
    finally:
        for process in processes:
            process.join(grace)
            process.kill()
            process.join()
        del store
        last_words = [_receive(reader) for reader in readers] if grace else []
        for reader in readers:
            reader.close()
    if failure := next(filter(None, last_words), None):  # in a rank's shutdown
        raise failure[1]
    set_generators(results[0][1])
    return [result for result, _ in results]


def rank_and_size() -> tuple[int, int] | None:
    """The place that a launcher gave this process, or None if it is alone. Not collective.

    It is known before `gs.init`, so a program can choose between joining and `spawn`.
    """
    if has_torchs_variables():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    task = launched_task()
    return task and (task.rank, task.size)


def _collect(
    readers: dict[Connection, int],
    processes: list[Any],
    job: bytes,
    clock: RunningClock,
    ends_at: float,
    timeout: float,
) -> list[Any]:
    """A rank first asks for its job. One that has not got so far would never read it."""
    started: set[int] = set()
    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    while readers and (left := ends_at - clock()) > 0:
        ready = wait(list(readers), min(left, 0.2))
        # A dead rank's children may hold its pipe open.
        dead = [r for r, rank in readers.items() if not processes[rank].is_alive()]
        for reader in [r for r in readers if r in ready or r in dead]:
            if (rank := readers[reader]) not in started and reader in ready:
                with contextlib.suppress(EOFError, OSError):
                    reader.recv_bytes()
                    started.add(rank)
                    reader.send_bytes(job)
                    continue
            del readers[reader]
            if (outcome := _receive(reader)) is None:
                processes[rank].join(_GRACE_SECONDS)
                code = processes[rank].exitcode or 0
                how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"code {code}"
                how += _GUARD * (rank not in started and code >= 0)
                errors.insert(0, RankFailure(f"rank {rank} died with {how}"))
            elif outcome[0]:
                results[rank] = outcome[1]
            else:
                errors.append(outcome[1])
            ends_at = min(ends_at, clock() + (_GRACE_SECONDS if errors else timeout))
    if errors:  # the others' RankFailure is only the echo of the cause
        raise min(errors, key=lambda error: isinstance(error, RankFailure))
    if readers:
        late = ", ".join(f"rank {rank}" for rank in readers.values())
        raise RankFailure(f"{late} did not finish in time; raise spawn's deadline or timeout")
    return [results[rank] for rank in sorted(results)]


def _receive(reader: Connection) -> tuple[bool, Any] | None:
    """Whether a rank has succeeded, and its result or its error. None if it has sent nothing."""
    with contextlib.suppress(EOFError, OSError):
        return pickle.loads(reader.recv_bytes()) if reader.poll() else None
    return None


def _end_with_launcher() -> None:
    """A launcher that is killed cannot end its ranks."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


def _run_rank(rank: int, size: int, pipe: Connection, port: int) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # the launcher holds the store, as under torchrun
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(usable_cores()[1]) // size, 1))
    try:
        pipe.send_bytes(b"")
        fn, args, bind, options, notebook = unpack(pipe.recv_bytes())
        mesh = init(**options)
        if bind and mesh.device.type == "cpu" and sys.platform == "linux":
            share = _share_of_cores(sorted(usable_cores()[1], key=_place_of_core), rank, size)
            if len(share) >= torch.get_num_threads():
                os.sched_setaffinity(0, share)
        if notebook:
            torch.set_default_dtype(notebook.dtype)
            set_generators(notebook.generators, mesh.device)
        result = fn(mesh, *args)
        states = generator_states(mesh.device) if notebook and notebook.generators else {}
        pipe.send_bytes(pickle.dumps((True, (result, states))))
        shutdown()
    except BaseException as error:
        pipe.send_bytes(_pickled_error(error, rank))
        leave(linger=False)


def _share_of_cores(cores: list[int], rank: int, size: int) -> list[int]:
    """All cores are dealt out, so two jobs on a host load them as evenly as they would unbound.

    Those that are left over belong to every rank; with more ranks than cores, that is all of them.
    """
    each = len(cores) // size
    return cores[rank * each : (rank + 1) * each] + cores[size * each :]


def _place_of_core(core: int) -> list[int]:
    """Sorts the cores of a socket together, and the threads of a core."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    files = [folder / "physical_package_id", folder / "core_id"]
    return [*(int(file.read_text()) for file in files if file.exists()), core]


def _pickled_error(error: BaseException, rank: int) -> bytes:
    trace = f"Raised on rank {rank}:\n{traceback.format_exc()}"
    if isinstance(error, SystemExit):  # which would end the launcher, perhaps as a success
        error = RankFailure(f"rank {rank} exited with sys.exit({error.code!r})")
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(trace)
    return pickle.dumps((False, error))
