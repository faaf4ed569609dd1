"""The process group that DDP is given, so that its own collectives fail as all others do."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import not_compiled, work_from_future
from .._control import Group, header


def completed(value: Any, device: torch.device) -> torch.futures.Future:
    future: torch.futures.Future = torch.futures.Future(
        devices=[device] if device.type == "cuda" else None
    )
    future.set_result(value)
    return future


class CheckedGroup(dist.ProcessGroup):
    """DDP broadcasts its buckets' order and sums a map of the used parameters from C++.

    On a plain process group those calls would have no header and no deadline, and name no rank.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg, arg-type]
        self._group = group

    def getBackendName(self) -> str:
        return "gnnscatter"

    @not_compiled
    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        return self._run("allreduce", tensors, options)

    @not_compiled
    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        return self._run("broadcast", tensors, options)

    def _run(self, name: str, tensors: list[Tensor], options: Any) -> dist.Work:
        group, (tensor,) = self._group, tensors
        group.check_collective(
            header(f"DataParallel ({name})", dtype=tensor.dtype, size=tensor.numel())
        )
        options.asyncOp = True
        group.finish(getattr(group.process_group, name)(tensors, options), tensor.device)
        return work_from_future(completed(tensors, tensor.device))
