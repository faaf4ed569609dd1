"""Checked, differentiable collectives over torch.distributed.

Each private function here starts a collective and returns the function that completes it. They come
in adjoint pairs, so derivatives of any order follow.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_choice, check_count, check_dim
from .._control import Group, count_sent, header, operation
from .._job import current_job
from .._kernels import ACCUMULATOR
from ..partition import Partition
from ._handle import result_or_handle
from ._heap_sum import summed_on_heap
from ._wire import allocate, as_bytes, check_sendable, describe

_Finish = Callable[[], Tensor]
_Sizes = Sequence[int] | Partition | None
_SUMMED_AS = {
    **ACCUMULATOR,
    **dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool), torch.int64),
}


def named_group(axis: str) -> Group:
    job = current_job()
    groups = {"graph": job.graph, "data": job.data, "world": job.world}
    check_choice("axis", axis, groups)
    return groups[axis]


def axis_group(axis: str) -> Group:
    with current_job().graph.checking():
        return named_group(axis)


def check_rank(name: str, value: object, group: Group) -> int:
    if (rank := check_count(name, value)) >= group.size:
        raise ValueError(
            f"{name} must be less than the {group.name} axis's {group.size} ranks, but is {rank}; "
            "ranks are numbered within the axis"
        )
    return rank


def sum_in_place(group: Group, tensor: Tensor) -> None:
    """Collective, after `check_collective`; on the graph group's ranks, only once after each."""
    if not summed_on_heap(group, tensor):
        _start_sum(group, tensor)()


@operation("all_reduce")
def all_reduce(
    t: Tensor, axis: str = "graph", *, reduce: str = "sum", async_op: bool = False
) -> Any:
    """The "sum", "mean", "max" or "min" of `t` over the ranks of an axis. Collective over it.

    The backward is an all-reduce too, which gives the gradients of one process when the step ends
    in `gs.mean_loss`. Ties share the gradient equally. The mean of integers is rounded down.
    """
    group, op = axis_group(axis), "all_reduce"
    with group.checking():
        check_choice("reduce", reduce, ("sum", "mean", "max", "min"))
        _check_summable(t, group)
    if reduce in ("sum", "mean"):
        return result_or_handle(_all_reduce(op, t, group, 0, reduce), op, async_op)
    number = _agree(op, t, group, 0, reduce=reduce, shape=tuple(t.shape))
    stacked = _all_gather(op, t[None], group, number, [1] * group.size)
    pick = torch.amax if reduce == "max" else torch.amin
    return result_or_handle(lambda: pick(stacked(), 0), op, async_op)


@operation("all_gather")
def all_gather(t: Tensor, axis: str = "graph", *, dim: int = 0, async_op: bool = False) -> Any:
    """All ranks' `t`, joined along `dim` in rank order. Collective over the axis; differentiable.

    Ranks may hold different numbers of rows, or none. A scalar counts as one row.
    """
    group, op = axis_group(axis), "all_gather"
    with group.checking():
        t = torch.atleast_1d(check_sendable("t", t, group))
        dim = check_dim("t", t, dim)
    rows = t.movedim(dim, 0)
    number = _agree(op, rows, group, 0, dim=dim)
    joined = _all_gather(op, rows, group, number, group.all_gather_json(len(rows)))
    return result_or_handle(lambda: _restored(joined(), dim), op, async_op)


@operation("reduce_scatter")
def reduce_scatter(
    t: Tensor, sizes: _Sizes = None, axis: str = "graph", *, dim: int = 0, async_op: bool = False
) -> Any:
    """This rank's rows of the sum of all ranks' `t`. Collective over the axis; differentiable.

    Rank r gets `sizes[r]` rows along `dim`. The default is `gs.Partition.even`.
    """
    group, op = axis_group(axis), "reduce_scatter"
    with group.checking():
        dim = check_dim("t", _check_summable(t, group), dim)
        counts = _checked_sizes(sizes, t.shape[dim], group)
    rows = t.movedim(dim, 0)
    number = _agree(op, rows, group, 0, dim=dim, sizes=counts)
    summed = _reduce_scatter(op, rows, group, number, counts)
    return result_or_handle(lambda: _restored(summed(), dim), op, async_op)


