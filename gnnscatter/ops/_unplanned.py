"""A gather with no planning round, on transports that can read any remote row directly."""

from typing import Any

import torch
from torch import Tensor

from .._control import header, operation
from .._engine import PLAIN, Plan, _checked_ids
from .._job import Job
from .._kernels import plain, refuse_capture
from ..partition import Partition
from ..transport import Unavailable


def fetch(job: Job, x: Tensor, index: Tensor, partition: Partition, out_of_range: str) -> Tensor:
    """Collective. Only a backward builds the plan, since a scatter needs one."""
    refuse_capture(job.device)
    with job.graph.checking():
        ids = _checked_ids(index, partition.total, out_of_range).to(job.device)
    grad = x.requires_grad and torch.is_grad_enabled()
    call = header("dist_gather", dtype=x.dtype, row_shape=tuple(x.shape[1:]), requires_grad=grad)
    number = job.graph.check_collective(call)
    job.transports.streams.follow()
    try:
        return _Fetch.apply(x, ids.clone() if grad else ids, partition, job, number)
    except Unavailable:  # no room for all of x, but a plan needs room only for the rows that travel
        return Plan(ids, partition)._gather.apply("dist_gather", x, False)
    except BaseException as error:
        job.graph.connections.abandon("dist_gather", error)
        raise


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ids: Tensor, partition: Partition, job: Any, origin: int
    ) -> Tensor:
        ctx.ids, ctx.partition, ctx.origin = ids, partition, origin
        return job.transports.transport.fetch(plain(x), ids, partition)

    @staticmethod
    @operation("dist_gather.backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gather = Plan(ctx.ids, ctx.partition)._gather
        return gather.apply("dist_gather.backward", grad, True, PLAIN, ctx.origin), *[None] * 4
