"""A gather with no planning round, on transports that can read any remote row directly."""

from typing import Any

import torch
from torch import Tensor

from .._control import operation
from .._engine import PLAIN, Plan, _checked_ids, fetch_rows
from .._job import Job
from .._kernels import refuse_capture
from ..partition import Partition


def fetch(job: Job, x: Tensor, index: Tensor, partition: Partition, out_of_range: str) -> Tensor:
    """Collective. Only a backward builds the plan, since a scatter needs one."""
    refuse_capture(job.device)
    with job.graph.checking():
        ids = _checked_ids(index, partition.total, out_of_range).to(job.device)
    grad = x.requires_grad and torch.is_grad_enabled()
    y = fetch_rows(job, x, ids, partition, grad)
    if y is None:
        return Plan(ids, partition)._gather.apply("dist_gather", x, False)
    return _Fetch.apply(x, ids.clone(), partition, [y], job.graph.calls) if grad else y


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ids: Tensor, partition: Partition, result: list[Tensor], origin: int
    ) -> Tensor:
        ctx.ids, ctx.partition, ctx.origin = ids, partition, origin
        return result[0]

    @staticmethod
    @operation("dist_gather.backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gather = Plan(ctx.ids, ctx.partition)._gather
        return gather.apply("dist_gather.backward", grad, True, PLAIN, ctx.origin), *[None] * 4
