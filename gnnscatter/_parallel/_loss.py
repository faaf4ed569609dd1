"""The loss of one process, from the losses of many."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_tensor
from .._control import header, operation
from .._engine import AXES, Call, Collective, Mark, check_each_mean, checking, mark
from .._job import current_job
from ..comm import mean_of_ranks, sum_in_place
from ..tensor import DistTensor
from ._averaging import averaged_below

_CALL = Call("mean_loss", "world")
check_each_mean(averaged_below)


class _Mean(Collective):
    """The mean, and the number of entries on all ranks. The first `kept` dimensions are a batch."""

    schema = "mean_loss(Tensor losses, int kept) -> (Tensor, Tensor)"

    def run(self, call: Call, grad: bool, losses: Tensor, kept: int) -> tuple[Tensor, Tensor]:
        world, losses, batch = current_job().world, losses.detach(), losses.shape[:kept]
        fields: dict[str, Any] = {"batch": tuple(batch)} if kept else {}
        world.check_collective(header(call.name, dtype=losses.dtype, requires_grad=grad, **fields))
        totals = losses.new_full(
            (batch.numel() + 1,), losses.shape[kept:].numel(), dtype=torch.float64
        )
        if kept:
            totals[:-1] = losses[..., None].flatten(kept).sum(-1, dtype=torch.float64).view(-1)
        else:
            totals[0] = losses.sum(dtype=torch.float64)
        sum_in_place(world, totals)
        sums, count = totals[:-1].view(batch), totals[-1]
        return (sums / count).to(losses.dtype), count.clone()

    def fake(self, losses: Tensor, kept: int) -> tuple[Tensor, Tensor]:
        return losses.new_empty(losses.shape[:kept]), losses.new_empty((), dtype=torch.float64)

    def save(self, ctx: Any, result: tuple[Tensor, Tensor], losses: Tensor) -> tuple:
        ctx.shape, ctx.count = losses.shape[ctx.args[0] :], result[1]
        return ()

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (_share(ctx.call, grad, ctx.count, list(ctx.shape)),)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(ctx.call, tangent, *ctx.args)[0]

    def vmap(self, batch: Any, dims: Any, call: Call, losses: Tensor, kept: int) -> tuple:
        return self(call, losses.movedim(dims[0], 0), kept + 1), (0, None)


_mean = _Mean()


class _Share(Collective):
    """Each entry's share of the mean's gradient. Only its own derivative communicates."""

    schema = "mean_loss_share(Tensor grad_of_mean, Tensor count, SymInt[] shape) -> Tensor"

    def run(self, call: Call, _: bool, grad: Tensor, count: Tensor, shape: Sequence[int]) -> Tensor:
        return self.fake((grad.detach() / count).to(grad.dtype), None, shape)

    def fake(self, grad: Tensor, count: Any, shape: Sequence[int]) -> Tensor:
        return (
            grad.reshape(*grad.shape, *[1] * len(shape), 1)[..., 0]
            .clone()
            .expand((*grad.shape, *shape))
        )

    def save(self, ctx: Any, result: Tensor, grad: Tensor) -> tuple:
        ctx.kept = grad.dim()
        return ()

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (_mean(ctx.call, grad, ctx.kept)[0],)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(ctx.call, tangent, *ctx.args)

    def vmap(self, batch: Any, dims: Any, call: Call, grad: Tensor, *args: Any) -> tuple:
        return self(call, grad.movedim(dims[0], 0), *args), 0


_share = _Share()


@operation("mean_loss", traceable=True)
def mean_loss(losses: Tensor | DistTensor) -> Tensor:
    """The mean of all entries of `losses` on all ranks. Collective over all ranks.

    Every rank gets the same value, and its backward gives this rank's share of the gradient, which
    `DataParallel` then sums. Ranks may hold different numbers of entries, or none.

    Example:
        >>> gs.mean_loss(F.cross_entropy(logits, labels, reduction="none")).backward()
    """
    with checking("world"):
        local = losses.local if isinstance(losses, DistTensor) else losses
        if not check_tensor("losses", local, dual=True).is_floating_point():
            raise TypeError(f"losses must be floating point, but are {local.dtype}; use .float()")
    loss = _mean(_CALL, local, 0)[0]
    return mark(loss, Mark.LOSS | Mark.MEAN) if current_job().world.size > 1 else loss


class _Once(Collective):
    """The value itself. As with `_Mean`, its gradient is the full one on every rank."""

    schema = "count_once(Tensor value) -> Tensor"
    communicates = False

    def run(self, call: Call, _: bool, value: Tensor) -> Tensor:
        return value.detach().clone()

    def fake(self, value: Tensor) -> Tensor:
        return torch.empty_like(value)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (_part(ctx.call, grad),)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(ctx.call, tangent)

    def vmap(self, batch: Any, dims: Any, call: Call, value: Tensor) -> tuple:
        return self(call, value), dims[0]


class _Part(_Once):
    """A rank's share of that gradient. Only its own derivative communicates."""

    schema = "count_once_share(Tensor grad_of_value) -> Tensor"

    def run(self, call: Call, _: bool, grad: Tensor) -> Tensor:
        return grad.detach() / current_job().groups[call.axis].size

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (_once(ctx.call, mean_of_ranks(ctx.call, grad)),)


_once, _part = _Once(), _Part()


def count_once(value: Tensor, axis: str = "graph") -> Tensor:
    """A value that all ranks of the axis hold, ready to be differentiated by each. Not collective.

    The result equals `value`, and gives it this rank's share of the gradient. A second derivative
    of a function that is not linear in the result is collective over the axis.

    Example:
        >>> (gradient,) = torch.autograd.grad(gs.count_once(energy.sum()), pos, create_graph=True)
    """
    check_choice("axis", axis, AXES)
    value, ranks = check_tensor("value", value, dual=True), current_job().groups[axis].size
    if ranks == 1 or not value.is_floating_point():
        return value
    return mark(_once(Call("count_once", axis), value), Mark.LOSS)
