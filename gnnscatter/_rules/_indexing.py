"""Rules for subscripts, and for the functions that read rows by an index."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._compat import tree_map_only
from .._level import level
from .._plan import Plan, state_of_plan
from ..comm import all_gather
from ..graph import checksum
from ..ops import at_once, dist_gather, dist_scatter, gather_rows, is_worth_a_formula, row_wise
from ..tensor import (
    Layout,
    RowShardedTensor,
    broadcast_to_rows,
    check_positions,
    everywhere,
    from_all_ranks,
    gathered,
    holds,
    is_copy,
    locals_in,
    note_copy,
    on_mesh,
    raise_unsupported,
    recognisable,
    replaced,
    rows_at,
    rows_of,
    shape_of,
    split,
    splits_in,
    traced,
    whole,
)
from ._elements import pointwise
from ._scattering import vector_of
from ._table import rule

_ALL = slice(None)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Collective. `x` with its dimension `dim` replaced by the entries of `index`."""
    if not isinstance(x, RowShardedTensor):
        assert isinstance(index, RowShardedTensor)
        check_positions(index.own, x.shape[dim])
        return row_wise(_looked_up, (x, dim, index), {}, index.rows, dim + index.axis)
    if x.axis != dim:
        if isinstance(index, RowShardedTensor):
            raise_unsupported("a result for every pair of rows")
        axis = x.axis + (index.dim() - 1) * (dim < x.axis)
        return row_wise(Tensor.__getitem__, (x, _at(dim, index)), {}, x.rows, axis)
    if not isinstance(index, RowShardedTensor):
        # A model that was given plain rows returns such a result whole.
        if index.dim() == 1 and (level.call is None or not level.call.is_rank_local):
            rows, places = x.rows.selection(recognisable(index))
            return split(
                traced(Tensor.__getitem__, x.own, _at(dim, places.to(x.device))), rows, dim
            )
        return _unflattened(rows_at(x, index.flatten()), dim, index)
    positions = index.own
    plan = index.rows.plan(traced(Tensor.flatten, positions), x.rows)
    if positions.dim() == 1 and is_worth_a_formula(x, index.rows):
        return gather_rows(x.own, plan, index.rows, dim)
    local = gathered(x.own, plan, dim)
    return split(_unflattened(local, dim, positions), index.rows, dim + index.axis)


def _looked_up(table: Tensor, dim: int, index: Tensor) -> Tensor:
    return _unflattened(table.index_select(dim, index.flatten()), dim, index)


def _at(dim: int, index: Tensor) -> tuple:
    return (*[_ALL] * dim, index)


