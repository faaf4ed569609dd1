"""The job: a data x graph grid of ranks."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import math
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._checks import check_choice
from ._compat import grouped_nccl_backends
from ._control import (
    Grid,
    Group,
    PeerConnections,
    Profile,
    World,
    connect,
    gather_objects,
    header,
    host_id,
    joining,
    network,
    reserve_descriptors,
    unused_store,
)
from ._job import AT_INIT, Job, current_job, has_job, replace_job
from ._launchers import Task, has_torchs_variables, launched_task, take
from ._meeting import master_of, meet
from .errors import CollectiveMismatch
from .transport import BUILT_IN, REGISTERED, TransportSelector, Unavailable
from .transport.shm import share_headers, shared_memory_id

__all__ = ["Mesh", "current_mesh", "init", "profile", "shutdown"]

START_SECONDS = 60.0  # a short timeout must still leave the slowest rank time to import torch
_WITH_NCCL = "cpu:gloo,cuda:nccl"
#: Kept for the process's life: a store that rank 0 opened anew would race with the old one.
_stores: dict[Task | str | None, tuple[dist.Store, int, int]] = {}


class Mesh:
    """This rank's place in the job, made by `gs.init`. Reading an attribute is not collective.

    Attributes:
        rank, size: in the whole job. `rank == data_rank * graph_size + graph_rank`.
        graph_rank, graph_size, graph_group: among the ranks that share one graph.
        data_rank, data_size, data_group: among the replicas.
        device: where this rank's rows live.
    """

    def __init__(self, job: Job) -> None:
        self._job, world, graph, data = job, job.world, job.graph, job.data
        self.rank, self.size, self.device = world.rank, world.size, world.device
        self.graph_rank, self.graph_size = graph.rank, graph.size
        self.data_rank, self.data_size = data.rank, data.size
        self.graph_group, self.data_group = graph.process_group, data.process_group

    @property
    def backend(self) -> str:
        """The transport that this rank's graph group uses."""
        return self._job.transports.backend

    @property
    def device_mesh(self) -> DeviceMesh:
        """The same grid as torch's DeviceMesh, with the dimensions "data" and "graph"."""
        return self._job.device_mesh

    def __repr__(self) -> str:
        return (
            f"Mesh(rank={self.rank}, data_size={self.data_size}, graph_size={self.graph_size}, "
            f"backend={self.backend!r}, device={str(self.device)!r})"
        )


