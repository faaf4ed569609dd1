"""Rules for the functions that write rows by an index."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._control import note_held
from .._job import current_job
from .._kernels import ACCUMULATOR
from .._plan import Plan, state_of_plan
from ..ops import dist_scatter, is_reduced_in_tiles, reduce_rows
from ..partition import Partition
from ..tensor import (
    ALL_ROWS,
    Layout,
    RowShardedTensor,
    aligned,
    check_positions,
    everywhere,
    gathered,
    holds,
    on_mesh,
    raise_unsupported,
    replaced,
    rows_of,
    shape_of,
    split,
    splits_in,
    sum_over_ranks,
    traced,
    whole,
)
from ._table import name_of, rule

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def scatter_to_all(src: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """Collective. `dist_scatter` along dimension 0, with the whole result on every rank."""
    partition = Partition.even(size, current_job().graph.size)
    device = current_job().device
    mine = dist_scatter(src.to(device), index.to(device), partition, reduce=reduce)
    return gathered(mine, Plan(torch.arange(size), partition)).to(src.device)


def vector_of(index: Tensor, dim: int, what: str) -> Tensor:
    """Collective. The index of whole rows that was broadcast to give `index`."""
    if isinstance(index, RowShardedTensor) and index.axis != dim:
        raise_unsupported(what)
    local = index.own if isinstance(index, RowShardedTensor) else index
    others = [d for d in range(local.dim()) if d != dim]
    corner = tuple(slice(None) if d == dim else slice(1) for d in range(local.dim()))
    first = traced(Tensor.__getitem__, local, corner)
    expanded = all(local.shape[d] == 1 or local.stride(d) == 0 for d in others)
    # The ranks' strides are alike if each has several rows.
    is_known = expanded and splits_in(index) and min(index.rows.partition.sizes) > 1  # type: ignore[attr-defined]
    if others and not is_known:
        repeats = expanded or holds(_repeats, local, first)
        if not everywhere("reading an index", repeats):
            raise_unsupported(what)
    vector = traced(Tensor.flatten, first)
    return split(vector, index.rows, 0) if isinstance(index, RowShardedTensor) else vector


def _repeats(index: Tensor, first: Tensor) -> bool:
    return bool((index == first).all())


def local_places(index: RowShardedTensor, target: Layout, what: str) -> Tensor:
    """Collective. The places among this rank's rows that `index` names, if no rank needs others."""
    gather = state_of_plan(index.rows.plan(index.own, target)).gather
    if gather.routes[0].largest_inbox:
        raise_unsupported(f"{what} into rows of other ranks")
    return gather.slots.to(index.device, torch.int64)


def _combine(out: Tensor, dim: int, index: Tensor, src: Tensor, how: str, with_own: bool) -> None:
    """Collective. Reduce the rows of `src` into those of `out`, in place."""
    if not (found := splits_in(index, src)):
        found = [split(rows_of(index, entries := Layout.even(len(index)), 0), entries, 0)]
    entries = found[0].rows
    positions, src = rows_of(index, entries, 0), aligned(src, entries, dim)
    size, adds = shape_of(out)[dim], how == "sum" and with_own
    if not isinstance(out, RowShardedTensor):
        note_held(ALL_ROWS, out.nbytes)
    is_in_tiles = is_reduced_in_tiles(src)
    if adds and not isinstance(out, RowShardedTensor) and not is_in_tiles:
        check_positions(positions, size)
        rows = src.own.movedim(dim, 0)
        wide = ACCUMULATOR.get(rows.dtype, rows.dtype)
        mine = rows.new_zeros(size, *rows.shape[1:], dtype=wide).index_add(
            0, positions, rows.to(wide)
        )
        out.add_(sum_over_ranks(mine).movedim(0, dim).to(out.dtype))
        return
    target = out.rows if isinstance(out, RowShardedTensor) else Layout.even(size)
    own = rows_of(out, target, dim) if with_own and not adds else None
    if is_in_tiles:
        local = reduce_rows(src, plan := entries.plan(positions, target), how, own)
    else:
        rows = src.own.movedim(dim, 0)
        if own is not None:
            ids = traced(Tensor.to, target.ids, positions.device)
            positions = traced(torch.cat, [positions, ids])
            rows, entries = torch.cat([rows, own.movedim(dim, 0)]), entries.join([target])
        plan = entries.plan(positions, target)
        local = on_mesh(dist_scatter, rows, plan, reduce=how).movedim(0, dim)
    result = split(local, target, dim)
    if adds:
        out.add_(result)
    elif with_own:
        out.copy_(result)
    else:
        reached = (
            _reached(plan).to(local.device).view(replaced([1] * local.dim(), dim, len(target.ids)))
        )
        out.copy_(torch.where(split(reached, target, dim), result, out))