@operation("all_to_all")
def all_to_all(
    t: Tensor | Sequence[Tensor],
    sizes: _Sizes = None,
    axis: str = "graph",
    *,
    dim: int = 0,
    async_op: bool = False,
) -> Any:
    """Send each rank its own rows. Collective over the axis; differentiable.

    `t` is a list with a tensor for each rank, and the result a list with one from each. Or `t` is
    one tensor, of which rank r gets the next `sizes[r]` rows along `dim` (default: an even split),
    and the result is joined in rank order. No rank needs to know what it will receive.
    """
    group, op, listed = axis_group(axis), "all_to_all", isinstance(t, list | tuple)
    with group.checking():
        if isinstance(t, list | tuple):
            t, sizes = _joined(t, sizes, dim, group), [part.shape[dim] for part in t]
        whole = check_sendable("t", t, group)
        dim = check_dim("t", whole, dim)
        sends = _checked_sizes(sizes, whole.shape[dim], group)
    rows = whole.movedim(dim, 0)
    number = _agree(op, rows, group, 0, dim=dim)
    receives = group.all_to_all_json(sends)
    arrived = _all_to_all(op, rows, group, number, sends, receives)

    def finish() -> Tensor | list[Tensor]:
        out = _restored(arrived(), dim)
        return list(out.split(receives, dim)) if listed else out

    return result_or_handle(finish, op, async_op)


@operation("broadcast")
def broadcast(
    t: Tensor | None, src: int = 0, axis: str = "graph", *, async_op: bool = False
) -> Any:
    """Rank `src`'s tensor, on every rank. Collective over the axis; differentiable.

    The other ranks pass None, or any tensor: its values are not used, and its gradient is zero.
    """
    group, op = axis_group(axis), "broadcast"
    with group.checking():
        src = check_rank("src", src, group)
        if t is not None or group.rank == src:
            check_sendable("t", t, group)
    number = group.check_collective(
        header(op, axis=axis, src=src, grad_enabled=torch.is_grad_enabled())
    )
    description, grad = group.all_gather_json(
        None if t is None else (describe(t), t.requires_grad)
    )[src]
    out, work = allocate(description, group.device), None
    if t is not None and group.rank == src:
        out.copy_(t.detach())
        count_sent((len(out) if out.dim() else 1) * (group.size - 1), out.nbytes * (group.size - 1))
    if group.size > 1:
        work = dist.broadcast(as_bytes(out), group.ranks[src], group.process_group, async_op=True)
    # Every rank takes part in the backward, if the source does.
    like = t if t is not None and t.requires_grad and grad else torch.empty(0, requires_grad=grad)

    def adjoint(name: str, grad: Tensor) -> Tensor:
        total = _all_reduce(name, grad, group, number)()
        if group.rank == src:
            return total
        # Zeros that depend on the sum, for the sake of a second derivative.
        return total.flatten()[:0].sum().to(like).expand(like.shape)

    finish = _differentiable(op, like, _awaiting(group, work, out), adjoint)
    return result_or_handle(finish, op, async_op)


@operation("barrier")
def barrier(axis: str = "graph", *, async_op: bool = False) -> Any:
    """Return when all ranks of the axis have called it. Collective over it.

    Like every collective it meets the other ranks as it starts, so its handle is already complete.
    """
    axis_group(axis).check_collective(header("barrier", axis=axis))
    return result_or_handle(lambda: None, "barrier", async_op)


def _all_reduce(op: str, t: Tensor, group: Group, origin: int, reduce: str = "sum") -> _Finish:
    number = _agree(op, t, group, origin, reduce=reduce, shape=tuple(t.shape))
    total = t.detach().to(_SUMMED_AS[t.dtype], copy=True, memory_format=torch.contiguous_format)
    summed = _start_sum(group, total)

    def finish() -> Tensor:
        summed()
        if reduce == "mean":
            total.div_(group.size, rounding_mode=None if t.is_floating_point() else "floor")
        return total.to(t.dtype)

    return _differentiable(
        op, t, finish, lambda name, grad: _all_reduce(name, grad, group, number, reduce)()
    )


def _all_gather(op: str, t: Tensor, group: Group, number: int, sizes: Sequence[int]) -> _Finish:
    copies = t.detach().expand(group.size, *t.shape).flatten(0, 1)

    def adjoint(name: str, grad: Tensor) -> Tensor:
        return _reduce_scatter(name, grad, group, _agree(name, grad, group, number), sizes)()

    return _differentiable(op, t, _move(group, copies, [len(t)] * group.size, sizes), adjoint)


def _reduce_scatter(op: str, t: Tensor, group: Group, number: int, sizes: Sequence[int]) -> _Finish:
    arrived = _move(group, t, sizes, [sizes[group.rank]] * group.size)

    def finish() -> Tensor:
        parts = arrived().unflatten(0, (group.size, sizes[group.rank]))
        return parts.sum(0, dtype=_SUMMED_AS.get(t.dtype)).to(t.dtype)

    def adjoint(name: str, grad: Tensor) -> Tensor:
        return _all_gather(name, grad, group, _agree(name, grad, group, number), sizes)()

    return _differentiable(op, t, finish, adjoint)


