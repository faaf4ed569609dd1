"""A gather with no planning round, on transports that can read any remote row directly."""

from typing import Any

import torch
from torch import Tensor

from .._control import header, operation
from .._engine import Call, Plan, checked_ids, gather, planned, scatter
from .._job import current_job
from .._kernels import plain, refuse_capture
from ..partition import Partition
from ..transport import Unavailable


def fetch(x: Tensor, index: Tensor, partition: Partition, out_of_range: str) -> Tensor:
    """Collective. Only a backward builds the plan, since a scatter needs one."""
    job = current_job()
    refuse_capture(job.device)
    with job.graph.checking():
        ids = checked_ids(index, partition.total, out_of_range).to(job.device)
    grad = x.requires_grad and torch.is_grad_enabled()
    call = header("dist_gather", dtype=x.dtype, row_shape=tuple(x.shape[1:]), requires_grad=grad)
    number = job.graph.check_collective(call)
    job.transports.streams.follow()
    try:
        return _Fetch.apply(x, ids.clone() if grad else ids, partition, job, number)
    except Unavailable:  # no room for all of x, but a plan needs room only for the rows that travel
        return gather(Call("dist_gather"), x, planned(Plan(ids, partition)).handle, len(ids), False)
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
        plan, call = (
            planned(Plan(ctx.ids, ctx.partition)),
            Call("dist_gather.backward", "graph", ctx.origin),
        )
        return scatter(call, grad, plan.handle, plan.rows, "sum"), *[None] * 4
