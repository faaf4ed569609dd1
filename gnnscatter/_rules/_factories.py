"""Rules for new tensors. One that is sized like a split dimension is split in the same way."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

from ..tensor import Count, RowShardedTensor, raise_unsupported, replaced, split, splits_in, traced
from ._random import numbers_of_this_rank
from ._table import FACTORIES, name_of, rule


def parsed_size(func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, Any, tuple, dict]:
    """The tensor of a `new_` method if there is one, the size, and the other arguments."""
    like, args = (args[:1], args[1:]) if name_of(func).startswith("new_") else ((), args)
    if "size" in kwargs:
        return like, kwargs["size"], args, {k: v for k, v in kwargs.items() if k != "size"}
    if args and isinstance(args[0], tuple | list):
        return like, args[0], args[1:], kwargs
    return like, args, (), kwargs


@rule("zeros ones empty full rand randn new_zeros new_ones new_empty new_full", FACTORIES)
def _new(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    name = name_of(func)
    like, size, args, kwargs = parsed_size(func, args, kwargs)
    axis = next((axis for axis, n in enumerate(size) if isinstance(n, Count)), None)
    rows = None if axis is None else size[axis].layout
    if like and isinstance(x := like[0], RowShardedTensor):
        like = (x.outline,)
        # PyG's scatter, when the number of nodes came from elsewhere than a tensor's shape.
        if rows is None and x.axis < len(size) and isinstance(size[x.axis], int):
            axis, rows = x.axis, x.rows.end_with(size[x.axis])
    if rows is None or axis is None or kwargs.get("generator") is not None:
        return func(*like, size, *args, **kwargs)
    args = (*like, replaced(size, axis, len(rows.ids)), *args)
    random, is_leaf = name in ("rand", "randn"), kwargs.pop("requires_grad", False)
    with numbers_of_this_rank() if random else contextlib.nullcontext():
        local = func(*args, **kwargs)
    return split(local, rows, axis).requires_grad_(is_leaf)


@rule("new_tensor")
def _new_tensor(func: Any, x: Any, data: Any, **kwargs: Any) -> Tensor:
    if splits_in(data):
        raise_unsupported("new_tensor")
    return func(x.outline, data, **kwargs)


@rule("arange", FACTORIES)
def _arange(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    *start, end = args or [None]
    if not isinstance(end, Count) or start not in ([], [0]) or kwargs.keys() - {"dtype", "device"}:
        return None
    like = func(*start, 0, **kwargs)
    ids = traced(Tensor.to, end.layout.ids, like.device, like.dtype, copy=True)
    return split(ids, end.layout, 0)
