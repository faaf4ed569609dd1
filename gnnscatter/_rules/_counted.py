"""A model's new tensor that is sized by `len(x)` or a stored count.

Such a size is a plain number, which may equal the number of nodes by chance. So the tensor is only
a value to fill it with, until its first use tells what it is: rows if edges are summed into it, or
rows are written to it, and else a plain tensor.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._compat import swap_contents, transforms_active, without_torch_function
from .._level import level
from ..tensor import (
    Count,
    Layout,
    RowShardedTensor,
    map_tensors,
    replaced,
    shape_of,
    splits_in,
    tensors_in,
    wrap_local_rows,
    written_by,
)
from ._elements import pointwise
from ._factories import parsed_size
from ._shapes import concatenate
from ._table import DIRECT, functions, name_of, rule_for

_MANY_ROWS, _MANY_ELEMENTS = 1 << 10, 1 << 16
FILLED = functions("zeros ones empty full new_zeros new_ones new_empty new_full")
_CONVERTING = functions(
    "to type_as float double half bfloat16 clone zeros_like ones_like empty_like"
)
_GATHERING = functions("__getitem__ index_select")
_SCATTERS = "index_add index_reduce index_put scatter scatter_add scatter_reduce "
_SCATTERING = functions(_SCATTERS + _SCATTERS.replace(" ", "_ "))
#: By their ids, the tensors that have not been used yet. Each has its value as `fill`.
UNUSED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def sized_by_a_count(func: Any, args: tuple, kwargs: dict, known: dict[int, Layout]) -> Any:
    """The factory's result if it has a size that is among `known`, and else None."""
    like, size, args, kwargs = parsed_size(func, args, kwargs)
    if kwargs.keys() - {"dtype", "device", "fill_value"} or transforms_active():
        return None
    if any(isinstance(n, Count) for n in size) or splits_in(size) or tensors_in((args, kwargs)):
        return None
    size = [int(n) for n in size]
    if like and splits_in(like) and size and size[0] >= _MANY_ROWS:  # such as bonds, from angles
        known = {size[0]: Layout.even(size[0])} | known
    if (axis := next((axis for axis, n in enumerate(size) if n in known), None)) is None:
        return None
    with without_torch_function():
        like = tuple(x.outline if isinstance(x, RowShardedTensor) else x for x in like)
        return _unused(func(*like, (), *args, **kwargs), size, known[size[axis]], axis)


def _unused(fill: Tensor, size: Any, rows: Layout, axis: int) -> RowShardedTensor:
    x: Any = wrap_local_rows(fill.expand(replaced(size, axis, len(rows.ids))), rows, axis)
    x.fill, x.at_first_use, UNUSED[id(x)] = fill, _become_rows, x
    return x


def has_unused(values: Any) -> bool:
    return bool(UNUSED) and any(id(x) in UNUSED for x in tensors_in(values))


def settle(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Settle what the call's unused tensors are. Gives its result, or else its arguments."""
    unused: Any = [x for x in tensors_in((args, kwargs)) if id(x) in UNUSED]
    if not unused or DIRECT.get(func) in _ASKING:
        return args, kwargs
    spread = [x for x in splits_in(args, kwargs) if id(x) not in UNUSED]
    target: Any = args[0] if args and id(args[0]) in UNUSED else None
    with without_torch_function():
        is_alike = func in _CONVERTING and not kwargs.get("requires_grad")
        if is_alike and len(unused) == 1 and target is not None:
            others, options = map_tensors(
                lambda x: x.outline if isinstance(x, RowShardedTensor) else x, (args[1:], kwargs)
            )
            fill = func(target.fill, *others, **options)
            same = fill is target.fill
            return target if same else _unused(fill, shape_of(target), target.rows, target.axis)
        if target is not None and (found := _place_of(func, target, args, kwargs, spread)):
            _become_rows(target, *found)
        elif spread and rule_for(func) in _READING and written_by(func, args, kwargs) is None:
            return map_tensors(lambda x: _whole(x) if id(x) in UNUSED else x, (args, kwargs))
    for x in unused:
        is_large = _is_free_to_spread() and shape_of(x).numel() >= _MANY_ELEMENTS
        # A lazy layer sets its weight's data, and a string names a DistTensor's own method.
        if name_of(func) == "set data" or not (is_large or isinstance(func, str)):
            make_plain(x)
        elif id(x) in UNUSED:
            _become_rows(x)
    return args, kwargs


def _place_of(func: Any, x: Any, args: tuple, kwargs: dict, spread: list) -> Any:
    """The layout and the axis of the rows that the call gives `x`, or None."""
    if not spread:
        return None
    shape, lead = shape_of(x), spread[0]
    if func in _SCATTERING:
        dim: Any = 0 if name_of(func).startswith("index_put") else (*args, kwargs.get("dim"))[1]
        dim %= len(shape)
        if len(shape_of(lead)) > 1 and dim != lead.axis:  # within each row, as for a one-hot code
            return (lead.rows, lead.axis) if shape[lead.axis] == lead.rows.total else None
        rows = lead.rows.end_with(shape[dim])
        if rows is None and dim == x.axis and _is_free_to_spread():
            rows = x.rows
        return rows and (rows, dim)
    if func in _GATHERING:
        dim = 0 if func is Tensor.__getitem__ else (*args, kwargs.get("dim"))[1] % len(shape)  # type: ignore[operator]
        is_by_an_end = func is not Tensor.__getitem__ or args[1] is lead
        return (rows, dim) if is_by_an_end and (rows := lead.rows.end_with(shape[dim])) else None
    if func is Tensor.__setitem__:
        axis = lead.axis
    elif rule_for(func) is pointwise and written_by(func, args, kwargs) is x:
        axis = lead.axis + len(shape) - len(shape_of(lead))
    else:
        return None
    fits = 0 <= axis < len(shape) and shape[axis] == lead.rows.total != 1
    return (lead.rows, axis) if fits else None


def _is_free_to_spread() -> bool:
    """On the whole-graph level, no program can tell rows from a whole tensor."""
    return level.call is not None and not level.call.is_rank_local


def _whole(x: Any) -> Tensor:
    return x.fill.expand([int(n) for n in shape_of(x)])


def _become_rows(x: Any, *place: Any) -> None:
    """`place` is their layout and their axis, unless those that it was made with are to stay."""
    rows, axis = place or (x.rows, x.axis)
    with without_torch_function(), torch.inference_mode(x.fill.is_inference()):
        own = _whole(x).narrow(axis, 0, len(rows.ids))
        x.own, x.rows, x.axis = own.clone(memory_format=torch.contiguous_format), rows, axis
    del UNUSED[id(x)], x.fill, x.at_first_use


def make_plain(x: Any) -> None:
    """If it is still unused."""
    if UNUSED.pop(id(x), None) is not None:
        with without_torch_function(), torch.inference_mode(x.fill.is_inference()):
            swap_contents(x, _whole(x).clone(memory_format=torch.contiguous_format))


_ASKING = {DIRECT[func] for func in (Tensor.dim, Tensor.size, Tensor.__len__, Tensor.numel)}
_READING = pointwise, concatenate