def init(
    graph_parallel: int | None = None,
    backend: str = "auto",
    device: str | torch.device = "auto",
    timeout: float = 600.0,
) -> Mesh:
    """Join the job. Collective over all ranks.

    Adopts the default process group if there is one, else joins the processes that torchrun, srun
    or mpirun has started together, else makes a job of one rank.

    Args:
        graph_parallel: the number of ranks that share one graph. Default: all.
        backend: the transport. One asked for by name runs or raises; "auto" takes the fastest that
            works.
        device: "cpu", "cuda" (this rank's card), a numbered card, or "auto" for CUDA if present.
        timeout: how many seconds a rank waits for another before all raise `RankFailure`.
    """
    if has_job():
        raise RuntimeError("gs.init() was called twice; call gs.shutdown() before starting anew")
    joined = dist.is_initialized()
    task, master = _task_and_master(joined)
    ranks = str(task.size) if task else os.environ.get("WORLD_SIZE", "")
    reserve_descriptors(dist.get_world_size() if joined else int(ranks) if ranks.isdecimal() else 1)
    where, memory, problem = torch.device("cpu"), None, None
    try:
        where = _checked_device(device, _local_rank(task, joined))
        _check_options(backend, timeout)
        memory = shared_memory_id()
    except ValueError as error:  # join first, so that all ranks can raise it
        problem, timeout = str(error), START_SECONDS
    seconds = max(timeout, START_SECONDS)
    patience = timedelta(seconds=seconds)
    with contextlib.ExitStack() as cleanup:
        made: list[Any] = []
        if not dist.is_initialized():
            with joining(), _nccl_on(where):
                store, rank, size = _rendezvous(task, seconds)
                store = unused_store(store, rank, size, seconds)
                default = _agreed_library(where, store, task) if task else _library(where)
                dist.init_process_group(default, None, patience, size, rank, store)
            cleanup.callback(_destroy, None)
            made.append(dist.group.WORLD)

        @joining()
        @_nccl_on(where)
        def new_group(ranks: list[list[int]], library: str) -> Any:
            group = dist.new_subgroups_by_enumeration(ranks, patience, library)[0]
            cleanup.callback(_destroy, group)
            made.append(group)
            return group

        rank, size = dist.get_rank(), dist.get_world_size()
        everyone = new_group([list(range(size))], "gloo")
        options = (size if graph_parallel is None else graph_parallel, backend, where.type)
        mine = (problem, options, network(), memory, usable_cores(), _card(where), host_id())
        problems, asked, networks, memories, cores, cards, hosts = zip(
            *gather_objects(mine, everyone), strict=True
        )
        columns = _common_graph_size(problems, asked)
        grid = Grid(rank, size, columns, hosts)
        sockets = connect(everyone, networks, grid.partners(memories), seconds, master)
        connections = PeerConnections(rank, size, sockets, seconds)
        cleanup.callback(connections.close)
        connections.relay_in_background()

        library = _WITH_NCCL if len(set(cards) - {None}) == size else "gloo"
        table = torch.arange(size, device="cpu").view(-1, columns)
        graph = Group("graph", new_group(table.tolist(), library), connections, where, grid)
        data = Group("data", new_group(table.T.tolist(), library), connections, where, grid)
        whole = everyone if library == "gloo" else new_group([list(range(size))], library)
        world = World(whole, graph, data, grid)
        cleanup.callback(_abort_after_failure, made, connections)
        neighbours = [cpus for host, cpus in cores if host == cores[rank][0]]
        spin = len(neighbours) <= len(set().union(*neighbours))
        if task and not joined and "OMP_NUM_THREADS" not in os.environ:
            # Ranks that the launcher has not bound would each start a thread for every core.
            own = cores[rank][1]
            share = len(own) // sum(1 for cpus in neighbours if cpus & own)
            torch.set_num_threads(max(min(share, torch.get_num_threads()), 1))
        for group in graph, data, world:
            cleanup.callback(group.close)
        for group in graph, data:
            share_headers(group, memories, spin)
        for start in AT_INIT:
            start(graph, cleanup)
        one_host = len({networks[peer] for peer in graph.ranks}) == 1
        refusal = None
        try:
            transports = TransportSelector(graph, backend, one_host, spin)
            cleanup.callback(transports.close)
        except Unavailable as error:
            refusal = str(error)
        # A rank that is through this round may fail while others are still in it. They get their
        # mesh all the same, so that the error comes from a call that it has to do with.
        if refusal := next(filter(None, world.all_gather_json(refusal, patient=True)), None):
            connections.leave(True, _rounds_entered(graph, data, world))
            raise RuntimeError(refusal)
        connections.timeout = timeout  # only now: a transport may have had to compile
        replace_job(Job(world, graph, data, transports, cleanup.pop_all()))
    return Mesh(current_job())


def current_mesh() -> Mesh:
    """This rank's place in the job, as `init` returned it. Not collective."""
    return Mesh(current_job())


def shutdown() -> None:
    """Leave the job and release what `init` made. Collective over all ranks.

    It waits for the other ranks, at most for the timeout, and not at all after a failure. An
    adopted process group stays. Without a job it does nothing. On a GPU it raises if one of the
    last plain operands of DistTensors differed between the ranks.
    """
    leave(linger=True)


def profile() -> Profile:
    """Count calls, traffic and time per operation within a `with` block. Not collective.

    Example:
        >>> with gs.profile() as profile:
        ...     step()
        >>> profile.records           # this rank's
        >>> print(profile.summary())  # collective: all ranks'
    """

    def gather(records: list[tuple]) -> list[list[tuple]]:
        world = current_job().world
        world.check_collective(header("profile.summary"))
        return world.all_gather_json(records)

    return Profile(gather)


@atexit.register
def _leave() -> None:
    try:
        leave(linger=False)
    except ValueError:
        # Python prints this, but would report success. So have C call `_exit(1)` once Python has
        # run its other handlers and closed the user's files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        raise


def leave(linger: bool) -> None:
    """Internal. `shutdown`, but unless it is to `linger` it leaves at once, as at an exit."""
    if (job := replace_job(None)) is not None:
        with job.cleanup:
            linger = linger or job.transports.transport.lingers
            job.graph.connections.leave(linger, _rounds_entered(job.graph, job.data, job.world))


def _rounds_entered(*groups: Group) -> dict[str, int]:
    return {group.name: group.current_round().number for group in groups}


def _abort_after_failure(groups: list[Any], connections: PeerConnections) -> None:
    """End NCCL's collectives on the device. Destroying a group would wait for them."""
    if not connections.broken() or not dist.is_initialized():
        return
    if with_nccl := [group for group in groups if "nccl" in dist.get_backend(group)]:
        # One at a time, each abort would wait for the others' kernels.
        with grouped_nccl_backends(with_nccl) as backends:
            for backend in backends:
                backend.abort()


