"""Rules for what needs no other row: attributes, and functions of single elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import tree_map_only, without_torch_function
from .._level import level
from ..ops import at_once, row_wise
from ..tensor import (
    RowShardedTensor,
    broadcast_to_rows,
    graph_of,
    map_tensors,
    raise_unsupported,
    shape_of,
    split,
    split_all,
    splits_in,
    traced,
    whole,
    written_by,
)
from ._table import DIRECT, name_of, rule


@rule(
    "dim ndim ndimension dtype device layout is_cuda is_cpu is_meta is_sparse is_sparse_csr "
    "is_nested is_quantized is_mkldnn is_floating_point is_complex element_size get_device "
    "_version is_inference result_type itemsize is_xla is_mps is_xpu is_signed "
    "is_conj is_neg is_pinned",
    DIRECT,
)
def _attribute(func: Any, *args: Any, **kwargs: Any) -> Any:
    with without_torch_function():
        return func(*map(_outline, args), **kwargs)


def _outline(x: Any) -> Any:
    return x.outline if isinstance(x, RowShardedTensor) else x


@rule("is_contiguous _is_view", DIRECT)
def _of_the_strides(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """A formula takes any view, as a new tensor does."""
    if isinstance(x, RowShardedTensor) and x.formula is not None:
        return func is Tensor.is_contiguous or x.formula.base is not None
    return _attribute(func, x, *args, **kwargs)


@rule("__hash__ _has_compatible_shallow_copy_type _base _backward_hooks __dir__", DIRECT)
@rule("set _backward_hooks", DIRECT)
def _of_the_object(func: Any, *args: Any) -> Any:
    with without_torch_function():
        return func(*args)


@rule("size shape", DIRECT)
def _size(func: Any, x: Tensor, dim: int | None = None) -> Any:
    return shape_of(x) if dim is None else shape_of(x)[dim]


@rule("__len__", DIRECT)
def _len(func: Any, x: Tensor) -> int:
    if level.call is not None and isinstance(x, RowShardedTensor) and not x.axis:
        level.call.layouts.setdefault(x.rows.total, x.rows)
    return shape_of(x)[0] if shape_of(x) else _attribute(func, x)


@rule("numel nelement", DIRECT)
def _numel(func: Any, x: Tensor) -> int:
    shape = shape_of(x)
    return shape[0] if len(shape) == 1 else shape.numel()


@rule("nbytes", DIRECT)
def _nbytes(func: Any, x: Tensor) -> int:
    return shape_of(x).numel() * x.itemsize


@rule("__format__", DIRECT)
def _format(func: Any, x: RowShardedTensor, specification: str) -> str:
    return object.__format__(x, specification)


@rule("item __bool__ __int__ __float__")
def _scalar(func: Any, x: RowShardedTensor) -> Any:
    if (count := shape_of(x).numel()) != 1:
        raise RuntimeError(f"a tensor with {count} elements cannot be converted to a scalar")
    return func(whole(x))


def _is_a_copy(result: Any, local: Tensor) -> bool:
    """One whose later changes would show in its version."""
    return isinstance(result, Tensor) and result.dtype == local.dtype and not result.is_inference()


@rule("to type type_as cpu cuda as_tensor")
def _convert(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if func is torch.ops.aten.as_tensor:  # unlike torch's own, it reads its argument as numbers
        raise_unsupported("aten.as_tensor")
    args, kwargs = map_tensors(lambda like: _outline(like).new_empty(0), (args, kwargs))
    if not isinstance(x, RowShardedTensor):
        return func(x, *args, **kwargs)
    if x.formula is not None:
        if not isinstance(like := func(empty := x.outline.new_empty(0), *args, **kwargs), Tensor):
            return like
        return x if like is empty else row_wise(func, (x, *args), kwargs, x.rows, x.axis)
    local = x.own
    result = traced(func, local, *args, **kwargs)
    if result is local:
        return x
    moved = split_all(result, x.rows, x.axis)
    if (graph := graph_of(x, anywhere=True)) is not None and _is_a_copy(result, local):
        moved.graph = graph  # for when it comes back, as under `save_on_cpu`
    return moved


@rule(
    "add floor_divide absolute negative multiply divide subtract not_equal greater less isclose "
    "greater_equal less_equal clip square float double half bfloat16 int bool "
    "zeros_like ones_like full_like empty_like fill_ zero_ copy_ log_sigmoid softsign "
    "tanhshrink hardswish hardsigmoid hardshrink softshrink threshold _threshold isfinite expit "
    "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __rand__ __ror__ __invert__ "
    "__rsub__ __rdiv__ __rtruediv__ __rpow__ __floordiv__ __rfloordiv__ __mod__ __rmod__ "
    "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __iand__ __ior__ __ixor__ __ipow__ "
    "__ifloordiv__ __imod__ __pow__ fmax fmin isreal real lerp_ true_divide_ byte short "
    "floor_divide_ polar complex"
)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    return by_element(row_wise, func, args, kwargs)


def by_element(run: Callable[..., Any], func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`run` is `row_wise`, or `at_once` for a function that gives other numbers when repeated."""
    in_place = written_by(func, args, kwargs) is not None
    if in_place and not isinstance(args[0], RowShardedTensor):
        args, kwargs = tree_map_only(RowShardedTensor, whole, (args, kwargs))
        return func(*args, **kwargs)
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, RowShardedTensor)]
    lead = next((x for x in operands if in_place or x.rows.total != 1), None)
    if lead is None:  # a single row may be broadcast to many
        lead = operands[0]
        from_end = lead.axis - len(shape_of(lead))
        shapes = [shape_of(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if any(len(shape) >= -from_end and shape[from_end] != 1 for shape in shapes):
            args, kwargs = tree_map_only(RowShardedTensor, whole, (args, kwargs))
            return func(*args, **kwargs)
    rows, from_end = lead.rows, lead.axis - len(shape_of(lead))

    def part(x: Any) -> Any:
        return broadcast_to_rows(x, rows, from_end) if isinstance(x, Tensor) else x

    args, kwargs = tuple(map(part, args)), {key: part(value) for key, value in kwargs.items()}
    return run(func, args, kwargs, rows, from_end, in_place)


@rule("data")
def _data(func: Any, x: RowShardedTensor) -> Tensor:
    """An index or a mask must count its changes in place, and `.data` would hide them."""
    return pointwise(func, x) if x.is_floating_point() else x.detach()


@rule("clone detach long")
def _same_values(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    y = pointwise(func, x, *args, **kwargs)
    y.graph = graph_of(x)
    return y


@rule("broadcast_tensors")
def _broadcast(func: Any, *tensors: Any) -> tuple[Tensor, ...]:
    tensors = tensors if isinstance(tensors[0], Tensor) else tensors[0]
    shape = list(torch.broadcast_shapes(*map(shape_of, tensors)))
    return tuple(x.expand(shape) for x in tensors)


@rule("isin")
def _isin(func: Any, x: Any, among: Any, **options: Any) -> Tensor:
    among = whole(among)
    if not isinstance(x, RowShardedTensor):
        return func(x, among, **options)
    return split(func(x.own, among, **options), x.rows, x.axis)


@rule("where")
def _where(func: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return pointwise(func, condition, *args, **kwargs)
    return condition.nonzero(as_tuple=True)


@rule("prelu")
def _prelu(func: Any, x: RowShardedTensor, weight: Tensor) -> Tensor:
    if splits_in(weight) or (x.axis == 1 and weight.numel() > 1):
        raise_unsupported("prelu with a weight per row")
    return row_wise(func, (x, weight), {}, x.rows, x.axis)


@rule("_foreach_add")
def _for_each(func: Any, *args: Any, **kwargs: Any) -> Any:
    """All of that family, which optimizers use: one function on each tensor of some lists."""
    name = name_of(func).removeprefix("_foreach_")
    if name in ("norm", "max"):
        reduce = torch.linalg.vector_norm if name == "norm" else torch.max
        return [reduce(x, *args[1:], **kwargs) for x in args[0]]
    if name == "powsum":
        raise_unsupported(name_of(func))
    results = []
    for place in range(len(args[0])):
        lists = [isinstance(arg, tuple | list) for arg in args]

        def on_one(*parts: Any, lists: list[bool] = lists) -> Tensor:
            made = func(
                *([p] if listed else p for p, listed in zip(parts, lists, strict=True)), **kwargs
            )
            return parts[0] if name.endswith("_") else made[0]

        on_one.__name__ = name
        given = [arg[place] if listed else arg for arg, listed in zip(args, lists, strict=True)]
        is_spread = bool(splits_in(given))
        results.append(
            by_element(at_once, on_one, tuple(given), {}) if is_spread else on_one(*given)
        )
    return results
