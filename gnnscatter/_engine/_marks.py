"""Marks on autograd's graph that say whose a value is, and the terms that a loss is made of.

Nothing here communicates or reads a tensor.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat

_KEY = "gnnscatter"
_SUMS = ("AddBackward0", "SubBackward0", "StackBackward0", "CatBackward0")


class Mark(enum.Flag):
    """What a tensor is, or what it is computed from."""

    NOTHING = 0
    ROWS = enum.auto()  # this rank's own
    WHOLE = enum.auto()  # equal on several ranks
    LOSS = enum.auto()  # from `mean_loss` or `count_once`, which need the full gradient
    MEAN = enum.auto()  # beside LOSS: from `mean_loss`
    PARAMETER = enum.auto()
    SUMMED = enum.auto()  # a parameter whose gradient DataParallel sums
    OUTPUT = enum.auto()  # of a model: rows, even if only its parameters need a gradient
    UNKNOWN = enum.auto()  # a plain leaf, or the result of code that has left no mark


class Value(NamedTuple):
    """A tensor as autograd knows it. Compiled code is one node with many results."""

    node: Any
    place: int = 0

    @property
    def mark(self) -> Mark:
        return self.node.metadata.get((_KEY, self.place), Mark.NOTHING)

    def set_mark(self, kind: Mark) -> None:
        """The first mark stays."""
        self.node.metadata.setdefault((_KEY, self.place), kind)

    @property
    def inputs(self) -> list[Value]:
        return [Value(*edge) for edge in self.node.next_functions if edge[0] is not None]

    @property
    def shape(self) -> list[str]:
        """As text: while tracing, to compare a size whose value is unknown would raise."""
        return [str(size) for size in _compat.result_shape(self.node, self.place)]

    @property
    def is_ours(self) -> bool:
        """Whether it is the result of one of gnnscatter's operators, outside compiled code."""
        function = _compat.function_of(self.node)
        return function is not None and function.__module__.startswith(f"{_KEY}.")

    @property
    def is_scalar(self) -> bool:
        return all(size == "1" for size in self.shape)


def values_of(tensors: Iterable[object]) -> list[Value]:
    """Of those that are results of operations with a derivative."""
    with _compat.without_torch_function():
        return [
            Value(y.grad_fn, y.output_nr)
            for y in tensors
            if isinstance(y, Tensor) and y.grad_fn is not None
        ]


def values_below(tops: Iterable[Value]) -> list[Value]:
    seen = set(values := list(tops))
    for value in values:
        new = [child for child in dict.fromkeys(value.inputs) if child not in seen]
        values += new
        seen.update(new)
    return values


def leaves_below(top: Any) -> list[Tensor]:
    """The leaves that an autograd node depends on."""
    nodes = (value.node for value in values_below([Value(top)]))
    return [node.variable for node in nodes if hasattr(node, "variable")]


def sources(top: Value) -> Mark:
    """The marks and leaves that a value is computed from. The search ends at the first rows."""
    found, pending, seen = Mark.NOTHING, [(top, False)], {top}
    while pending and Mark.ROWS not in found:
        value, in_model = pending.pop()
        if (kind := _kind(value)) and kind is not Mark.OUTPUT:
            unsure = kind & (Mark.PARAMETER | Mark.SUMMED | Mark.UNKNOWN)
            found |= Mark.ROWS if in_model and unsure else kind
        else:
            below = [child for child in value.inputs if child not in seen]
            seen.update(below)
            pending += [(child, in_model or bool(kind)) for child in below]
    return found


def _kind(value: Value) -> Mark:
    """What the value is, or NOTHING if that follows from its inputs."""
    if kind := value.mark:
        return kind
    if isinstance(leaf := getattr(value.node, "variable", None), Tensor):
        leaf = torch.func.debug_unwrap(leaf)  # under `torch.func`, what the caller passed
        if not isinstance(leaf, nn.Parameter):
            return Mark.UNKNOWN
        return Mark.ROWS if hasattr(leaf, "row_ids") else Mark.PARAMETER
    if _compat.function_of(value.node) is None:
        return Mark.NOTHING
    if value.is_ours:
        return Mark.ROWS
    # Of several results, nothing says which depends on which input.
    through = _compat.number_of_results(value.node) == 1 and loss_just_below(value)
    return Mark.NOTHING if through else Mark.UNKNOWN


def terms(roots: Iterable[Value]) -> Iterator[tuple[Value, Mark]]:
    """The parts of what is differentiated, each with its sources.

    A whole value is a part if it gets its gradient from no rows: it is added to them, not used by
    them. A part of unknown kind is followed further, as it may have such a one in it.
    """
    seen = set(pending := list(roots))
    while pending:
        value = pending.pop()
        made_of = sources(value)
        if value.mark or not made_of & (Mark.ROWS | Mark.LOSS):
            yield value, made_of
            if value.mark or Mark.UNKNOWN not in made_of:
                continue
        elif Mark.ROWS in made_of:
            yield value, Mark.ROWS
        below = _parts(value, made_of)
        pending += [child for child in dict.fromkeys(below) if child not in seen]
        seen.update(below)


def _parts(value: Value, made_of: Mark) -> list[Value]:
    below = value.inputs
    if _kind(value):
        return []
    if Mark.LOSS in made_of and Mark.ROWS not in made_of:
        return below
    if not value.is_scalar:  # each rank's rows, unless whole ones are appended to them
        if _compat.joins_rows(value.node):
            return [child for child in below if sources(child) & (Mark.WHOLE | Mark.LOSS)]
        return below if len(below) == 1 and below[0].shape == value.shape else []
    if len(below) == 1 or value.node.name() in _SUMS:
        return below
    # A whole factor of this rank's own term is no part.
    own = Mark.LOSS | (Mark.ROWS if Mark.ROWS in made_of else Mark.UNKNOWN)
    return [child for child in below if sources(child) & own]


def loss_just_below(top: Value) -> bool:
    """Whether a loss went into the value, within a few steps or by way of scalars."""
    pending = [(child, 0) for child in top.inputs]
    for value, depth in pending:
        if Mark.LOSS in (kind := value.mark):
            return True
        if not kind and len(pending) < 64 and (depth < 2 or value.is_scalar):
            pending += [(child, depth + 1) for child in value.inputs]
    return False
