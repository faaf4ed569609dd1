"""Checking that a plain tensor which meets rows is equal on all ranks.

Comparing values takes a round between the ranks and makes the host wait for a GPU. So each kind of
operand is compared only when it first turns up, and a step that repeats pays nothing.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import current_backward, transforms_active, without_torch_function
from .._job import current_job, has_job
from .._level import level
from ..comm import is_equal_on_ranks
from ._table import functions, name_of

_MOST_KINDS = 1024  # sizes may change in every step
_MOST_ELEMENTS = 1 << 16  # of a larger operand, evenly spaced rows are compared
# These take only a shape or a type from an operand, or may overwrite what `torch.empty` has left.
_NOT_READING = functions(
    "to type_as expand_as view_as reshape_as broadcast_tensors new_tensor "
    "index_copy index_put index_reduce masked_scatter scatter scatter_reduce"
)
# Planning compares their index, whenever it is a new one.
_INDEXING = functions("__getitem__ __setitem__ index_select")
_compared: weakref.WeakKeyDictionary[Any, set[tuple]] = weakref.WeakKeyDictionary()  # by group


def check_plain_operands(func: Any, operands: list[Tensor], written: Any) -> None:
    """Collective, for a function, place, shape and type that this job has not had before."""
    for place, x in enumerate(operands):
        if type(x) is Tensor or type(x) is nn.Parameter:
            if level.inside_rule or not has_job():
                return
            if x is not written:
                with without_torch_function():
                    _check(func, place, x)


def _check(func: Any, place: int, x: Tensor) -> None:
    group = current_job().graph
    # A parameter that learns is compared in its first backward.
    if group.size == 1 or (type(x) is nn.Parameter and x.requires_grad and torch.is_grad_enabled()):
        return
    kind, known = (name_of(func), place, x.shape, x.dtype), _compared.setdefault(group, set())
    if kind in known or len(known) >= _MOST_KINDS or not _must_be_equal(func, x):
        return
    if not is_equal_on_ranks(group, _sample(x)):
        error: Any = ValueError(
            "a plain tensor that meets a DistTensor must be equal on all ranks, but the one of the "
            f"shape {list(x.shape)} in {name_of(func)} differs between them; draw it from the same "
            "seed on all ranks, or pass each rank's own rows as gs.DistTensor(rows, partition)"
        )
        error.is_on_all_ranks = True
        raise error
    known.add(kind)


def _must_be_equal(func: Any, x: Tensor) -> bool:
    """In a backward, and in a call on plain rows, a plain tensor may be a rank's own."""
    call = level.call
    if current_backward() != -1 or (call is not None and (call.is_rank_local or call.gives_shares)):
        return False
    if func in _NOT_READING or (func in _INDEXING and not x.is_floating_point()):
        return False
    return x.layout is torch.strided and not (x.is_meta or transforms_active())


def _sample(x: Tensor) -> Tensor:
    x = x.detach()
    if x.numel() > _MOST_ELEMENTS:
        x = x[:: x.numel() // _MOST_ELEMENTS]
    return x if x.is_floating_point() or x.is_complex() else x.double()
