"""Scripts that treat each row alone, which TorchScript itself can then run on any rows.

Interpreting a script costs far more than its own steps do. So its graph is interpreted once for each
kind of arguments, on tensors that have no rows here, and with no job to communicate in. If that
works, and the number of rows is only ever a size, then no row of a result depends on another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import operator_for, script_attribute, without_torch_function
from .._job import without_job
from ..ops import row_wise
from ..partition import Partition
from ..tensor import (
    Count,
    Layout,
    RowShardedTensor,
    aligned,
    locals_in,
    map_tensors,
    replaced,
    run_rule,
    shape_of,
    splits_in,
    tensors_in,
    wrap_local_rows,
)

_ANY = 1_000_003  # stands for the number of rows; a prime that no width will be
_MOST_KEPT = 1024
# The steps that may be given that number, or a plain tensor of that size. Others could compute with it.
_SIZING = "reshape view expand broadcast_to broadcast_tensors size dim len zeros ones empty new_zeros new_ones new_empty Int"
_SIZING_STEPS = {f"aten::{name}" for name in _SIZING.split()} | {"prim::NumToTensor"}
_MOVING = "ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex"
_MOVING_STEPS = {f"prim::{name}" for name in _MOVING.split()}
_LIST_STEPS = {f"aten::{name}" for name in ("add", "slice", "append", "list", "__getitem__")}
_ASKING = {"aten::size", "aten::dim", "aten::len", "aten::__is__", "aten::__isnot__"}
_ASKING |= {"prim::device", "prim::dtype"}
#: `(script, its arguments, watch)`: the interpreter, which shows `watch` each step and its results.
Interpreter = Callable[[Any, list, Any], Any]


class _NotRowWise(Exception):
    pass


class _Known(NamedTuple):
    """What the one interpretation has found.

    Attributes:
        results: as the script returns them, with no rows.
        axis: the dimension of their rows.
        attributes: the path and the description of each attribute that it has read.
        row_bytes: of its widest tensor.
    """

    results: Any
    axis: int
    attributes: list[tuple[tuple[str, ...], Any]]
    row_bytes: int


# With the graph, so that its id stays its own.
_known: dict[tuple, tuple[Any, _Known | None]] = {}


def as_one_step(script: Any, given: list, interpreter: Interpreter) -> Any:
    """Collective. The script's results, or None unless it is known to treat each row alone."""
    if not (spread := splits_in(given)) or any(
        x.rows.total != spread[0].rows.total for x in spread
    ):
        return None
    owner, args = (given[0], given[1:]) if hasattr(script, "owner") else (None, given)
    with without_torch_function():
        graph, kinds = script.graph, _described(args)
        kind = spread[0].outline.device.type
    if kinds is None:
        return None
    casts = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    key = id(graph), kinds, casts, torch.is_grad_enabled(), torch.get_default_dtype()
    if key not in _known or not _has_the_attributes(owner, _known[key][1]):
        if len(_known) >= _MOST_KEPT:
            del _known[next(iter(_known))]
        run_rule(
            lambda: _known.update({key: (graph, _worked_out(script, given, interpreter))}), (), {}
        )
    if (known := _known[key][1]) is None:
        return None
    rows = spread[0].rows
    axes = [x.axis if isinstance(x, RowShardedTensor) else None for x in tensors_in(args)]
    step = _Step(script, given[: len(given) - len(args)], axes, known, interpreter)

    def rule(*args: Any) -> Any:
        args = map_tensors(lambda x: aligned(x, rows, x.axis) if splits_in(x) else x, args)
        return row_wise(step, args, {}, rows, known.axis)

    return run_rule(rule, tuple(args), {})


class _Step:
    """The script as a function of plain rows."""

    def __init__(
        self, script: Any, owner: list, axes: list, known: _Known, interpreter: Interpreter
    ) -> None:
        self._script, self._owner, self._axes, self._interpreter = script, owner, axes, interpreter
        self._results, self.row_bytes = known.results, known.row_bytes

    def __call__(self, *args: Any) -> Any:
        x, axis = next(
            pair for pair in zip(tensors_in(args), self._axes, strict=True) if pair[1] is not None
        )
        if x.shape[axis]:
            # TorchScript's optimiser would give other bits in the first calls than in later ones.
            with torch.jit.optimized_execution(False):
                return self._script(*args)
        # TorchScript cannot fill in the -1 of a shape that has no elements, but the rules can.
        rows, axes = _any_rows(x.device), iter(self._axes)
        args = map_tensors(
            lambda x: x if (axis := next(axes)) is None else wrap_local_rows(x, rows, axis), args
        )
        return locals_in(self._interpreter(self._script, [*self._owner, *args], None))

    def on_no_rows(self, *_: Any) -> Any:
        return self._results


def _any_rows(device: torch.device) -> Layout:
    return Layout(Partition([_ANY]), torch.empty(0, dtype=torch.int64, device=device), "any rows")


def _described(value: Any) -> Any:
    """All that the script's steps depend on, if it reads no tensor's values. None if unknown."""
    if isinstance(value, RowShardedTensor):
        like = value.outline
        row = tuple(replaced(like.shape, value.axis, None))
        return row, like.dtype, like.device, like.requires_grad or value.requires_grad
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device, value.requires_grad, value.layout
    if isinstance(value, tuple | list):
        parts = tuple(map(_described, value))
        return None if None in parts else parts
    is_simple = type(value) in (bool, int, float, str, type(None))
    return (type(value), value) if is_simple else None


