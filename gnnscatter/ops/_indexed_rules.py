"""Gather, scatter and softmax of DistTensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_count, check_dim, check_index, check_partition
from .._job import current_job
from .._level import in_model_code
from .._plan import OUT_OF_RANGE, Plan, check_plan_job, planned, state_of_plan
from .._torchlib import checking
from ..comm import result_or_handle
from ..partition import Partition
from ..tensor import (
    Count,
    DistTensor,
    Layout,
    RowShardedTensor,
    from_all_ranks,
    rows_of,
    run_rule,
    split,
    traced,
)
from ._formulas import gather_rows, is_reduced_in_tiles, is_worth_a_formula, reduce_rows
from ._rows import checked_reduction
from ._whole_graph import Own, rows_for


def gather_rule(function: Callable, given: dict[str, Any]) -> Any:
    return _run(_gather, "x", function, given)


def scatter_rule(function: Callable, given: dict[str, Any]) -> Any:
    return _run(_by_entries, "src", function, given, to_rows=True)


def softmax_rule(function: Callable, given: dict[str, Any]) -> Any:
    return _run(_by_entries, "src", function, given, to_rows=False)


def _run(
    rule: Callable, name: str, function: Callable, given: dict[str, Any], **options: Any
) -> Any:
    """An operation that is asked to overlap is complete at once, as in compiled code."""
    x, index, later = given[name], given["index"], given.pop("async_op", False)
    if isinstance(index, Tensor) and (not isinstance(index, DistTensor) and not in_model_code()):
        if not isinstance(x, RowShardedTensor):  # a whole value that rank-local code has got
            return function(given | {name: x.local} | ({"async_op": True} if later else {}))
        given["index"] = Own(index)  # each rank's own entries
    y = run_rule(rule, (function, given), options)
    if isinstance(x, RowShardedTensor) and x.order and not isinstance(index, DistTensor):
        y.order = "ranks"
    return result_or_handle(lambda: y, "DistTensor", later)


def _axis(name: str, given: dict[str, Any]) -> int:
    x, dim = given[name], given.get("dim", 0)
    with checking():
        check_choice("out_of_range", given.get("out_of_range", "raise"), OUT_OF_RANGE)
        if isinstance(given["index"], Plan):
            check_plan_job(given["index"], current_job())
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a dense tensor, but is a {type(x).__name__}")
        if not isinstance(x, RowShardedTensor):
            return check_dim(name, x, dim)
        if dim != 0 and check_dim(name, x, dim) != x.axis:
            raise ValueError(f"{name} is partitioned along {x.axis}, but dim is {dim}; omit dim")
        return x.axis


def _entries_of(index: Tensor) -> RowShardedTensor:
    """An index of the whole-graph level, with its entries spread."""
    with checking():
        check_index("index", index.own if isinstance(index, RowShardedTensor) else index)
        if index.dim() != 1:
            raise ValueError(
                f"an index that is a DistTensor must have the shape [E], but has "
                f"{list(index.shape)}; pass one row of edge_index"
            )
    if isinstance(index, RowShardedTensor):
        return index
    return split(rows_of(index, even := Layout.even(len(index)), 0), even, 0)


def _plan(index: RowShardedTensor, target: Layout, given: dict[str, Any]) -> Plan:
    positions = index.own
    if given.pop("out_of_range", "raise") == "ignore":
        outside = traced(torch.lt, positions, 0), traced(torch.ge, positions, target.total)
        positions = traced(Tensor.masked_fill, positions, traced(torch.logical_or, *outside), -1)
    return index.rows.plan(positions, target, padding=True)


def _layouts_of(plan: Plan) -> tuple[Layout, Layout]:
    """Of its entries, and of the rows that they name."""
    state = state_of_plan(plan)
    return state.layouts or (Layout.of(state.entries, False), Layout.of(plan.partition, False))


def _counted(count: int) -> Layout:
    """Collective."""
    return Layout.of(Partition(from_all_ranks("counting entries", count)), False)


def _check_row_numbers(index: Tensor, rows: Layout) -> None:
    with checking():
        if not rows.is_in_order and not hasattr(index, "are_row_numbers"):
            raise ValueError(
                "a plain index holds each rank's own row numbers, but these rows go by ids, which "
                "differ from them; for ids that all ranks share write x[ids], and for each rank's "
                "own pass the result of graph.row_of(ids) as it is"
            )


def _takes_formulas(plan: Plan) -> bool:
    return planned(plan).samples is None


def _gather(function: Callable, given: dict[str, Any]) -> Tensor:
    x, index, axis = given["x"], given["index"], _axis("x", given)
    if isinstance(index, Tensor):
        index = _entries_of(index)
        count = x.shape[axis]
        rows = x.rows if isinstance(x, RowShardedTensor) else index.rows.end_with(count)
        rows, entries = rows or Layout.even(count), index.rows
        is_spread = isinstance(x, RowShardedTensor)
        given["x"] = rows_of(x, rows, axis) if is_spread else rows_for("x", x, rows, axis)
        given["index"] = _plan(index, rows, given)
    elif isinstance(index, Plan):
        entries, rows = _layouts_of(index)
        is_counted = isinstance(x, RowShardedTensor) and rows.is_in_order and not rows.knows_ids
        given["x"] = x.own if is_counted and x.order else rows_for("x", x, rows, axis)
    else:
        _check_row_numbers(index := index.rows, x.rows)
        given["x"], given["index"], entries = x.own, index, None
    if entries and isinstance(x, RowShardedTensor) and is_worth_a_formula(x, entries):
        own, plan = given["x"], given["index"]
        if _takes_formulas(plan) and own.shape[axis] == planned(plan).rows:
            return gather_rows(own, plan, entries, axis)
    y = function(given | {"dim": axis})
    return split(y, entries or _counted(y.shape[axis]), axis)


def _by_entries(function: Callable, given: dict[str, Any], to_rows: bool) -> Tensor:
    src, index, size = given["src"], given["index"], given.get("dim_size")
    axis = _axis("src", given)
    if isinstance(index, Tensor):
        index = _entries_of(index)
        entries, target = index.rows, _target(size, index.rows)
        given["index"], given["dim_size"] = _plan(index, target, given), None
        if to_rows and (y := _of_a_formula(given, entries)) is not None:
            return split(y, target, axis)
        given["src"] = rows_for("src", src, entries, axis)
    elif isinstance(index, Plan):
        entries, target = _layouts_of(index)
        if to_rows and size is None and (y := _of_a_formula(given, entries)) is not None:
            return split(y, target, axis)
        is_as_given = isinstance(src, RowShardedTensor) and (src.order or not entries.knows_ids)
        entries = src.rows if is_as_given else entries
        given["src"] = src.own if is_as_given else rows_for("src", src, entries, axis)
    else:
        given["src"], given["index"], entries, target = src.own, index.rows, src.rows, None
    y = function(given | {"dim": axis})
    if target is None:
        even: Any = (
            Partition.even(size, current_job().graph.size) if isinstance(size, int) else size
        )
        target = Layout.of(even, knows_ids=False)
        target.knows_ids = not target.is_in_order
    return split(y, target if to_rows else entries, axis)


def _of_a_formula(given: dict[str, Any], entries: Layout) -> Tensor | None:
    """Collective. The scatter by a plan of these entries, unless it is to get stored rows."""
    src, plan = given["src"], given["index"]
    if not isinstance(src, RowShardedTensor) or not _takes_formulas(plan):
        return None
    with checking():
        reduce = checked_reduction(given.get("reduce", "sum"))
    is_in_tiles = is_reduced_in_tiles(src) and entries.same(src.rows)
    return reduce_rows(src, plan, reduce) if is_in_tiles else None


def _target(size: Any, entries: Layout) -> Layout:
    """Where the result's rows go: as those whose size it is, or as the edges' nodes."""
    with checking():
        if isinstance(size, Count):
            return size.layout
        if isinstance(size, Partition):
            return Layout.of(check_partition(size, current_job().graph))
        if size is not None:
            return entries.end_with(check_count("dim_size", size)) or Layout.even(size)
        if not entries.ends or entries.ends[0] is not entries.ends[1]:
            raise ValueError(
                "dim_size is needed unless index is a row of the edge_index of one set of nodes, "
                "but is None; pass the result's row count, such as x.size(0)"
            )
        return entries.ends[0]
