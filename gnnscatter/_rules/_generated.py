"""TorchScript and fx graphs that treat each row alone, and so run on any rows as they are.

Finding a rule for each of a graph's steps costs far more than the steps do. So a graph is
interpreted once for each kind of arguments, on tensors that have no rows here, and with no job to
communicate in. If that works, and the number of rows is only ever a size, then no row of a result
depends on another. From then on the whole graph is one row-wise step.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import (
    aten_overloads,
    replaying_views,
    script_attribute,
    set_script_attribute,
    without_torch_function,
)
from .._job import without_job
from ..ops import row_wise, unheard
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
from ._counted import has_unused

_ANY = 1_000_003  # stands for the number of rows; a prime that no width will be
_MOST_KEPT = 1024
# Steps by their names. These tell something of a tensor, but nothing of its values.
_ASKING = {"size", "shape", "dim", "ndim", "len", "device", "dtype", "__is__", "__isnot__"}
# These only pass their arguments on, and the next do so if the first is a list.
_MOVING = {"ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "NumToTensor"}
_OF_LISTS = {"add", "append", "list", "slice", "getitem", "__getitem__", "TupleIndex"}
# These take the number of rows as a size.
_SIZING = {"reshape", "view", "expand", "broadcast_to", "broadcast_tensors"}
_SIZING |= {f"{new}{fill}" for new in ("", "new_") for fill in ("zeros", "ones", "empty")}
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}


class Generated(NamedTuple):
    """A function that has a graph.

    Attributes:
        graph: an object that lasts, and is the same for as long as the steps are.
        owner: what its attributes are read from.
        call: the function itself.
        interpret: `(args, watch)`, which takes each step through `watch`, unless that is None.
    """

    graph: Any
    owner: Any
    call: Callable[..., Any]
    interpret: Callable[[Sequence, Watch | None], Any]


class _Known(NamedTuple):
    """What the one interpretation has found.

    Attributes:
        results: as the graph returns them, with no rows in dimension `axis`.
        attributes: the path and the description of each attribute that it has read.
        row_bytes: of its widest tensor.
        cut_off: for each tensor among the arguments, whether it has a gradient, and gets none here.
    """

    results: Any
    axis: int
    attributes: list[tuple[Sequence[str], Any]]
    row_bytes: int
    cut_off: list[bool]


# Each entry has the graph, so that its id stays its own.
_known: dict[tuple, tuple[Any, _Known | None]] = {}


def as_one_step(code: Generated, args: Sequence) -> Any:
    """Collective. The results, or None unless the graph is known to treat each row alone."""
    spread = splits_in(args)
    if not spread or has_unused(args) or any(x.rows.total != spread[0].rows.total for x in spread):
        return None
    with without_torch_function():
        if (kinds := _described(args)) is None:
            return None
        device = spread[0].outline.device.type
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    key = id(code.graph), kinds, casts, torch.is_grad_enabled(), torch.get_default_dtype()
    if key not in _known or not _has_the_attributes(code.owner, _known[key][1]):
        if len(_known) >= _MOST_KEPT:
            del _known[next(iter(_known))]
        run_rule(lambda: _known.update({key: (code.graph, _worked_out(code, args))}), (), {})
    if (known := _known[key][1]) is None:
        return None
    rows, cut_off = spread[0].rows, iter(known.cut_off)
    args = map_tensors(lambda x: x.detach() if next(cut_off) else x, tuple(args))

    def rule(*args: Any) -> Any:
        args = map_tensors(lambda x: aligned(x, rows, x.axis) if splits_in(x) else x, args)
        return row_wise(_Step(code, known, args), args, {}, rows, known.axis)

    return run_rule(rule, tuple(args), {})


class _Step:
    """The graph as a function of plain rows."""

    def __init__(self, code: Generated, known: _Known, args: Sequence) -> None:
        self._code, self._results, self.row_bytes = code, known.results, known.row_bytes
        self._paths = [path for path, _ in known.attributes]
        self._attributes: dict[Sequence[str], Any] = {}
        self._axes = [x.axis if isinstance(x, RowShardedTensor) else None for x in tensors_in(args)]

    def __call__(self, *args: Any) -> Any:
        tensors = zip(tensors_in(args), self._axes, strict=True)
        x, axis = next((x, axis) for x, axis in tensors if axis is not None)
        if x.shape[axis]:
            # TorchScript's optimiser would give other bits in the first calls than in later ones.
            with torch.jit.optimized_execution(False), replaying_views(False), self._as_it_was():
                return self._code.call(*args)
        # torch cannot fill in the -1 of a shape that has no elements, but the rules can.
        rows, axes = _any_rows(x.device), iter(self._axes)

        def stand_in(x: Tensor) -> Tensor:
            return x if (axis := next(axes)) is None else wrap_local_rows(x, rows, axis)

        return locals_in(self._code.interpret(map_tensors(stand_in, args), None))

    def on_no_rows(self, *_: Any) -> Any:
        """A formula asks this of a step that it is to run later, when attributes may differ."""
        for path in self._paths:
            holder, name = _holder(self._code.owner, path)
            self._attributes[tuple(path)] = copy.deepcopy(script_attribute(holder, name))
        return self._results

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, value in self._attributes.items():
                holder, name = _holder(self._code.owner, path)
                stack.callback(set_script_attribute, holder, name, script_attribute(holder, name))
                set_script_attribute(holder, name, value)
            yield


def _holder(owner: Any, path: Sequence[str]) -> tuple[Any, str]:
    return functools.reduce(script_attribute, path[:-1], owner), path[-1]


def _any_rows(device: torch.device) -> Layout:
    return Layout(Partition([_ANY]), torch.empty(0, dtype=torch.int64, device=device), "any rows")


def _described(value: Any) -> Any:
    """All that the steps depend on, if they read no tensor's values. None if that is unknown."""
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
        with without_torch_function():
            if _described(script_attribute(*_holder(owner, path))) != description:
                return False
    return True