def _reached(plan: Plan) -> Tensor:
    return (
        dist_scatter(torch.ones_like(state_of_plan(plan).gather.slots, dtype=torch.int64), plan) > 0
    )


def _result(func: Any, out: Tensor) -> Tensor:
    return out if name_of(func).endswith("_") else out.clone()


@rule("index_add index_add_")
def _index_add(func: Any, out: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Tensor:
    out, dim = _result(func, out), dim % out.dim()
    if (
        isinstance(out, RowShardedTensor)
        and out.axis != dim
        and not isinstance(index, RowShardedTensor)
    ):
        out.own.index_add_(dim, index, rows_of(source, out.rows, out.axis), alpha=alpha)
    elif any(x.axis != dim for x in splits_in(out, source)):
        raise_unsupported("index_add with these arguments")
    else:
        _combine(out, dim, index, source if alpha == 1 else source * alpha, "sum", True)
    return out


@rule("index_reduce index_reduce_")
def _index_reduce(
    func: Any, out: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Tensor:
    out, dim = _result(func, out), dim % out.dim()
    if reduce not in ("mean", "amax", "amin") or any(x.axis != dim for x in splits_in(out, source)):
        raise_unsupported("index_reduce with these arguments")
    _combine(out, dim, index, source, _REDUCTIONS[reduce], include_self)
    return out


@rule("index_put index_put_")
def _index_put(func: Any, out: Any, indices: Any, values: Any, accumulate: bool = False) -> Tensor:
    index, *others = indices
    if not accumulate or others or index.dim() != 1 or index.dtype in (torch.bool, torch.uint8):
        raise_unsupported("index_put with these arguments")
    index = torch.where(index < 0, index + len(out), index)
    return _index_add(func, out, 0, index, values.expand(index.size(0), *out.shape[1:]))


@rule("scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def _scatter_reduce(
    func: Any,
    out: Any,
    dim: int,
    index: Any,
    src: Any,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor:
    out, dim = _result(func, out), dim % out.dim()

    def locally(out: Tensor, index: Tensor, src: Tensor) -> None:
        out.scatter_reduce_(dim, index, src, reduce, include_self=include_self)

    _scatter(name_of(func), out, dim, index, src, locally, _REDUCTIONS.get(reduce), include_self)
    return out


@rule("scatter scatter_")
def _scatter_assign(
    func: Any, out: Any, dim: int, index: Any, src: Any = None, value: Any = None, **options: Any
) -> Tensor:
    out, dim, src = _result(func, out), dim % out.dim(), value if src is None else src
    if not isinstance(src, Tensor):
        src = torch.full_like(index, src, dtype=out.dtype)
    how = "sum" if options.get("reduce") == "add" else None
    _scatter("scatter", out, dim, index, src, lambda y, i, x: y.scatter_(dim, i, x, **options), how)
    return out


def _scatter(
    name: str,
    out: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    locally: Any,
    how: str | None = None,
    with_own: bool = True,
) -> None:
    lead = splits_in(out, index, src)[0]
    if lead.axis != dim:
        if lead is out:
            index, src = (rows_of(x, lead.rows, lead.axis) for x in (index, src))
            check_positions(index, shape_of(out)[dim])
            locally(lead.own, index, src)
        else:
            locally(out, whole(index), whole(src))
        return
    what = f"{name} with an index per element"
    shape = shape_of(index)
    if shape != shape_of(src) or replaced(shape, dim, 0) != replaced(shape_of(out), dim, 0):
        raise_unsupported(what)
    vector = vector_of(index, dim, what)
    if how is not None:
        _combine(out, dim, vector, src, how, with_own)
    elif isinstance(out, RowShardedTensor) and isinstance(vector, RowShardedTensor):
        rows = rows_of(src, vector.rows, dim)
        places = local_places(vector, out.rows, name)
        locally(
            out.own,
            places.view(replaced([1] * len(shape), dim, len(places))).expand_as(rows),
            rows,
        )
    else:
        raise_unsupported(f"{name} across the rows")


@rule("index_copy index_copy_")
def _index_copy(func: Any, out: Any, dim: int, index: Tensor, source: Tensor) -> Tensor:
    out = _result(func, out)
    out[(*[slice(None)] * (dim % out.dim()), index)] = source
    return out


@rule("bincount")
def _bincount(func: Any, index: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    size = max(minlength, int(index.max()) + 1 if index.numel() else 0)
    weights = torch.ones_like(index, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(size).index_add_(0, index, weights)
