"""A formula's steps: torch calls on this rank's rows, which hold for any number of rows.

A tape holds no tensor, so autograd's nodes can keep one and still free their memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ._ends import End


class Value:
    """Stands for a tensor on a tape.

    Attributes:
        axis: the dimension of its rows, in which `shape` has 0; None if it has no rows.
        end: for a row of each edge's node at that end, the end. Its tensor is the nodes' table.
        check: for a stored tensor, raises if it has been changed unseen.
        rows: for a step's result, gives the tensor that has its place in autograd's graph, or None.
        is_view: whether it shares the memory of its step's input.
        is_used: whether a later step or a reduction reads it.
        is_swept: whether it has been computed, and dropped, in some sweep over the tiles.
        is_watched: whether the user has asked for its gradient.
    """

    end: End | None = None
    check: Callable[[Tensor], None] | None = None
    rows: Callable[[], Tensor | None] = type(None)
    is_view = is_used = is_swept = is_watched = False

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, axis: int | None) -> None:
        self.shape, self.dtype, self.axis = tuple(shape), dtype, axis
        if axis is not None:
            self.shape = self.shape_for(0)

    def shape_for(self, count: int) -> tuple[int, ...]:
        axis: Any = self.axis
        return (*self.shape[:axis], count, *self.shape[axis + 1 :])

    @property
    def row(self) -> tuple[int, ...]:
        return tuple(size for dim, size in enumerate(self.shape) if dim != self.axis)

    @property
    def row_bytes(self) -> int:
        return 0 if self.axis is None else math.prod(self.row) * self.dtype.itemsize


class Step(NamedTuple):
    """A call with Values in place of its tensors, and the modes that it was made in."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    inputs: Sequence[Value]
    results: Sequence[Value]
    grad: bool = True
    autocast: torch.dtype | None = None
    default_dtype: torch.dtype | None = None


class Tape(NamedTuple):
    """The steps that give `result` for each of this rank's `edges`."""

    steps: Sequence[Step]
    result: Value
    edges: int
    device: torch.device

    def up_to(self, result: Value, known: Collection[Value]) -> Tape:
        return self._replace(steps=needed_steps(self.steps, [result], known), result=result)


def needed_steps(
    steps: Sequence[Step], results: Iterable[Value], known: Collection[Value] = ()
) -> list[Step]:
    needed, kept = set(results).difference(known), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.results):
            needed.update(value for value in step.inputs if value not in known)
            kept.append(step)
    return kept[::-1]


def mapped(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """torch's pytree does this too, but several times more slowly than a tile can afford."""
    if isinstance(tree, kind):
        return convert(tree)
    if isinstance(tree, tuple | list):
        parts = [mapped(part, kind, convert) for part in tree]
        return parts if type(tree) is list else tuple(parts)
    if isinstance(tree, dict):
        return {key: mapped(part, kind, convert) for key, part in tree.items()}
    return tree


def replay(steps: Sequence[Step], known: dict[Value, Tensor], device: torch.device) -> None:
    """Add the steps' results to `known`. Call it with autocast off."""
    find, usual = known.__getitem__, torch.get_default_dtype()
    for function, args, kwargs, _, results, grad, autocast, default in steps:
        args, kwargs = mapped(args, Value, find), kwargs and mapped(kwargs, Value, find)
        if grad and autocast is None and default in (None, usual):
            found = function(*args, **kwargs)
        else:
            casting = torch.autocast(device.type, autocast, bool(autocast), cache_enabled=False)
            torch.set_default_dtype(default or usual)
            try:
                with torch.set_grad_enabled(grad and torch.is_grad_enabled()), casting:
                    found = function(*args, **kwargs)
            finally:
                torch.set_default_dtype(usual)
        for value, rows in zip(results, [found] if isinstance(found, Tensor) else found):  # noqa: B905
            known.setdefault(value, rows)
