"""Which plain operands of a torch function are compared between the ranks, and when."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from .._job import current_job, has_job
from .._level import level
from ..comm import check_claims
from ..tensor import claim_operand, must_be_equal
from ._table import functions, name_of

_MOST_KINDS = 1024  # sizes may change in every step
_FIRST_SAMPLE = 1 << 16
# These take only a shape or a type from an operand, or may overwrite what `torch.empty` has left.
_NOT_READING = functions(
    "to type_as expand_as view_as reshape_as broadcast_tensors new_tensor "
    "index_copy index_put index_reduce masked_scatter scatter scatter_reduce"
)
# Planning compares their index, whenever it is a new one.
_INDEXING = functions("__getitem__ __setitem__ index_select")
_compared: weakref.WeakKeyDictionary[Any, set[tuple]] = weakref.WeakKeyDictionary()  # by group


def check_plain_operands(func: Any, operands: list[Tensor], written: Any) -> None:
    """Collective. A new function, place, shape and type is compared at once, and others later."""
    for place, x in enumerate(operands):
        if x is written or level.inside_rule or not must_be_equal(x) or not has_job():
            continue
        if func in _NOT_READING or (func in _INDEXING and not x.is_floating_point()):
            continue
        kind = name_of(func), place, x.shape, x.dtype
        known = _compared.setdefault(current_job().graph, set())
        if kind in known or len(known) >= _MOST_KINDS:
            claim_operand(x, kind[0])
        else:
            claim_operand(x, kind[0], _FIRST_SAMPLE)
            check_claims(wait=True)
            known.add(kind)
