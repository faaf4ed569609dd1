"""Reading nodes by an edge's end, and reducing into them. These are a formula's only exchanges.

Both make the exchange that the plain gather or scatter would, once for each distinct node.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._compat import without_torch_function
from ..._control import operation
from ..._job import current_job
from ..._kernels import ACCUMULATOR
from ..._plan import Plan, gather, per_row, scatter
from ..._torchlib import Call, is_direct
from ...tensor import Layout, RowShardedTensor, everywhere
from .._rows import rows_back, rows_first
from . import _formula
from ._ends import End
from ._formula import Formula, formula_of, may_have_formulas, read
from ._run import Reduction, hollow, ties_of, with_history, with_values
from ._stored import stored
from ._tape import Step, Tape, Value, needed_steps

_GATHER, _SCATTER = Call("dist_gather"), Call("dist_scatter")
_RETURN = Call("dist_message.backward")
_ADD = "add", "add_", "__add__", "__iadd__"


def is_worth_a_formula(x: RowShardedTensor, entries: Layout) -> bool:
    """For `x[index]`. All ranks get the same answer."""
    with without_torch_function():
        like, device = x.outline, current_job().device
        width = math.prod(size for dim, size in enumerate(like.shape) if dim != x.axis)
        is_real = like.is_floating_point() and like.device == device and is_direct(like)
        return is_real and _formula.is_large(entries, width * like.itemsize, device)


@operation(_GATHER.name)
def gather_rows(
    x: Tensor, plan: Plan, entries: Layout, axis: int, when_used: bool = False
) -> RowShardedTensor:
    """Collective, in a rule. The formula of `x[index]`, for this rank's plain rows `x`.

    With `when_used`, rows travel at the formula's first use.
    """
    with without_torch_function():
        end, own = End.of(plan), rows_first(x, axis)
        table = _Table.apply(own, end) if when_used else gather(_GATHER, own, *end.gathering)
        nodes, rows = Value(x.shape, x.dtype, axis), Value(x.shape, x.dtype, axis)
        nodes.end = end
        tape = Tape([Step(read, (nodes,), {}, [nodes], [rows])], rows, len(end.places), x.device)
        formula = Formula(tape, {nodes: table}, {nodes} if table.requires_grad else set())
        if when_used:
            formula.fetch = functools.partial(_fetch, [stored(own, 0)], table, end)
        return formula.as_tensor(entries)


class _Table(torch.autograd.Function):
    """The history of a gather whose rows are yet to travel."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, end: End) -> Tensor:
        ctx.end, ctx.call = end, _RETURN._replace(origin=current_job().graph.calls)
        return hollow((end.nodes, *own.shape[1:]), own.dtype, own.device)

    @staticmethod
    @operation(_RETURN.name)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return scatter(ctx.call, grad, ctx.end.handle, ctx.end.own, "sum"), None


def _fetch(waiting: list[Any], table: Tensor, end: End) -> None:
    if not waiting:
        return
    source, own = waiting.pop()
    source.check(own)
    # The ranks compare whether their rows need a gradient, since the backward exchanges.
    with (
        without_torch_function(),
        torch.inference_mode(table.is_inference()),
        torch.set_grad_enabled(table.requires_grad),
    ):
        table.data = gather(_GATHER, own, *end.gathering)


def is_reduced_in_tiles(src: RowShardedTensor, is_a_message: bool = False) -> bool:
    """Collective. Whether `src` is a formula for `reduce_rows`, and not one that is better stored.

    A rank may have evaluated it alone, such as to print it, so the ranks have to agree.
    """
    if not (is_a_message or may_have_formulas(src.rows)):
        return False
    with without_torch_function():
        formula = formula_of(src) if src.dtype in ACCUMULATOR else None
    if formula is not None and not is_a_message:
        is_narrow = formula.tape.result.row_bytes < _formula.NARROW
        formula = None if is_narrow or _updates_a_state(formula.tape) else formula
    return everywhere("choosing tiles", formula is not None)


def reduce_rows(src: RowShardedTensor, plan: Plan, how: str, own: Tensor | None = None) -> Tensor:
    """Collective, in a rule. `dist_scatter` of a formula, as this rank's plain rows.

    `own` has a further entry for each of this rank's nodes.
    """
    with without_torch_function():
        own = None if own is None else rows_first(own, src.axis)
        return rows_back(_reduced(src.formula, plan, how, own).to(src.dtype), src.axis)


@operation(_SCATTER.name)
def _reduced(formula: Formula, plan: Plan, how: str, own: Tensor | None) -> Tensor:
    tape, leaves, end = formula.tape, formula.leaves, End.of(plan)
    into, tape.result.is_used = Reduction(end, how if how in ("max", "min") else None), True
    table = with_history(tape, leaves, formula.learned, into)
    if own is None and not (into.extreme and end.crosses and table.requires_grad):
        return _scattered(table, end, how)
    if into.extreme:
        return _extreme(formula, into, table, own)
    assert own is not None
    counts, sums = _scattered(end.degree, end) + 1, _scattered(table, end) + own
    divide = torch.div if sums.is_floating_point() else torch.floor_divide
    return divide(sums, per_row(counts, sums))


def _scattered(table: Tensor, end: End, how: Any = "sum") -> Tensor:
    return scatter(_SCATTER, table, end.handle, end.own, how)


def _extreme(formula: Formula, into: Reduction, table: Tensor, own: Tensor | None) -> Tensor:
    """Collective. Tied entries share the gradient equally, however many of them each rank has."""
    end, y = into.end, _scattered(table.detach(), into.end, into.extreme)
    if own is not None:
        own = own.to(y.dtype)
        better = (torch.maximum if into.extreme == "max" else torch.minimum)(y, own.detach())
        y = torch.where(per_row(_scattered(end.degree, end) > 0, y), better, own.detach())
    learns = table.requires_grad or (own is not None and own.requires_grad)
    if not (learns and torch.is_grad_enabled()):
        return y
    is_chosen = _equal(table, gather(_GATHER, y, *end.gathering))
    ties = ties_of(formula.tape, formula.leaves, into) * is_chosen
    counts, sums = _scattered(ties, end), _scattered(table * ties, end)
    if own is not None:
        counts, sums = counts + _equal(own, y), sums + own * _equal(own, y)
    return with_values(sums / counts.clamp(min=1), y)


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _updates_a_state(tape: Tape) -> bool:
    """Whether it is `state + f(state, nodes)`, perhaps followed by a norm or an activation.

    The next layer will read such rows. That would store them anyway, but compute them twice.
    """
    makers = {value: step for step in tape.steps for value in step.results}
    step = makers.get(tape.result)
    while step and len(rows := [value for value in step.inputs if value.axis is not None]) == 1:
        step = makers.get(rows[0])
    if step is None or len(rows) != 2:
        return False
    function = step.args[0] if callable(step.args[0]) else step.function  # one that works in place
    if getattr(function, "__name__", "") not in _ADD:
        return False

    def inputs(result: Value) -> set[Value]:
        return {value for step in needed_steps(tape.steps, [result]) for value in step.inputs}

    for state, update in rows, rows[::-1]:
        reads, is_of_nodes = inputs(update), state in makers and makers[state].function is read
        if state in reads and state.shape == tape.result.shape and not is_of_nodes:
            return any(value.end for value in reads - inputs(state))
    return False