def _unflattened(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x if index.dim() == 1 else x.view(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


@rule("index_select")
def _index_select(func: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take(x, dim % x.dim(), index.view(-1) if index.dim() == 0 else index)


@rule("gather")
def _gather(func: Any, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    lead, dim = splits_in(index, x)[0], dim % x.dim()
    if isinstance(index, RowShardedTensor) and (
        lead.axis != dim or not isinstance(x, RowShardedTensor)
    ):
        check_positions(index.own, shape_of(x)[dim])
    if lead.axis != dim:
        parts = (rows_of(each, lead.rows, lead.axis) for each in (x, index))
        return split(func(next(parts), dim, next(parts)), lead.rows, lead.axis)
    if not isinstance(x, RowShardedTensor):
        return split(func(x, dim, lead.own), lead.rows, dim)
    what = "gather with an index per element"
    if replaced(shape_of(x), dim, 0) != replaced(shape_of(index), dim, 0):
        raise_unsupported(what)
    return take(x, dim, vector_of(index, dim, what))


@rule("embedding")
def _embedding(func: Any, index: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if func is not torch.nn.functional.embedding:  # the operator takes the table first
        index, weight = weight, index
    if args:
        raise_unsupported("embedding with these arguments")
    if isinstance(weight, RowShardedTensor) and kwargs.get("padding_idx") is not None:
        raise_unsupported("padding_idx in a table that is spread over ranks")
    if kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq"):
        raise_unsupported("an embedding with max_norm or scale_grad_by_freq")
    if isinstance(weight, RowShardedTensor):
        return take(weight, 0, index)
    assert isinstance(index, RowShardedTensor)
    check_positions(index.own, len(weight))
    run = at_once if kwargs.get("sparse") else row_wise
    return run(func, (index, weight), kwargs, index.rows, index.axis)


@rule("one_hot")
def _one_hot(func: Any, index: RowShardedTensor, num_classes: int = -1) -> Tensor:
    classes = int(index.max()) + 1 if num_classes < 0 else num_classes
    check_positions(index.own, classes)
    return split(func(index.own, classes), index.rows, index.axis)


@rule("nonzero")
def _nonzero(func: Any, x: RowShardedTensor, as_tuple: bool = False) -> Any:
    if x.dim() != 1:
        raise_unsupported("nonzero of more than one dimension")
    positions = split(traced(Tensor.to, x.rows.ids, x.device), x.rows, 0)[x != 0]
    return (positions,) if as_tuple else positions.unsqueeze(1)


@rule("unique")
def _unique(func: Any, x: RowShardedTensor, **options: Any) -> Tensor:
    if options["return_inverse"] or options["return_counts"] or options["dim"] is not None:
        raise_unsupported("unique with these options")
    return all_gather(x.own.unique()).unique()


@rule("masked_select")
def _masked_select(func: Any, x: Tensor, mask: Tensor) -> Tensor:
    return x[mask.expand_as(x)]


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)


def _normal(entry: Any, x: Tensor) -> Any:
    """An entry of a subscript of `x`: None, `...`, an int, a slice, or a tensor with dimensions."""
    if isinstance(entry, bool):
        raise_unsupported("True or False as a subscript")
    if isinstance(entry, slice):  # a formula must not keep a bound that could change
        bounds = entry.start, entry.stop, entry.step
        return slice(*(int(n) if isinstance(n, Tensor) else n for n in bounds))
    if entry is None or entry is ... or isinstance(entry, int):
        return entry
    entry = entry if isinstance(entry, Tensor) else torch.as_tensor(entry)
    if not entry.dim():
        return _normal(entry.item(), x)
    return entry.to(x.device) if entry.device.type == "cpu" else entry  # as torch does


def _spelled_out(x: Tensor, key: Any) -> tuple[list, list[int]]:
    """The key with an entry for every dimension, and the dimension at which each entry starts."""

    def width(entry: Any) -> int:
        return 0 if entry is None or entry is ... else entry.dim() if _is_mask(entry) else 1

    entries = [_normal(entry, x) for entry in (key if isinstance(key, tuple) else (key,))]
    dots = next((place for place, entry in enumerate(entries) if entry is ...), len(entries))
    entries[dots : dots + 1] = [_ALL] * (x.dim() - sum(map(width, entries)))
    return entries, [sum(map(width, entries[:place])) for place in range(len(entries))]


def _place_of_rows(x: Tensor, key: list, dims: list[int]) -> int:
    """The entry of the key that applies to the split dimension, or that is split itself."""
    if isinstance(x, RowShardedTensor):
        return max(p for p, dim in enumerate(dims) if dim <= x.axis and key[p] is not None)
    return next(p for p, entry in enumerate(key) if isinstance(entry, RowShardedTensor))


@rule("__getitem__")
def _getitem(func: Any, x: Tensor, key: Any) -> Tensor:
    key, dims = _spelled_out(x, key)
    place = _place_of_rows(x, key, dims)
    entry, rest = key[place], replaced(key, place, _ALL)
    tensors = [each for each in key if isinstance(each, Tensor)]
    if isinstance(entry, slice):
        if splits_in(key):
            raise_unsupported("a result for every pair of rows")
        assert isinstance(x, RowShardedTensor)
        return _slice(_keeping_rows(x, rest), entry)
    if len(tensors) > isinstance(entry, Tensor):
        return _by_several_tensors(x, key)
    if _is_mask(entry) and entry.dim() > 1:
        first, last = dims[place], dims[place] + entry.dim() - 1
        return x.flatten(first, last)[tuple(replaced(key, place, entry.flatten()))]
    dim = sum(not isinstance(each, int) for each in key[:place])
    if any(not isinstance(each, slice) or each != _ALL for each in rest):
        x = x[tuple(rest)]
    if isinstance(entry, int):
        assert isinstance(x, RowShardedTensor)
        row = rows_at(x, torch.tensor([range(x.rows.total)[entry]])).squeeze(dim)
        note_copy(row, x)
        return row
    if not _is_mask(entry):
        return take(x, dim, _from_the_front(entry, shape_of(x)[dim]))
    rows = splits_in(x, entry)[0].rows
    chosen, places = rows.subset(_own_part(entry, rows))
    local, places = rows_of(x, rows, dim), traced(Tensor.to, places, x.device)
    return split(traced(Tensor.__getitem__, local, _at(dim, places)), chosen, dim)


def _own_part(mask: Tensor, rows: Layout) -> Tensor:
    """Collective."""
    if not isinstance(mask, RowShardedTensor):
        mine = holds(checksum, recognisable(mask))
        if len(set(from_all_ranks("comparing a mask", mine))) > 1:
            raise ValueError(
                "a plain tensor that meets a DistTensor must be equal on all ranks, but this mask "
                "differs between them; draw it from the same seed on all of them"
            )
    return recognisable(rows_of(mask, rows, 0), True)


def _from_the_front(index: Tensor, size: int) -> Tensor:
    if isinstance(index, RowShardedTensor):
        return torch.where(index < 0, index + size, index)
    index = recognisable(index)
    return traced(torch.where, traced(torch.lt, index, 0), traced(torch.add, index, size), index)


def _keeping_rows(x: RowShardedTensor, key: list) -> RowShardedTensor:
    if any(isinstance(entry, Tensor) for entry in key):  # then torch may reorder the dimensions
        one = x.outline.new_empty(())
        shapes = (one.expand(replaced(shape_of(x), x.axis, n))[tuple(key)].shape for n in (0, 1))
        axis = [a != b for a, b in zip(*shapes, strict=True)].index(True)
    else:
        place = _place_of_rows(x, *_spelled_out(x, tuple(key)))
        axis = sum(not isinstance(each, int) for each in key[:place])
    return row_wise(Tensor.__getitem__, (x, tuple(key)), {}, x.rows, axis)


def _slice(x: RowShardedTensor, span: slice) -> Tensor:
    """A slice is a view. Where some rank's rows in it lie apart, it is a copy that is watched."""
    wanted, start, local_start = range(x.rows.total)[span], 0, 0
    if len(wanted) == x.rows.total:
        return x
    for part in x.rows.parts:
        if wanted == range(start, start + part.total):
            local = traced(Tensor.narrow, x.own, x.axis, local_start, len(part.ids))
            return split(local, part, x.axis)
        start, local_start = start + part.total, local_start + len(part.ids)
    ids = x.rows.ids
    within = (ids >= wanted.start) & (ids < wanted.stop)
    rows, places = x.rows.subset(within & ((ids - wanted.start) % wanted.step == 0))
    first, last = x.rows.remember(("a slice", wanted), None, lambda: _run_of(places))
    if last is not None:
        return split(traced(Tensor.narrow, x.own, x.axis, first, last - first), rows, x.axis)
    copy = split(x.own.index_select(x.axis, places.to(x.device)), rows, x.axis)
    note_copy(copy, x)
    return copy


def _run_of(places: Tensor) -> tuple[int, int | None]:
    """Collective. The range of the ascending places, if they fill one on every rank."""
    first, last = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
    return first, last if everywhere("slicing rows", last - first == len(places)) else None


def _by_several_tensors(x: Tensor, key: list) -> Tensor:
    """`x[i, j]`, where the tensors come first: one index into those dimensions, flattened."""
    tensors = [entry for entry in key if isinstance(entry, Tensor)]
    count, shape = len(tensors), shape_of(x)
    if any(entry is not _ALL for entry in key[count:]) or any(map(_is_mask, tensors)):
        raise_unsupported("a subscript with several tensors")
    flat: Any = 0
    for dim, index in enumerate(tensors):
        if ((index < -shape[dim]) | (index >= shape[dim])).any():
            raise IndexError(f"an index is out of bounds for dimension {dim} of {list(shape)}")
        flat = flat + index % shape[dim] * math.prod(shape[dim + 1 : count])
    return x.flatten(0, count - 1)[flat]


@rule("__setitem__")
def _setitem(func: Any, x: Tensor, key: Any, value: Any) -> None:
    if not isinstance(x, RowShardedTensor):
        func(x, *tree_map_only(RowShardedTensor, whole, (key, value)))
        return
    key, dims = _spelled_out(x, key)
    place = _place_of_rows(x, key, dims)
    entry = key[place]
    if not any(isinstance(each, Tensor) for each in key):
        if is_copy(view := x[tuple(key)]):
            raise_unsupported("an assignment to a slice of rows that lie apart (use an index)")
        view.copy_(value) if isinstance(value, Tensor) else view.fill_(value)
        return
    constant = not isinstance(value, Tensor) or value.dim() == 0
    if _is_mask(entry) and entry.dim() == x.dim() and constant and len(key) == 1:
        pointwise(Tensor.masked_fill_, x, entry.bool(), value)
        return
    if isinstance(entry, Tensor) and not _is_mask(entry) and entry.dim() == 1:
        if splits_in(rest := replaced(key, place, _ALL)) or any(map(torch.is_tensor, rest)):
            raise_unsupported("an assignment with this subscript")
        columns: Any = x[tuple(rest)]
        _assign_rows(columns, torch.where(entry < 0, entry + x.rows.total, entry), value, constant)
        return
    if isinstance(entry, int) or (isinstance(entry, slice) and entry != _ALL):
        raise_unsupported("an assignment with this subscript")
    with torch.no_grad():
        target = x[tuple(key)]
    if not isinstance(target, RowShardedTensor) or splits_in(replaced(key, place, None)):
        raise_unsupported("an assignment with this subscript")
    if isinstance(entry, Tensor) and entry.dim() != 1:
        raise_unsupported("an assignment with this subscript")
    if _is_mask(entry):
        key[place] = x.rows.subset(_own_part(entry, x.rows))[1].to(x.device)
    if not constant:
        value = locals_in(broadcast_to_rows(value, target.rows, target.axis - target.dim()))
    x.own[tuple(key)] = value


def _assign_rows(x: RowShardedTensor, index: Tensor, value: Any, constant: bool) -> None:
    """Collective. `x[index] = value` along the split dimension. Of equal indices the last wins."""
    entries = index.rows if isinstance(index, RowShardedTensor) else Layout.even(len(index))
    positions, axis = rows_of(index, entries, 0), x.axis
    if isinstance(index, RowShardedTensor):
        plan = entries.plan(positions, x.rows)
    else:
        plan = Plan(x.rows.numbers(positions.to(entries.ids.device).long()), x.rows.partition)
    if not constant:
        sizes = replaced(shape_of(x), axis, entries.total)
        if value.dim() > len(sizes):  # torch drops ones in front
            value = value.reshape(shape_of(value)[-len(sizes) :])
        value = rows_of(value.expand(sizes), entries, axis)
    if not (routes := state_of_plan(plan).gather).routes[0].largest_inbox:  # no row changes ranks
        x.own[_at(axis, routes.slots.to(x.device, torch.int64))] = value
        return
    last = dist_scatter(entries.ids + 1, plan, reduce="max")
    if not constant:
        wins = (dist_gather(last, plan) == entries.ids + 1).to(x.device)
        # As in torch, a row that is overwritten gets the gradient all the same.
        per_row = wins.view(replaced([1] * value.dim(), axis, len(wins)))
        lost = value - value.detach() if value.requires_grad else torch.zeros_like(value)
        value = on_mesh(dist_scatter, torch.where(per_row, value, lost), plan, dim=axis)
    places = last.nonzero().view(-1).to(x.device)
    x.own[_at(axis, places)] = value if constant else value.index_select(axis, places)