def _worked_out(code: Generated, args: Sequence) -> _Known | None:
    """In a rule. It changes nothing, and all ranks find the same."""

    def stand_in(x: Tensor) -> Tensor:
        if not isinstance(x, RowShardedTensor):
            return x.detach().as_subclass(Tensor).requires_grad_(x.requires_grad)
        own = x.outline.new_empty(replaced(x.outline.shape, x.axis, 0))
        own.requires_grad_(x.requires_grad or x.outline.requires_grad)
        return wrap_local_rows(own, rows, x.axis)

    with without_torch_function():
        rows = _any_rows(splits_in(args)[0].outline.device)
        args = map_tensors(stand_in, args)
    watch = Watch(args, rows)
    try:
        with without_job(), unheard():
            results = code.interpret(args, watch)
    except Exception:  # if the fault is the graph's, it is raised again on the true rows
        return None
    found: Any = [results] if isinstance(results, Tensor) else results
    if type(found) not in (tuple, list) or not found:
        return None
    for y in found:
        is_like_the_first = getattr(y, "rows", None) is rows and y.axis == found[0].axis
        if not is_like_the_first or watch.is_given(y):
            return None
    if len({_memory_of(y) for y in found}) < len(found):
        return None
    with without_torch_function():
        samples = map_tensors(lambda y: y.own.detach().requires_grad_(y.own.requires_grad), results)
        cut_off = _cut_off(locals_in(tensors_in(args)), locals_in(found))
    return _Known(samples, found[0].axis, watch.attributes, watch.row_bytes, cut_off)


def _cut_off(inputs: list[Tensor], results: Sequence[Tensor]) -> list[bool]:
    learned, roots = ([x for x in each if x.requires_grad] for each in (inputs, results))
    if not roots:
        return [False] * len(inputs)
    grads = torch.autograd.grad(
        roots, learned, list(map(torch.ones_like, roots)), allow_unused=True
    )
    unreached = {id(x) for x, grad in zip(learned, grads, strict=True) if grad is None}
    return [id(x) in unreached for x in inputs]


def _memory_of(x: Tensor) -> Any:
    with without_torch_function():
        return locals_in(x).untyped_storage()


class Watch:
    """Raises NotImplementedError at the first step that might not hold for other rows."""

    def __init__(self, given: Sequence, rows: Layout) -> None:
        self._given, self._rows, self.row_bytes = list(map(_memory_of, tensors_in(given))), rows, 0
        self.attributes: list[tuple[Sequence[str], Any]] = []

    def is_given(self, x: Tensor) -> bool:
        return any(memory is _memory_of(x) for memory in self._given)

    def step(self, name: str, args: Sequence, written: Any, run: Callable[[], Sequence]) -> list:
        """`run()` gives the step's results, and may change `written` in place."""
        is_of_a_list = name in _OF_LISTS and isinstance(args[0], tuple | list)
        if is_of_a_list:
            computed_with = () if name in ("add", "append") else args[1:]
        else:
            computed_with = () if name in _ASKING | _MOVING | _SIZING else args
        if _has_the_count(computed_with) and not (name == "Int" and isinstance(args[0], int)):
            raise NotImplementedError(f"{name} computes with the number of rows")
        if any(map(self.is_given, tensors_in(written))):
            raise NotImplementedError(f"{name} changes an argument")
        if any(_UNREPEATABLE.intersection(each.tags) for each in aten_overloads(name)):
            raise NotImplementedError(f"{name} draws random numbers, or finds a size")
        if _looks_for_a_size(name, args):
            raise NotImplementedError(f"{name} would take few rows for another dimension")
        results = list(run())
        computes = tensors_in(args) and not is_of_a_list and name not in _ASKING | _MOVING
        if computes and not all(map(tensors_in, results)):
            raise NotImplementedError(f"{name} reads a tensor's values, or counts them")
        for y in splits_in(results):
            self.row_bytes = max(self.row_bytes, math.prod(shape_of(y)) // _ANY * y.itemsize)
        return list(map(self._counted, results)) if name in _ASKING else results

    def attribute(self, path: Sequence[str], value: Any) -> None:
        with without_torch_function():
            description, tensors = _described(value), tensors_in(value)
            # The graph would use a parameter as it is, and not as an operand of the rule.
            if description is None or any(x.requires_grad or splits_in(x) for x in tensors):
                raise NotImplementedError(f"the attribute {'.'.join(path)} is no constant")
        self._given += map(_memory_of, tensors)
        self.attributes.append((path, description))

    def _counted(self, size: Any) -> Any:
        """A plain tensor that was expanded to the number of rows has it as a plain number."""
        if isinstance(size, tuple | list):
            return type(size)([self._counted(each) for each in size])
        if type(size) is not int or size != _ANY:
            return size
        count = Count(size)
        count.layout = self._rows
        return count


def _looks_for_a_size(name: str, args: Sequence) -> bool:
    """Without a dimension, `cross` takes the first of size 3, and `squeeze` all of size 1."""
    if name.removesuffix("_") not in ("cross", "squeeze") or not (spread := splits_in(args)):
        return False
    if isinstance(dims := args[-1], Tensor) or dims is None:
        return True
    dims, count = [dims] if isinstance(dims, int) else dims, len(shape_of(spread[0]))
    return any(dim % count == spread[0].axis for dim in dims)


def _has_the_count(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return any(map(_has_the_count, value))
    if isinstance(value, Tensor):
        return not isinstance(value, RowShardedTensor) and _ANY in value.shape
    return isinstance(value, int) and value == _ANY
