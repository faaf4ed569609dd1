"""The loss of one process, from the losses of many."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_tensor
from .._control import Group, header, operation
from .._job import current_job
from ..comm import sum_in_place
from ..tensor import DistTensor


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, losses: Tensor, world: Group) -> Tensor:
        totals = losses.new_full((2,), losses.numel(), dtype=torch.float64)
        totals[0] = losses.sum(dtype=torch.float64)
        sum_in_place(world, totals)
        ctx.shape, ctx.count = losses.shape, totals[1]
        return (totals[0] / totals[1]).to(losses.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Share.apply(grad, ctx.count, ctx.shape), None


class _Share(torch.autograd.Function):
    """Each entry's share of the mean's gradient. Its own derivative is a mean over all ranks."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, count: Tensor, shape: torch.Size) -> Tensor:
        return (grad / count).to(grad.dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return mean_loss(grad), None, None


@operation("mean_loss")
def mean_loss(losses: Tensor | DistTensor) -> Tensor:
    """The mean of all entries of `losses` on all ranks. Collective over all ranks.

    Every rank gets the same value, and its backward gives this rank's share of the gradient, which
    `DataParallel` then sums. Ranks may hold different numbers of entries, or none.

    Example:
        >>> gs.mean_loss(F.cross_entropy(logits, labels, reduction="none")).backward()
    """
    world = current_job().world
    with world.checking():
        local = check_tensor("losses", losses.local if isinstance(losses, DistTensor) else losses)
        if not local.is_floating_point():
            raise TypeError(f"losses must be floating point, but are {local.dtype}; use .float()")
    grad = local.requires_grad and torch.is_grad_enabled()
    world.check_collective(header("mean_loss", dtype=local.dtype, requires_grad=grad))
    return _Mean.apply(local, world)
