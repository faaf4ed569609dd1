"""Checked, differentiable collectives over torch.distributed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_choice, check_tensor
from ..control import Group, count_sent, header, operation
from ..kernels import ACCUMULATOR
from ..mesh import _mesh


def axis_group(axis: str) -> Group:
    mesh = _mesh()
    groups = {"graph": mesh._graph, "data": mesh._data, "world": mesh._world}
    with mesh._graph.checking():
        check_choice("axis", axis, groups)
    return groups[axis]


def sum_in_place(group: Group, tensor: Tensor) -> None:
    """Collective, after `agree`."""
    if group.size > 1:
        count_sent(0, 2 * tensor.nbytes * (group.size - 1) // group.size)  # as a ring sends
        work = dist.all_reduce(tensor, group=group.process_group, async_op=True)
        group.finish(work, tensor.device)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, group: Group, number: int) -> Tensor:
        ctx.group, ctx.number = group, number
        wide = ACCUMULATOR.get(t.dtype, t.dtype)
        total = t.to(wide, copy=True, memory_format=torch.contiguous_format)
        sum_in_place(group, total)
        return total.to(t.dtype)

    @staticmethod
    @operation("all_reduce.backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _all_reduce("all_reduce.backward", grad, ctx.group, ctx.number), None, None


def _all_reduce(op: str, t: Tensor, group: Group, origin: int) -> Tensor:
    grad = t.requires_grad and torch.is_grad_enabled()
    call = header(op, axis=group.name, dtype=t.dtype, shape=tuple(t.shape), requires_grad=grad)
    return _AllReduce.apply(t, group, group.agree(call, origin))


@operation("all_reduce")
def all_reduce(t: Tensor, axis: str = "graph") -> Tensor:
    """The sum of `t` over the ranks of an axis, as a new tensor. Collective over that axis.

    `axis` is "graph", "data" or "world". The backward is an all-reduce too, which gives the
    gradients of one process when the step ends in `gs.mean_loss`.
    """
    group = axis_group(axis)
    with group.checking():
        check_tensor("t", t)
    return _all_reduce("all_reduce", t, group, 0)
