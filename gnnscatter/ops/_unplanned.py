"""A gather with no planning round, on transports that can read any remote row directly."""

from typing import Any

import torch
from torch import Tensor

from .._operator import PLAIN
from ..control import header, operation
from ..kernels import plain, refuse_capture
from ..mesh import Mesh
from ..partition import Partition
from ..plan import Plan, _checked_ids
from ..transport._interface import Unavailable


def fetch(mesh: Mesh, x: Tensor, index: Tensor, partition: Partition, out_of_range: str) -> Tensor:
    """Collective. Only a backward builds the plan, since a scatter needs one."""
    refuse_capture(mesh.device)
    with mesh._graph.checking():
        ids = _checked_ids(index, partition.total, out_of_range).to(mesh.device)
    grad = x.requires_grad and torch.is_grad_enabled()
    call = header("dist_gather", dtype=x.dtype, row_shape=tuple(x.shape[1:]), requires_grad=grad)
    number = mesh._graph.agree(call)
    mesh._courier.streams.follow()
    try:
        return _Fetch.apply(x, ids.clone() if grad else ids, partition, mesh, number)
    except Unavailable:  # no room for all of x, but a plan needs room only for the rows that travel
        return Plan(ids, partition)._gather.apply("dist_gather", x, False)
    except BaseException as error:
        mesh._graph.links.abandon("dist_gather", error)
        raise


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ids: Tensor, partition: Partition, mesh: Any, origin: int
    ) -> Tensor:
        ctx.ids, ctx.partition, ctx.origin = ids, partition, origin
        return mesh._courier.transport.fetch(plain(x), ids, partition)

    @staticmethod
    @operation("dist_gather.backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gather = Plan(ctx.ids, ctx.partition)._gather
        return gather.apply("dist_gather.backward", grad, True, PLAIN, ctx.origin), *[None] * 4
