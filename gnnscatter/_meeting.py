"""How the tasks of srun or mpirun come to share a store, which torchrun would have given them.

Rank 0 opens the store on a port that the system picks. It tells the others that port at a *door*:
a socket whose address each task works out from the name of the job. Both sides of the door say that
name, so two jobs never meet. The door closes once all have come, so the tasks can go on to run
another program.
"""

import contextlib
import hashlib
import os
import selectors
import socket
import struct
import sys
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ._control import RunningClock, name_ranks
from ._launchers import Task
from .errors import RankFailure

_LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29400)  # below torchrun's, and those that Linux gives to outgoing connections
_DOORS = 8  # rank 0 takes the first that is free
_MESSAGE = struct.Struct("!32si")  # the job's key, and the store's port or the caller's rank
_REPLY_SECONDS = 5.0

_Door = str | int  # the name of a socket within this host, or a port


def master_of(task: Task) -> str:
    """Not collective. The host of rank 0."""
    if task.on_one_host:
        return _LOOPBACK
    master = os.environ.get("MASTER_ADDR") or task.first_host
    if not master or master in ("localhost", "::1") or master.startswith("127."):
        raise ValueError(
            f"tasks on several hosts need the address of rank 0's host, but {task.launcher} does "
            f"not give it and MASTER_ADDR is {master or 'not set'}; set MASTER_ADDR to that "
            f"address for every task{'' if task.job else ', and MASTER_PORT to a free port there'}"
        )
    try:
        socket.getaddrinfo(master, None)
    except socket.gaierror as error:
        raise ValueError(
            f"rank 0's host must have an address, but {master!r} has none here ({error}); "
            "set MASTER_ADDR to its address for every task"
        ) from None
    return master


def meet(task: Task, timeout: float) -> dist.Store:
    """Collective over the launcher's tasks. A store that only they share."""
    master, patience = master_of(task), timedelta(seconds=timeout)
    key, doors = _key_and_doors(task)
    if task.rank:
        return dist.TCPStore(master, _ask(task, master, key, doors, timeout), timeout=patience)
    with _open_door(task, doors) as door:
        listener = _listen(task, 0)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            master,
            port,
            is_master=True,
            timeout=patience,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        _admit(task, door, key, port, timeout)
    return store


