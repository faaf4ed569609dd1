"""What rules are written with: taking operands' rows, and making tensors of the results.

Everything here is for use inside a rule, where a plain tensor is whole and gets a share of its
gradient from each rank.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._compat import replaying_views, was_made_since, without_torch_function
from .._control import note_held, operation
from .._job import current_job
from .._level import level
from .._plan import Plan
from .._torchlib import Call
from ..comm import all_reduce_op
from ._layout import Layout, gathered
from ._provenance import pass_on
from ._tensor import RowShardedTensor, shape_of, wrap_local_rows
from ._trees import map_tensors, tensors_in

_SUM = Call("sum over rows")
ALL_ROWS = "all ranks' rows"


class Unsupported(NotImplementedError):
    """No rule computes this while the rows stay spread. It is raised before anything is changed."""


def running_modules(left: Iterable[Any] = ()) -> str:
    """For a message. `left` are the frames that an exception has left, the innermost first."""
    owners = (frame.f_locals.get("self") for frame in (*left, *_frames()))
    names = dict.fromkeys(type(owner).__name__ for owner in owners if isinstance(owner, nn.Module))
    return " in ".join(names) or "this code"


def raise_unsupported(what: str, left: Iterable[Any] = ()) -> NoReturn:
    """All ranks run the same code on the same shapes, so all of them arrive here."""
    if level.call is not None and level.call.is_rank_local:
        other = (
            "spread the data with gs.distribute, whose tensors are made whole where they must be"
        )
    else:
        other = "give it x.full(), or apply it to each rank's rows with x.map"
    raise Unsupported(
        f"{running_modules(left)} uses {what}, which gnnscatter cannot compute "
        "exactly on rows that are spread over ranks; if its module treats each row alone, name "
        f"that in gs.parallelize(model, row_wise=[...]), or else {other}"
    )


def _frames() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def split(local: Tensor, rows: Layout, axis: int) -> RowShardedTensor:
    """The result has a place of its own in autograd's graph: a view's, unless `local` is new.

    A change in place of a view would copy its gradient several times.
    """
    with without_torch_function():
        node: Any = local.grad_fn
        is_new = was_made_since(local, level.first_node)
        if is_new and type(local) is Tensor and __name__ not in node.metadata:
            node.metadata[__name__] = True
            return wrap_local_rows(local, rows, axis)
        with replaying_views() if not local.numel() else contextlib.nullcontext():
            view = local.as_subclass(Tensor)
    pass_on(local, view)
    return wrap_local_rows(view, rows, axis)


def split_all(results: Any, rows: Layout, axis: int) -> Any:
    return map_tensors(lambda local: split(local, rows, axis), results)


def locals_in(values: Any) -> Any:
    """The same structure, with this rank's rows for each split tensor."""
    return map_tensors(lambda x: x.own if isinstance(x, RowShardedTensor) else x, values)


def splits_in(*values: Any) -> list[RowShardedTensor]:
    return [x for x in tensors_in(values) if isinstance(x, RowShardedTensor)]


def on_mesh(collective: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Collectives need the mesh's device, but a model on a GPU may also make host tensors."""
    return collective(x.to(current_job().device), *args, **kwargs).to(x.device)


@operation("all_reduce")
def sum_over_ranks(x: Tensor) -> Tensor:
    """Collective."""
    return all_reduce_op(_SUM, x, "sum")


def whole(x: Any) -> Any:
    """Collective, if `x` is split. All rows on every rank."""
    if not isinstance(x, RowShardedTensor):
        return x
    note_held(ALL_ROWS, shape_of(x).numel() * x.itemsize)
    return rows_at(x, torch.arange(x.rows.total, device=x.rows.ids.device))


def rows_at(x: RowShardedTensor, positions: Tensor) -> Tensor:
    """Collective."""
    numbers = x.rows.numbers(positions.to(x.rows.ids.device).long())
    return gathered(x.own, Plan(numbers, x.rows.partition), x.axis)


def rows_of(x: Tensor, rows: Layout, axis: int) -> Tensor:
    """Collective. The part of `x`, whole or split in any way, that `rows` gives this rank."""
    if (size := shape_of(x)[axis]) != rows.total:
        raise RuntimeError(
            f"a tensor of the shape {list(shape_of(x))} meets one with {rows.total} rows in all, "
            f"but has {size} in dimension {axis}; a DistTensor has the sizes of all ranks "
            "together, so pass whole tensors or DistTensors, or compute on x.local"
        )
    if not isinstance(x, RowShardedTensor):
        if x.layout is not torch.strided:
            raise_unsupported("a sparse tensor")
        if x.stride(axis) == 0:
            return x.narrow(axis, 0, len(rows.ids))
        return x.index_select(axis, rows.ids.to(x.device))
    if x.axis != axis:
        raise_unsupported("a result for every pair of rows")
    if rows.same(x.rows):
        return x.own
    if rows.partition == x.rows.partition and rows.knows_ids != x.rows.knows_ids:
        raise ValueError(
            "a DistTensor that was made of plain rows, with no ids, meets one with as many rows on "
            "each rank in another order; make it with the other's partition, as in "
            "gs.DistTensor(rows, x.partition)"
        )
    return gathered(x.own, rows.plan(rows.ids, x.rows), axis)


def aligned(x: Tensor, rows: Layout, axis: int) -> RowShardedTensor:
    """Collective. `rows_of` as a DistTensor. One that is split in this way stays as it is."""
    if isinstance(x, RowShardedTensor) and x.axis == axis and rows.same(x.rows):
        return x
    return wrap_local_rows(rows_of(x, rows, axis), rows, axis)


def broadcast_to_rows(x: Tensor, rows: Layout, from_end: int) -> Tensor:
    """Collective. `aligned`, for an operand that may be broadcast along the rows."""
    shape = shape_of(x)
    if isinstance(x, RowShardedTensor) and x.rows.total == 1 and x.axis != len(shape) + from_end:
        x = whole(x)
    if len(shape) < -from_end or (shape[from_end] == 1 and rows.total != 1):
        if isinstance(x, RowShardedTensor) and x.rows.total != 1:
            raise_unsupported("a result for every pair of rows")
        return whole(x)
    return aligned(x, rows, len(shape) + from_end)
