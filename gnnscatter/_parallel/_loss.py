"""The loss of one process, from the losses of many."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backward import this_backward
from .._checks import check_choice, check_tensor
from .._control import header, operation
from .._gradients import check_equal, counted_once, note_shares
from .._job import current_job
from .._level import in_model_code, level
from .._torchlib import AXES, Call, Collective, checking
from ..comm import all_reduce_op, sum_in_place
from ..tensor import (
    RankLocalWhole,
    RowShardedTensor,
    WholeTensor,
    as_shares,
    rank_local_whole,
    run_on_whole,
)

_CALL = Call("mean_loss", "world")
_REDUCED = (
    "mean_loss weighs all entries of all ranks alike, but got a single number that differs between "
    'the ranks of a graph group; pass the unreduced losses, as with reduction="none"'
)
_NOT_WHOLE = (
    "a whole DistTensor must be equal on the ranks of a graph group, but this one has met each "
    "rank's own plain rows; compute with its .local, or with DistTensors throughout"
)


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
        backward = this_backward()
        backward.deal_shares()
        backward.loss_axes.add(call.axis)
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
def mean_loss(losses: Tensor) -> Tensor:
    """The mean of all entries of `losses` on all ranks, replicas included. Collective over all.

    For this rank's plain rows, its backward gives each rank a share of the gradient, which
    `DataParallel` then sums. Ranks may hold different numbers of entries, or none. The result is
    whole, so a penalty on the parameters may be added to it. DistTensors need it only to weigh
    replicas by their numbers of entries.

    Example:
        >>> gs.mean_loss(F.cross_entropy(logits, labels, reduction="none")).backward()
    """
    job, is_eager = current_job(), not torch.compiler.is_compiling()
    with checking("world"):
        if not isinstance(losses, RowShardedTensor):
            check_tensor("losses", losses, dual=True)
        if not losses.is_floating_point():
            raise TypeError(f"losses must be floating point, but are {losses.dtype}; use .float()")
    if is_eager and level.inside_rule:
        return _by_true_adjoints(losses)
    if is_eager and in_model_code() and type(losses) is Tensor:
        losses = run_on_whole(Tensor.clone, (losses,), {})
    if isinstance(losses, RowShardedTensor | WholeTensor):
        if job.data.size == 1:
            if isinstance(losses, WholeTensor):
                check_equal(_CALL, losses.plain().detach(), "graph", _NOT_WHOLE)
            return (losses.sum(dtype=torch.float64) / losses.numel()).to(losses.dtype)
        local = losses.local
    else:
        local = as_shares(losses)
        if local.dim() == 0 and job.graph.size > 1:
            check_equal(_CALL, local.detach(), "graph", _REDUCED)
    note_shares(local, "world")
    return rank_local_whole(_mean(_CALL, local, 0)[0], "world", True)


def _by_true_adjoints(losses: Tensor) -> Tensor:
    """Collective. In a rule, a whole result gets a share of its gradient from each rank."""
    total = losses.sum(dtype=torch.float64)
    both = all_reduce_op(_CALL, torch.stack([total, torch.full_like(total, losses.numel())]), "sum")
    return (both[0] / both[1]).to(losses.dtype)


def count_once(value: Tensor, axis: str = "graph") -> Tensor:
    """A plain value that all ranks of the axis hold, ready to be differentiated. Not collective.

    The result equals `value`, and gives it this rank's share of the gradient. A second derivative
    of a function that is not linear in the result is collective over the axis. A DistTensor of the
    whole-graph level counts once as it is.

    Example:
        >>> energy = gs.count_once(gs.comm.all_reduce(per_node.sum()))
        >>> (gradient,) = torch.autograd.grad(energy, pos, create_graph=True)
    """
    check_choice("axis", axis, AXES)
    job = current_job()
    if isinstance(value, WholeTensor):
        if axis == "graph" or job.data.size == 1:
            return value
        value = value.local
    if (
        isinstance(value, RankLocalWhole)
        and type(value).counted
        and type(value).over in (axis, "world")
    ):
        return value
    value = as_shares(check_tensor("value", value, dual=True))
    if job.world.size == 1 or not value.is_floating_point():
        return value
    note_shares(value, axis)
    return rank_local_whole(counted_once(Call("count_once", axis), value), axis, True)