def _destroy(group: dist.ProcessGroup | None) -> None:
    if dist.is_initialized():  # the user may have destroyed them all already
        dist.destroy_process_group(group)


def _task_and_master(joined: bool) -> tuple[Task | None, str | None]:
    """A program that has made its own process group has found the other tasks by itself."""
    task, master = None, os.environ.get("MASTER_ADDR")
    with contextlib.suppress(ValueError) if joined else contextlib.nullcontext():
        if task := launched_task():
            take(task)
            # Its own group may also reach further than the launcher's one host.
            if not (joined and task.on_one_host):
                master = master_of(task)
    return task, master


def _rendezvous(task: Task | None, seconds: float) -> tuple[dist.Store, int, int]:
    port = os.environ.get("MASTER_PORT")
    if not task and (not has_torchs_variables() or (not port and os.environ["WORLD_SIZE"] == "1")):
        return dist.HashStore(), 0, 1
    if (key := task or port) not in _stores:
        _stores[key] = (
            (meet(task, seconds), task.rank, task.size)
            if task
            else next(dist.rendezvous("env://", timeout=timedelta(seconds=600)))
        )
    return _stores[key]


def usable_cores() -> tuple[str, set[int]]:
    """Internal, and not collective. This host's name, and the cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    return socket.gethostname(), set(affinity(0))


def _library(device: torch.device) -> str:
    """For the default group, made before ranks can compare cards. NCCL refuses a shared one."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    own_card = device.type == "cuda" and local_ranks <= torch.cuda.device_count()
    return _WITH_NCCL if own_card else "gloo"


def _agreed_library(device: torch.device, store: dist.Store, task: Task) -> str:
    """Collective. As `_library`, where counting cards would mislead: srun may hide the others'."""
    store.set(f"card/{task.rank}", _card(device) or "")
    if task.rank == 0:
        cards = {store.get(f"card/{rank}") for rank in range(task.size)} - {b""}
        store.set("library", _WITH_NCCL if len(cards) == task.size else "gloo")
    return store.get("library").decode()


@contextlib.contextmanager
def _nccl_on(device: torch.device) -> Iterator[None]:
    """From torch 2.16 on, a new NCCL group takes the card of LOCAL_RANK, not the current one."""
    before = os.environ.get("LOCAL_RANK")
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("LOCAL_RANK", None)
        else:
            os.environ["LOCAL_RANK"] = before


def _card(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _local_rank(task: Task | None, joined: bool) -> int | None:
    """None leaves the card as it is. A program that made its own group may have chosen one."""
    if task and not joined:  # a LOCAL_RANK from the batch script would be the same for all tasks
        return task.local_rank
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return task.local_rank if task and not torch.cuda.is_initialized() else None


def _checked_device(device: str | torch.device, local_rank: int | None) -> torch.device:
    name = str(device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    cards = [f"cuda:{card}" for card in range(torch.cuda.device_count())]
    if name == "cuda" and cards:
        # With `srun --gpus-per-task`, a task sees only its own cards, numbered from 0.
        name = cards[torch.cuda.current_device() if local_rank is None else local_rank % len(cards)]
    if name not in cards:
        raise ValueError(
            f'device must be "auto", "cpu" or a CUDA device that torch sees ({len(cards)} here), '
            f'but is {name!r}; use device="auto"'
        )
    torch.cuda.set_device(name)
    return torch.device(name)


def _check_options(backend: str, timeout: float) -> None:
    check_choice("backend", backend, (*BUILT_IN, *REGISTERED))
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(
            f"timeout must be a positive, finite number of seconds, but is {timeout!r}"
        )


def _common_graph_size(problems: tuple[str | None, ...], asked: tuple[tuple, ...]) -> int:
    if problem := next(filter(None, problems), None):
        raise ValueError(problem)
    for rank, options in enumerate(asked):
        if options != asked[0]:
            raise CollectiveMismatch(
                "all ranks must pass gs.init the same graph_parallel, backend and kind of device, "
                f"but rank 0 has {asked[0]} and rank {rank} has {options}"
            )
    size, columns = len(asked), asked[0][0]
    if not isinstance(columns, int) or columns < 1 or size % columns:
        divisors = [n for n in range(1, size + 1) if size % n == 0]
        raise ValueError(
            f"graph_parallel must divide the job's {size} ranks, but is {columns!r}; "
            f"use one of {divisors}"
        )
    return columns