def _has_the_attributes(owner: Any, known: _Known | None) -> bool:
    """Modules of one class share their graph, and an attribute may have been changed."""
    for path, description in known.attributes if known else ():
        value = owner
        for name in path:
            value = script_attribute(value, name)
        with without_torch_function():
            if _described(value) != description:
                return False
    return True


def _worked_out(script: Any, given: list, interpreter: Interpreter) -> _Known | None:
    """In a rule. It changes nothing, and all ranks find the same."""
    with without_torch_function():
        rows = _any_rows(splits_in(given)[0].outline.device)

        def stand_in(x: Tensor) -> Tensor:
            learns = x.requires_grad
            if not isinstance(x, RowShardedTensor):
                return x.detach().as_subclass(Tensor).requires_grad_(learns)
            own = x.outline.new_empty(replaced(x.outline.shape, x.axis, 0))
            return wrap_local_rows(
                own.requires_grad_(learns or x.outline.requires_grad), rows, x.axis
            )

        given = map_tensors(stand_in, given)
    watch = _Watch(given, rows)
    try:
        with without_job(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
            results = interpreter(script, given, watch)
    except Exception:  # if the fault is the script's, interpreting it on the rows raises it again
        return None
    found: Any = [results] if isinstance(results, Tensor) else results
    if type(found) not in (tuple, list) or not found or len(splits_in(found)) != len(found):
        return None
    if any(y.rows is not rows or y.axis != found[0].axis or watch.is_given(y) for y in found):
        return None
    if len({_memory_of(y) for y in found}) < len(found):
        return None
    with without_torch_function():
        samples = map_tensors(lambda y: y.own.detach().requires_grad_(y.own.requires_grad), results)
    return _Known(samples, found[0].axis, watch.attributes, watch.row_bytes)


def _memory_of(x: Tensor) -> Any:
    with without_torch_function():
        return locals_in(x).untyped_storage()


class _Watch:
    """Raises at the first step that TorchScript might not repeat on other rows."""

    def __init__(self, given: list, rows: Layout) -> None:
        self._given, self._rows, self.row_bytes = list(map(_memory_of, tensors_in(given))), rows, 0
        self._paths: dict[int, tuple[str, ...]] = {}
        self.attributes: list[tuple[tuple[str, ...], Any]] = []

    def is_given(self, x: Tensor) -> bool:
        return any(memory is _memory_of(x) for memory in self._given)

    def __call__(self, node: Any, args: list, run: Callable[[], Any]) -> Any:
        """`run()` takes the step."""
        kind = node.kind()
        is_on_a_list = kind in _LIST_STEPS and isinstance(args[0], list)
        if is_on_a_list and kind != "aten::append":
            counts = kind != "aten::add" and _has_the_count(args[1:])
        else:
            counts = (
                not is_on_a_list
                and kind not in _SIZING_STEPS | _MOVING_STEPS
                and _has_the_count(args)
            )
        if counts or (
            node.schema() != "(no schema)" and not is_on_a_list and self._has_effects(node, args)
        ):
            raise _NotRowWise
        results = list(run())
        if kind == "prim::GetAttr":
            self._note_attribute(node, results[0])
        elif kind not in _ASKING | _MOVING_STEPS and not is_on_a_list and tensors_in(args):
            if not all(isinstance(y, Tensor) or tensors_in(y) for y in results):
                raise _NotRowWise  # it has read a tensor's values, or counted its elements
        for y in splits_in(results):
            self.row_bytes = max(self.row_bytes, math.prod(shape_of(y)) // _ANY * y.itemsize)
        return list(map(self._counted, results)) if kind == "aten::size" else results

    def _has_effects(self, node: Any, args: list) -> bool:
        operator, schema = operator_for(node)
        if not schema.name.startswith(("aten::", "prim::")):
            return True
        if {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape} & set(operator.tags):
            return True
        pairs = zip(schema.arguments, args, strict=False)
        written = [x for p, x in pairs if p.alias_info and p.alias_info.is_write]
        return any(map(self.is_given, tensors_in(written)))

    def _note_attribute(self, node: Any, value: Any) -> None:
        path = (*self._paths.get(node.input().unique(), ()), node.s("name"))
        self._paths[node.output().unique()] = path
        if node.output().type().kind() == "ClassType":
            return
        with without_torch_function():
            description, tensors = _described(value), tensors_in(value)
            # TorchScript would use a parameter as it is, and not as an operand of the rule.
            if description is None or any(x.requires_grad or splits_in(x) for x in tensors):
                raise _NotRowWise
        self._given += map(_memory_of, tensors)
        self.attributes.append((path, description))

    def _counted(self, size: Any) -> Any:
        if isinstance(size, list):
            return list(map(self._counted, size))
        if size != _ANY:
            return size
        count = Count(size)
        count.layout = self._rows
        return count


def _has_the_count(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_the_count, value))
    if isinstance(value, Tensor):
        return not isinstance(value, RowShardedTensor) and _ANY in value.shape
    return isinstance(value, Count)