def _all_to_all(
    op: str, t: Tensor, group: Group, number: int, sends: Sequence[int], receives: Sequence[int]
) -> _Finish:
    def adjoint(name: str, grad: Tensor) -> Tensor:
        return _all_to_all(name, grad, group, _agree(name, grad, group, number), receives, sends)()

    return _differentiable(op, t, _move(group, t, sends, receives), adjoint)


def _agree(op: str, t: Tensor, group: Group, origin: int, **fields: object) -> int:
    if "shape" not in fields:
        fields["row_shape"] = tuple(t.shape[1:])
    grad = t.requires_grad and torch.is_grad_enabled()
    call = header(
        op, axis=group.name, **fields, dtype=t.dtype, device=t.device.type, requires_grad=grad
    )
    return group.check_collective(call, origin)


def _start_sum(group: Group, tensor: Tensor) -> _Finish:
    work = None
    if group.size > 1:
        count_sent(0, 2 * tensor.nbytes * (group.size - 1) // group.size)  # as a ring sends
        work = dist.all_reduce(tensor, group=group.process_group, async_op=True)
    return _awaiting(group, work, tensor)


def _move(group: Group, t: Tensor, sends: Sequence[int], receives: Sequence[int]) -> _Finish:
    """After `check_collective`. An all-to-all: no other takes uneven sizes on every backend."""
    out, work = t.new_empty(sum(receives), *t.shape[1:]), None
    size, rows = t.itemsize * math.prod(t.shape[1:]), len(t) - sends[group.rank]
    count_sent(rows, rows * size)
    if group.size == 1:
        out.copy_(t.detach())
    elif size:
        splits = [n * size for n in receives], [n * size for n in sends]
        work = dist.all_to_all_single(
            as_bytes(out), as_bytes(t), *splits, group.process_group, async_op=True
        )
    return _awaiting(group, work, out)


def _awaiting(group: Group, work: Any, out: Tensor) -> _Finish:
    if work is None:
        return lambda: out
    op = group.op
    group.transfers.add(work)

    def finish() -> Tensor:
        group.finish(work, out.device, op)
        group.transfers.discard(work)
        return out

    return finish


class _Adjoint(torch.autograd.Function):
    """Gives a finished result its derivative."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, finish: _Finish, name: str, adjoint: Callable) -> Tensor:
        ctx.name, ctx.adjoint = name, adjoint
        return finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return operation(ctx.name)(ctx.adjoint)(ctx.name, grad), None, None, None


def _differentiable(
    op: str, t: Tensor, finish: _Finish, adjoint: Callable[[str, Tensor], Tensor]
) -> _Finish:
    if not (t.requires_grad and torch.is_grad_enabled()):
        return finish
    name = op.removesuffix(".backward") + ".backward"

    def attached() -> Tensor:
        with torch.enable_grad():  # as when the ranks agreed
            return _Adjoint.apply(t, finish, name, adjoint)

    return attached


def _restored(rows: Tensor, dim: int) -> Tensor:
    return rows.movedim(0, dim).contiguous() if dim else rows


def _check_summable(t: object, group: Group) -> Tensor:
    if (tensor := check_sendable("t", t, group)).dtype not in _SUMMED_AS:
        raise TypeError(
            "t must hold float64, float32, bfloat16, float16 or integers, but holds "
            f"{tensor.dtype}; convert it"
        )
    return tensor


def _checked_sizes(sizes: _Sizes, rows: int, group: Group) -> tuple[int, ...]:
    if sizes is None:
        return Partition.even(rows, group.size).sizes
    split = sizes if isinstance(sizes, Partition) else Partition(sizes)
    if len(split.sizes) != group.size or split.total != rows:
        raise ValueError(
            f"sizes must split t's {rows} rows among the {group.name} axis's {group.size} ranks, "
            f"but is {list(split.sizes)}"
        )
    return split.sizes


def _joined(parts: Sequence[Tensor], sizes: _Sizes, dim: int, group: Group) -> Tensor:
    if len(parts) != group.size or sizes is not None:
        raise ValueError(
            f"a list needs a tensor for each of the {group.name} axis's {group.size} ranks and no "
            f"sizes, but has {len(parts)} with sizes={sizes}"
        )
    kinds = []
    for rank, part in enumerate(parts):
        along = check_dim(f"t[{rank}]", check_sendable(f"t[{rank}]", part, group), dim)
        kinds.append((part.dtype, part.device, [*part.shape[:along], *part.shape[along + 1 :]]))
        if kinds[-1] != kinds[0]:
            raise ValueError(
                f"the tensors may differ only in their number of rows, but t[0] has {kinds[0]} "
                f"and t[{rank}] has {kinds[-1]}; use gs.comm.sendrecv for unlike tensors"
            )
    return torch.cat(list(parts), dim)