def _key_and_doors(task: Task) -> tuple[bytes, list[_Door]]:
    if task.job:
        key = hashlib.sha256(f"{task.job} {task.size} {os.getuid()}".encode()).digest()
        if task.on_one_host and sys.platform == "linux":
            return key, [f"\0gnnscatter-{key.hex()}"]
        return key, [_PORTS[n % len(_PORTS)] for n in struct.unpack_from(f"!{_DOORS}I", key)]
    port = os.environ.get("MASTER_PORT", "")
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(
            f"{task.launcher} does not name its job, so the tasks need a port to meet at, but "
            f"MASTER_PORT is {port or 'not set'}; set it, for every task, to a port of rank 0's "
            "host that no other job uses"
        )
    batch = [os.environ.get(name) for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")]
    return hashlib.sha256(f"{batch} {task.size} {os.getuid()}".encode()).digest(), [int(port)]


def _listen(task: Task, door: _Door) -> socket.socket:
    if isinstance(door, str):
        return socket.create_server(door, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    both = not task.on_one_host and socket.has_dualstack_ipv6()
    return socket.create_server(
        (_LOOPBACK if task.on_one_host else "", door),
        family=socket.AF_INET6 if both else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=both,
    )


def _open_door(task: Task, doors: list[_Door]) -> socket.socket:
    for door in doors:
        with contextlib.suppress(OSError):
            return _listen(task, door)
    if isinstance(doors[0], str):
        raise _called_twice(task, 0)
    fix = "start the job again" if task.job else "set MASTER_PORT to another"
    raise RankFailure(f"rank 0 needs a free port, but cannot listen on any of {doors}; {fix}")


def _called_twice(task: Task, rank: int) -> RankFailure:
    return RankFailure(
        f"one process of each task of {task.launcher} may join the job, but two came as rank "
        f"{rank}; set WORLD_SIZE=1 for a process that is a job of its own"
        + ("" if task.job else ", and give each job its own MASTER_PORT")
    )


def _admit(task: Task, door: socket.socket, key: bytes, port: int, timeout: float) -> None:
    """Rank 0's side. Callers are held until all have come, so none can come back too early."""
    clock, missing = RunningClock(), set(range(1, task.size))
    deadline, heard = clock() + timeout, dict[socket.socket, bytes]()
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as callers:
        selector.register(door, selectors.EVENT_READ)
        admitted = []
        while missing:
            if clock() > deadline:
                raise _late(task, name_ranks(missing), timeout)
            for ready, _ in selector.select(0.1):
                caller: Any = ready.fileobj
                if caller is door:
                    heard[caller := callers.enter_context(door.accept()[0])] = b""
                    selector.register(caller, selectors.EVENT_READ)
                    with contextlib.suppress(OSError):
                        caller.sendall(_MESSAGE.pack(key, 0))
                    continue
                more = b""
                with contextlib.suppress(OSError):
                    more = caller.recv(_MESSAGE.size - len(heard[caller]))
                heard[caller] += more
                if more and len(heard[caller]) < _MESSAGE.size:
                    continue
                selector.unregister(caller)
                theirs, rank = _MESSAGE.unpack(heard.pop(caller).ljust(_MESSAGE.size))
                if not more or theirs != key:
                    caller.close()
                    continue
                admitted.append(caller)
                if rank not in missing:
                    raise _called_twice(task, rank)
                missing.remove(rank)
        door.close()
        for caller in admitted:
            with contextlib.suppress(OSError):  # the next step names a rank that has died
                caller.sendall(_MESSAGE.pack(key, port))


def _ask(task: Task, master: str, key: bytes, doors: list[_Door], timeout: float) -> int:
    """The other ranks' side. Returns the store's port."""
    clock = RunningClock()
    deadline = clock() + timeout
    while clock() < deadline:
        for door in doors:
            with contextlib.suppress(OSError), _knock(master, door) as line:
                if _hear(line) != _MESSAGE.pack(key, 0):
                    continue  # something else has this port, and is told nothing
                line.sendall(_MESSAGE.pack(key, task.rank))
                line.settimeout(timeout + _REPLY_SECONDS)
                if len(answer := _hear(line)) < _MESSAGE.size:
                    raise RankFailure(
                        f"rank 0 ended in gs.init before all {task.size} tasks of {task.launcher} "
                        "had arrived; its error says why"
                    )
                return _MESSAGE.unpack(answer)[1]
        time.sleep(0.05 if task.on_one_host else 0.5)
    raise _late(task, "rank 0" if task.on_one_host else f"rank 0, at {master},", timeout)


def _knock(master: str, door: _Door) -> socket.socket:
    if isinstance(door, int):
        return socket.create_connection((master, door), _REPLY_SECONDS)
    with contextlib.ExitStack() as cleanup:
        line = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        line.settimeout(_REPLY_SECONDS)
        line.connect(door)
        cleanup.pop_all()
    return line


def _hear(line: socket.socket) -> bytes:
    """One message, or less if the line is closed first."""
    message = b""
    while len(message) < _MESSAGE.size and (more := line.recv(_MESSAGE.size - len(message))):
        message += more
    return message


def _late(task: Task, who: str, timeout: float) -> RankFailure:
    return RankFailure(
        f"{who} did not arrive at gs.init within {timeout:g} s, but all {task.size} tasks of "
        f"{task.launcher} must. If one is only slow, raise gs.init(timeout=...). If this process "
        "is a job of its own, set WORLD_SIZE=1."
        + ("" if task.on_one_host else " MASTER_ADDR, if set, must be the host of rank 0.")
    )
