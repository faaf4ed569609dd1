"""Rules for views, and for joining and cutting tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..ops import row_wise
from ..tensor import (
    Layout,
    RowShardedTensor,
    aligned,
    everywhere,
    graph_of,
    raise_unsupported,
    replaced,
    rows_of,
    shape_of,
    split,
    splits_in,
    traced,
    whole,
)
from ._table import name_of, rule


def _outline(x: Any) -> Any:
    """A tensor of the whole shape, without data."""
    return torch.empty(shape_of(x), dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x


def _sizes(args: tuple, kwargs: dict) -> list[int]:
    sizes = args or tuple(kwargs.values())
    return list(sizes[0] if isinstance(sizes[0], tuple | list) else sizes)


def _view_or_copy(x: RowShardedTensor, result: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
    """Collective. One row or none can be viewed where more are copied: then all ranks copy.

    `result` is of this rank's rows, and `step` is what one process does to all rows.
    """
    if min(sizes := x.rows.partition.sizes) > 1:
        return result
    may_view = viewed = result.untyped_storage() is x.own.untyped_storage()
    if viewed and max(sizes) == 1 and not x.axis and x.own.numel():  # no rank has two rows to show
        spaced = torch.empty_strided(shape_of(x), x.own.stride(), device="meta")
        may_view = step(spaced).untyped_storage() is spaced.untyped_storage()
    is_right = everywhere("choosing a view", may_view) or not viewed
    return result if is_right else traced(Tensor.clone, result)


@rule("contiguous")
def _contiguous(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.formula is not None:
        return row_wise(func, (x, *args), kwargs, x.rows, x.axis)
    local = traced(func, x.own, *args, **kwargs)
    y = split(_view_or_copy(x, local, lambda t: func(t, *args, **kwargs)), x.rows, x.axis)
    y.graph = graph_of(x)
    return y


@rule("view reshape flatten unflatten view_as reshape_as ravel")
def _reshape(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        raise_unsupported("a view as another dtype")
    old, new = shape_of(x), func(_outline(x), *map(_outline, args), **kwargs).shape
    change = Tensor.view if name_of(func).startswith("view") else Tensor.reshape
    if not isinstance(x, RowShardedTensor):
        return change(x, new)
    outer, rows, inner = x.rows.blocks or (1, x.rows, 1)
    outer, inner = outer * math.prod(old[: x.axis]), inner * math.prod(old[x.axis + 1 :])
    # The rows must end up within one dimension, which may take in parts of its neighbours.
    ways = []
    for axis, size in enumerate(new):
        before, after = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        if before and after and size == (outer // before) * rows.total * (inner // after):
            if outer % before == 0 == inner % after:
                ways.append((outer // before * (inner // after), axis, before, after))
        elif size == rows.total and (before, after) == (outer, inner):
            ways.append((1, axis, 0, 0))
    if not ways:
        if rows.total <= 1:
            return change(whole(x), new)
        raise_unsupported(f"a reshape from {list(old)} to {list(new)} that regroups the rows")
    _, axis, before, after = min(ways)
    rows = rows.merged(outer // before, inner // after) if before else rows
    if x.formula is not None and rows is x.rows:
        return row_wise(_reshaped, (x, x.axis, new[:axis], new[axis + 1 :]), {}, rows, axis)
    local = traced(change, x.own, replaced(new, axis, len(rows.ids)))
    if change is Tensor.reshape:
        local = _view_or_copy(x, local, lambda t: t.reshape(new))
    return split(local, rows, axis)


def _reshaped(x: Tensor, axis: int, before: Sequence[int], after: Sequence[int]) -> Tensor:
    return x.reshape(*before, x.shape[axis], *after)


@rule("unsqueeze")
def _unsqueeze(func: Any, x: RowShardedTensor, dim: int) -> Tensor:
    return row_wise(func, (x, dim), {}, x.rows, x.axis + (int(dim) % (x.dim() + 1) <= x.axis))


@rule("squeeze")
def _squeeze(func: Any, x: RowShardedTensor, dim: Any = None) -> Tensor:
    shape = shape_of(x)
    named = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [d % len(shape) for d in named if shape[d] == 1]
    if x.axis in dims:
        return func(whole(x), dims)
    return row_wise(func, (x, dims), {}, x.rows, x.axis - sum(d < x.axis for d in dims))


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT")
def _permute(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    marked = torch.empty(replaced([1] * len(shape_of(x)), x.axis, 0))
    axis = func(marked, *args, **kwargs).shape.index(0)
    return row_wise(func, (x, *args), kwargs, x.rows, axis)


@rule("expand broadcast_to")
def _expand(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    sizes = _sizes(args, kwargs)
    axis = x.axis + len(sizes) - len(shape_of(x))
    if sizes[axis] not in (-1, x.rows.total):
        _outline(x).expand(sizes)  # raises, unless there is a single row
        return whole(x).expand(sizes)
    return row_wise(Tensor.expand, (x, replaced(sizes, axis, -1)), {}, x.rows, axis)


@rule("expand_as")
def _expand_as(func: Any, x: Tensor, other: Tensor) -> Tensor:
    return x.expand(shape_of(other))


@rule("repeat")
def _repeat(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    times = _sizes(args, kwargs)
    axis = x.axis + len(times) - len(shape_of(x))
    if times[axis] == 1:
        return row_wise(Tensor.repeat, (x, times), {}, x.rows, axis)
    return split(traced(Tensor.repeat, x.own, times), x.rows.merged(times[axis], 1), axis)


@rule("repeat_interleave")
def _repeat_interleave(func: Any, x: Any, repeats: Any = None, dim: Any = None, **_: Any) -> Tensor:
    if not isinstance(repeats, int):
        raise_unsupported("repeat_interleave with a tensor of counts")
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    if dim != x.axis:
        return row_wise(Tensor.repeat_interleave, (x, repeats, dim), {}, x.rows, x.axis)
    return split(x.own.repeat_interleave(repeats, dim), x.rows.merged(1, repeats), x.axis)


@rule("cat concat concatenate")
def concatenate(func: Any, tensors: Any, dim: int = 0) -> Tensor:
    lead = splits_in(tensors)[0]
    rows, axis = lead.rows, lead.axis
    if lead.dim() > 1:  # torch lets an empty vector join any shape
        tensors = [x for x in tensors if shape_of(x) != (0,)]
    if dim % lead.dim() != axis:
        tensors, dim = [aligned(x, rows, axis) for x in tensors], range(lead.dim())[dim]
        return row_wise(torch.cat, (tensors, dim), {}, rows, axis)
    parts = [
        x.rows
        if isinstance(x, RowShardedTensor)
        else rows.end_with(x.shape[axis]) or Layout.even(x.shape[axis])
        for x in tensors
    ]
    pieces = [rows_of(x, part, axis) for x, part in zip(tensors, parts, strict=True)]
    local = traced(torch.cat, pieces, dim)
    return split(local, parts[0].join(parts[1:]) if parts[1:] else rows, axis)


@rule("stack")
def _stack(func: Any, tensors: Any, dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("hstack")
def _hstack(func: Any, tensors: Any) -> Tensor:
    return torch.cat(tensors, min(tensors[0].dim() - 1, 1))


@rule("vstack row_stack")
def _vstack(func: Any, tensors: Any) -> Tensor:
    return torch.cat([x if x.dim() > 1 else x.reshape(1, -1) for x in tensors])


@rule("column_stack")
def _column_stack(func: Any, tensors: Any) -> Tensor:
    return torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1)


@rule("hsplit vsplit dsplit")
def _split_along_a_named_side(func: Any, x: RowShardedTensor, sections: Any) -> tuple:
    func(_outline(x), sections)  # checks that the parts are equal
    dim = {"vsplit": 0, "hsplit": min(x.dim() - 1, 1), "dsplit": 2}[name_of(func)]
    return x.tensor_split(sections, dim)


@rule("chunk split split_with_sizes tensor_split")
def _cut(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if (
        not isinstance(x, RowShardedTensor)
        or dims_of(x, dim) != [x.axis]
        or splits_in(args, kwargs)
    ):
        return along(func, x, dim, *args, **kwargs)
    parts = func(_outline(x), *args, **kwargs)
    step = _outline(x).stride(x.axis) or 1
    return tuple(
        x.narrow(x.axis, part.storage_offset() // step, part.shape[x.axis]) for part in parts
    )


@rule("narrow")
def _narrow(func: Any, x: RowShardedTensor, dim: int, start: int, length: int) -> Tensor:
    if dims_of(x, dim) != [x.axis]:
        return along(func, x, dim, dim, start, length)
    func(_outline(x), dim, start, length)  # checks the range
    start = int(start) + x.rows.total * (start < 0)
    return x[(*[slice(None)] * x.axis, slice(start, start + length))]


def along(func: Any, x: Tensor, dims: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that works along `dims`, and keeps or drops them."""
    if not isinstance(x, RowShardedTensor) or splits_in(args, kwargs):
        raise_unsupported(f"{name_of(func)} with these arguments")
    dims, count, axis = dims_of(x, dims), len(shape_of(x)), x.axis
    if axis in dims:
        raise_unsupported(f"{name_of(func)} across the rows")
    fewer = axis - sum(d < axis for d in dims)
    return row_wise(func, (x, *args), kwargs, x.rows, lambda y: fewer if y.dim() < count else axis)


