"""A DistTensor's formula, and extending it by a step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat import in_a_functions_forward, saved_tensors_hook, without_torch_function
from ..._control import note_held
from ..._job import current_job
from ..._torchlib import is_direct
from ...tensor import (
    Layout,
    RowShardedTensor,
    locals_in,
    map_tensors,
    note_copy,
    split,
    splits_in,
    tensors_in,
    traced,
    wrap_local_rows,
)
from . import _ends
from ._run import Leaves, hollow, values_of, with_history
from ._stored import copied, stored
from ._sweep import unheard, unseen
from ._tape import Step, Tape, Value, mapped, replay

#: Rows per edge of fewer bytes than this are stored: they cost little beside the edge's indices.
NARROW = 64
#: On a rank with no more than this many tiles, computing at once is quicker.
FEW_TILES = 2
_WIDEST_ROW = 1 << 13  # assumed in order to pass over small graphs at a glance
#: A dimension, or a function that finds it from the result.
Axis = int | Callable[[Tensor], int]


def is_large(rows: Layout, row_bytes: int, device: torch.device) -> bool:
    """Whether such rows are worth a formula. All ranks get the same answer."""
    least = FEW_TILES * _ends.tile_bytes(device)
    return row_bytes >= NARROW and max(rows.partition.sizes) * row_bytes > least


class Formula:
    """How to compute one DistTensor's rows from the `leaves`.

    Attributes:
        learned: the leaves and the steps' results that its gradient reaches.
        outline: a tensor of the rows' shape that has their history. It has no memory until
            `evaluate` makes it the rows themselves.
        base: for a view, the DistTensor that it is a view of, and the step that makes it.
        views: the DistTensors that have this one as their base.
        fetch: to call before it is used. It is collective if its table has not been gathered yet.
        hook: the saved tensors hook that it was made under, such as an activation checkpoint's.
    """

    def __init__(self, tape: Tape, leaves: Leaves, learned: set[Value]) -> None:
        self.tape, self.leaves, self.learned = tape, leaves, learned
        self.base: tuple[RowShardedTensor, Step] | None = None
        self.views: list[weakref.ref[RowShardedTensor]] = []
        self.fetch: Callable[[], None] = type(None)
        self.hook, value = saved_tensors_hook(), tape.result
        if learned:
            self.outline, self.learned = with_history(tape, leaves, learned), {*learned, value}
        else:
            self.outline = hollow(value.shape_for(tape.edges), value.dtype, tape.device)
        value.rows = weakref.ref(self.outline)

    def as_tensor(self, rows: Layout) -> RowShardedTensor:
        x = wrap_local_rows(self.outline, rows, self.tape.result.axis)  # type: ignore[arg-type]
        self.attach(x)
        return x

    def attach(self, x: RowShardedTensor) -> None:
        vars(x).pop("own", None)
        x.formula, x.watch = self, functools.partial(setattr, self.tape.result, "is_watched", True)

    def evaluate(self, x: RowShardedTensor) -> None:
        """Give `x` its rows. Its views, and its base, then share memory as in one process."""
        if self.base is not None:
            self.base[0].own  # noqa: B018
            return
        with without_torch_function(), torch.inference_mode(self.outline.is_inference()):
            self.fetch()
            self.outline.data = values_of(self.tape, self.leaves)
            note_held("a formula in full", self.outline.nbytes)
            self._give(x, self.outline)

    def _give(self, x: RowShardedTensor, own: Tensor) -> None:
        x.own, x.formula, unvisited = own, None, [(self, own)]
        while unvisited:
            formula, rows = unvisited.pop()
            for view in formula.live_views():
                unvisited.append((theirs := view.formula, theirs._become_view(view, rows)))

    def _become_view(self, x: RowShardedTensor, of: Tensor) -> Tensor:
        (base, step), value = self.base, self.tape.result  # type: ignore[misc]
        known = {v: of if v.axis is not None else self.leaves[v] for v in step.inputs}
        with unseen(of.device), torch.enable_grad():
            replay([step], known, of.device)
        x.own, x.formula = known[value], None
        if value.is_watched and value.is_used:
            # Earlier results send their gradients to the outline, so that has to stay.
            self.outline.data = x.own.detach().clone()
            x.own = self.outline
            note_copy(x, base)
        else:
            is_used = value.is_used or in_a_functions_forward()
            x.watch = _refuse_late_gradient if is_used else None
            if x.own.requires_grad:
                with torch.enable_grad():
                    x.renew_history()
        return x.own

    def live_views(self) -> list[Any]:
        return [x for ref in self.views if (x := ref()) is not None and x.formula is not None]

    @property
    def only_reads(self) -> bool:
        """Whether its rows are those of nodes, which are quicker to read again than to store."""
        return all(step.function is read or step.results[0].is_view for step in self.tape.steps)


def read(rows: Tensor) -> Tensor:
    """The first step of a formula that reads a table of nodes."""
    return rows


def _refuse_late_gradient() -> None:
    raise NotImplementedError(
        "the gradient of this view of rows per edge must be asked for before the view is used, "
        "since its rows were not held then; call .retain_grad() on it right after making it"
    )


def formula_of(x: RowShardedTensor) -> Formula | None:
    """The formula of `x`, if a later step or a reduction may build on it."""
    # An activation checkpoint repeats its code, and must then find its inputs as they were.
    if x.formula is not None and saved_tensors_hook() not in (None, x.formula.hook):
        x.own  # noqa: B018
    if x.formula is not None:
        x.formula.fetch()
    return x.formula


def row_wise(
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict[str, Any],
    rows: Layout,
    axis: Axis,
    in_place: bool = False,
) -> Any:
    """In a rule: `function` of this rank's rows, for one that treats each row alone.

    Each DistTensor among the arguments has the layout `rows`. The function must take any number of
    rows, and give the same result whenever it is called. `axis` is the dimension of each result's
    rows, from the end if negative. If it works `in_place`, the result is its first argument.
    """
    operands = splits_in(args, kwargs)
    if _may_wait(operands, rows, in_place):
        with without_torch_function():
            if (found := _extended(function, args, kwargs, rows, axis, in_place)) is not None:
                return found
    return at_once(function, args, kwargs, rows, axis, in_place)


def at_once(
    function: Callable, args: tuple, kwargs: dict, rows: Layout, axis: Axis, in_place: bool = False
) -> Any:
    """The same, but never as a formula."""
    results = traced(function, *locals_in(args), **(kwargs and locals_in(kwargs)))
    if in_place:
        return args[0]
    return map_tensors(lambda y: split(y, rows, _axis_of(y, axis)), results)


def _axis_of(y: Tensor, axis: Axis) -> int:
    return axis % y.dim() if isinstance(axis, int) else axis(y)


def may_have_formulas(rows: Layout) -> bool:
    """At a glance, and alike on all ranks. `dist_message` has them on smaller graphs too."""
    return is_large(rows, _WIDEST_ROW, current_job().device)


def _may_wait(operands: list[RowShardedTensor], rows: Layout, in_place: bool) -> bool:
    """Whether the result may be a formula. Operands that should not stay one are evaluated."""
    if all(x.formula is None for x in operands):
        is_of_edges = bool(rows.ends) and not in_place
        return is_of_edges and may_have_formulas(rows) and is_direct()
    for x in operands:
        # The model comes back to these rows after they were used: they are its state.
        if (formula := formula_of(x)) and formula.tape.result.is_swept and not formula.only_reads:
            x.own  # noqa: B018
    if in_place:
        formula = operands[0].formula
        if formula is None or formula.base is not None or formula.live_views():
            return False
        if formula.learned and not torch.is_grad_enabled():
            return False
    return is_direct()


def _on_a_copy(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    function(x := x.clone(), *args, **kwargs)
    return x


def _extended(
    function: Callable, args: tuple, kwargs: dict, rows: Layout, axis: Any, in_place: bool
) -> Any:
    """The results as formulas, or None if they are to be computed at once."""
    operands, device = tensors_in((args, kwargs)), current_job().device
    spread = {id(x): x for x in operands if isinstance(x, RowShardedTensor)}
    if any(x.device != device for x in spread.values()):
        return None
    if in_place:
        function, args = _on_a_copy, (function, *args)
    # On no rows, torch itself tells each result's shape and type, and checks the arguments.
    empty = {key: _without_rows(x) for key, x in spread.items()}
    given = map_tensors(lambda x: empty.get(id(x), x), (args, kwargs))
    with unheard():
        found = getattr(function, "on_no_rows", function)(*given[0], **given[1])
    samples = tensors_in(found)
    if not samples or any(y.device != device or y.layout is not torch.strided for y in samples):
        return None
    values = [Value(y.shape, y.dtype, _axis_of(y, axis)) for y in samples]
    memory = samples[0].untyped_storage()
    base = next((x for key, x in spread.items() if empty[key].untyped_storage() is memory), None)
    for value in values:
        value.is_view = base is not None
    if (base is not None and base.formula is None) or kwargs.get("requires_grad"):
        return None
    if all(x.formula is None for x in spread.values()):
        widest = max(getattr(function, "row_bytes", 0), *(value.row_bytes for value in values))
        grows = all(widest > Value(x.shape, x.dtype, x.axis).row_bytes for x in spread.values())
        worth = samples[0].requires_grad or (grows and samples[0].is_floating_point())
        if not (worth and is_large(rows, widest, device)):
            return None
    step, steps, leaves, learned = _recorded(function, args, kwargs, values, device)
    formulas = [
        Formula(
            Tape(steps, value, len(rows.ids), device), leaves, learned if y.requires_grad else set()
        )
        for value, y in zip(values, samples, strict=True)
    ]
    if in_place:
        formulas[0].attach(args[1])
        args[1].renew_history()
        return args[1]
    results = [formula.as_tensor(rows) for formula in formulas]
    for x in results if base is not None else ():
        x.formula.base = base, step
        base.formula.views.append(weakref.ref(x))  # type: ignore[union-attr]
    remaining = iter(results)
    return map_tensors(lambda _: next(remaining), found)


def _without_rows(x: RowShardedTensor) -> Tensor:
    like = x.outline
    shape = (*like.shape[: x.axis], 0, *like.shape[x.axis + 1 :])
    learns = like.requires_grad and not torch.is_inference_mode_enabled()
    return torch.empty(shape, dtype=like.dtype, device=like.device, requires_grad=learns)


def _recorded(
    function: Callable, args: tuple, kwargs: dict, results: list[Value], device: torch.device
) -> tuple[Step, list[Step], Leaves, set[Value]]:
    """The call as a step, all steps up to it, their leaves, and which of those are learned."""
    steps: dict[int, Step] = {}
    leaves: Leaves = {}
    learned: set[Value] = set()
    inputs: list[Value] = []

    def value_of(x: Tensor) -> Value:
        if isinstance(x, RowShardedTensor) and (formula := x.formula) is not None:
            steps.update((id(step), step) for step in formula.tape.steps)
            leaves.update(formula.leaves)
            learned.update(formula.learned)
            value = formula.tape.result
            value.is_used = True
        else:
            value, leaf = stored(x.own, x.axis) if isinstance(x, RowShardedTensor) else copied(x)
            leaves[value] = leaf
            learned.update([value] if leaf.requires_grad else [])
        inputs.append(value)
        return value

    args, kwargs = mapped((args, kwargs), Tensor, value_of)
    kind = device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    modes = torch.is_grad_enabled(), autocast, torch.get_default_dtype()
    step = Step(function, args, kwargs, inputs, results, *modes)
    return step, [*steps.values(), step], leaves, learned
