"""What the library itself knows of the running job. Users see it through `gs.Mesh`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ._control import Group, World
from .transport import TransportSelector


class Job:
    """This rank's groups along each axis of the mesh, and its graph group's transport."""

    def __init__(
        self,
        world: World,
        graph: Group,
        data: Group,
        transports: TransportSelector,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.world, self.graph, self.data, self.transports = world, graph, data, transports
        self.device, self.cleanup = world.device, cleanup
        self.groups = {"graph": graph, "data": data, "world": world}
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # the DistGraphs that are alive

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(
            [self.data.process_group, self.graph.process_group],
            self.device.type,
            torch.arange(self.world.size).view(self.data.size, self.graph.size),
            mesh_dim_names=("data", "graph"),
        )


_current: Job | None = None
#: Called by `gs.init` on all ranks, with a stack that `gs.shutdown` closes. Each may be collective.
AT_INIT: list[Callable[[Group, contextlib.ExitStack], None]] = []


def current_job() -> Job:
    if _current is None:
        raise RuntimeError(
            "there is no job: call gs.init() first, also for a single process; to use a DistTensor "
            "after gs.shutdown() or outside gs.spawn, take its .full() before"
        )
    return _current


def has_job() -> bool:
    return _current is not None


@contextlib.contextmanager
def without_job() -> Iterator[None]:
    """Whatever needs other ranks raises in the block, before it sends anything."""
    job = replace_job(None)
    try:
        yield
    finally:
        replace_job(job)


def replace_job(job: Job | None) -> Job | None:
    """Make `job` the current one, and return the one that was."""
    global _current
    previous, _current = _current, job
    return previous
