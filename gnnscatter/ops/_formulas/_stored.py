"""The tensors that a formula reads, kept from later changes in place.

One process computes each row at once, so its code may change an operand afterwards. Tables of nodes
and weights are small, and a formula has copies of them. Stored rows per edge are large, so it has
an alias, which gets a copy of its own just before a rule changes their memory.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ..._compat import version
from ...tensor import READERS
from ._tape import Value


class _Alias(torch.autograd.Function):
    """On the same memory, with a version counter of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return rows.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class _Source:
    """What an alias was made from. It keeps neither that tensor nor its memory alive."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self._memory = weakref.ref(rows), weakref.ref(rows.untyped_storage())
        self._learned, self._counter = rows.requires_grad, None
        if not rows.is_inference():  # else it has no version
            with torch.inference_mode(False):
                self._counter = rows.detach()
                self._counter.data = rows.new_empty(0)
            self._version = version(rows)

    def is_changed(self) -> bool:
        return self._counter is not None and version(self._counter) != self._version

    def is_still(self, rows: Tensor) -> bool:
        same = self._rows() is rows and self._learned == rows.requires_grad
        return same and not self.is_changed()

    def __call__(self, alias: Tensor) -> None:
        if self.is_changed() and alias.untyped_storage() is self._memory():
            raise RuntimeError(
                "plain rows must stay as they are while rows per edge are still to be computed "
                f"from them, but some of the shape {list(alias.shape)} were changed in place; "
                "change a copy, or change the DistTensor and not its .local"
            )


def stored(rows: Tensor, axis: int) -> tuple[Value, Tensor]:
    """Rows per edge. All formulas that read them get the same Value, and so one gradient."""
    readers = READERS.setdefault(rows.untyped_storage(), weakref.WeakValueDictionary())
    for value, alias in readers.items():
        if value.check.is_still(rows) and value.axis == axis:
            return value, alias
    with torch.inference_mode(rows.is_inference()), torch.enable_grad():
        alias = _Alias.apply(rows) if rows.requires_grad else rows.data
    value = Value(rows.shape, rows.dtype, axis)
    value.check, readers[value] = _Source(rows), alias
    return value, alias


def copied(whole: Tensor) -> tuple[Value, Tensor]:
    """A tensor without rows, such as a weight."""
    return Value(whole.shape, whole.dtype, None), whole.clone()