def dims_of(x: Tensor, dims: Any) -> list[int]:
    """Counted from the front. None means all."""
    count = len(shape_of(x))
    named = [dims] if isinstance(dims, Integral) else dims or range(count)
    return sorted(range(count)[d] for d in named)


def _works_along(names: str, place: int, default: int | None, keyword: str = "dim") -> None:
    @rule(names)
    def apply(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        dims = args[place] if len(args) > place else kwargs.get(keyword, default)
        return along(func, x, dims, *args, **kwargs)


@rule("flip")
def _flip(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    dims = _sizes(args, kwargs)
    return along(func, x, dims, dims)


@rule("det slogdet inverse tril triu matrix_exp linalg_det linalg_inv linalg_matrix_exp")
def _of_matrices(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return along(func, x, (-2, -1), *args, **kwargs)


@rule("view_as_complex")
def _as_complex(func: Any, x: Tensor) -> Tensor:
    return along(func, x, -1)


@rule("view_as_real")
def _as_real(func: Any, x: RowShardedTensor) -> Tensor:
    return row_wise(func, (x,), {}, x.rows, x.axis)


@rule("diagonal")
def _diagonal(func: Any, x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return along(func, x, (dim1, dim2), offset, dim1, dim2)


_works_along("unbind select", 0, 0)
_works_along("cumsum cumprod prod median argmax argmin", 0, None)
_works_along("sort argsort glu", 0, -1)
_works_along("topk kthvalue", 1, -1)
_works_along("roll", 1, None, "dims")
