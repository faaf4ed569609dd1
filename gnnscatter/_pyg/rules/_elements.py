"""Rules for what needs no other row: attributes, new tensors, and functions of single elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._compat import tree_map_only, without_torch_function
from ..._job import current_job
from ...ops import draw, drop
from .._provenance import traced
from .._tensor import (
    ALWAYS,
    Count,
    RowShardedTensor,
    broadcast_to_rows,
    locals_in,
    name_of,
    refuse,
    replaced,
    rule,
    seeded,
    shape_of,
    split,
    split_all,
    splits_in,
    whole,
)

_ASSIGNMENTS = "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __iand__ __ior__ __ixor__"


@rule(
    "dim ndim ndimension dtype device layout is_cuda is_cpu is_meta is_sparse is_sparse_csr "
    "is_nested is_quantized is_mkldnn is_floating_point is_complex element_size get_device "
    "requires_grad is_leaf grad_fn retain_grad retains_grad _version __hash__ "
    "is_inference output_nr result_type itemsize"
)
def _attribute(func: Any, *args: Any, **kwargs: Any) -> Any:
    with without_torch_function():
        return func(*(x.local if isinstance(x, RowShardedTensor) else x for x in args), **kwargs)


@rule("size shape")
def _size(func: Any, x: RowShardedTensor, dim: int | None = None) -> Any:
    return shape_of(x) if dim is None else shape_of(x)[dim]


@rule("__len__")
def _len(func: Any, x: RowShardedTensor) -> int:
    return shape_of(x)[0]


@rule("numel nelement")
def _numel(func: Any, x: RowShardedTensor) -> int:
    shape = shape_of(x)
    return shape[0] if len(shape) == 1 else shape.numel()


@rule("__repr__ __format__")
def _repr(func: Any, x: RowShardedTensor, *_: Any, **__: Any) -> str:
    return f"RowShardedTensor(shape={list(shape_of(x))}, local={x.local!r})"


@rule("__deepcopy__")
def _copy(func: Any, x: RowShardedTensor, memo: dict) -> RowShardedTensor:
    return split(x.local.detach().clone(), x.rows, x.axis)


@rule("item __bool__ __int__ __float__")
def _scalar(func: Any, x: RowShardedTensor) -> Any:
    if (count := shape_of(x).numel()) != 1:
        raise RuntimeError(f"a tensor with {count} elements cannot be converted to a scalar")
    return func(whole(x))


@rule("to type type_as cpu cuda as_tensor")
def _convert(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = locals_in((args, kwargs))
    if not isinstance(x, RowShardedTensor):
        return func(x, *args, **kwargs)
    local = x.local
    result = traced(func, local, *args, **kwargs)
    return x if result is local else split_all(result, x.rows, x.axis)


@rule(
    "add floor_divide absolute negative multiply divide subtract not_equal greater less isclose "
    "greater_equal less_equal clip square float double half bfloat16 long int bool "
    "detach zeros_like ones_like full_like empty_like fill_ zero_ copy_ log_sigmoid softsign "
    "tanhshrink hardswish hardsigmoid hardshrink softshrink threshold _threshold isfinite expit "
    "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __rand__ __ror__ __invert__ "
    "__rsub__ __rdiv__ __rtruediv__ __rpow__ __floordiv__ __rfloordiv__ __mod__ __rmod__ "
    + _ASSIGNMENTS
)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func)
    in_place = (name[-1] == "_" and name[-2] != "_") or name in _ASSIGNMENTS.split()
    in_place = in_place or kwargs.get("inplace", False)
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

    result = traced(func, *map(part, args), **{key: part(value) for key, value in kwargs.items()})
    if in_place:
        return lead
    return tree_map_only(Tensor, lambda y: split(y, rows, y.dim() + from_end), result)


@rule("data")
def _data(func: Any, x: RowShardedTensor) -> Tensor:
    """An index or a mask must count its changes in place, and `.data` would hide them."""
    return pointwise(func, x) if x.is_floating_point() else x.detach()


@rule("detach_")
def _detach(func: Any, x: RowShardedTensor) -> Tensor:
    """torch cannot detach a view in place, and every split tensor is one."""
    if x.requires_grad:
        refuse("detach_ (detach is exact)")
    return x


@rule("broadcast_tensors")
def _broadcast(func: Any, *tensors: Any) -> tuple[Tensor, ...]:
    tensors = tensors if isinstance(tensors[0], Tensor) else tensors[0]
    shape = list(torch.broadcast_shapes(*map(shape_of, tensors)))
    return tuple(x.expand(shape) for x in tensors)


@rule("where")
def _where(func: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return pointwise(func, condition, *args, **kwargs)
    return condition.nonzero(as_tuple=True)


@rule("prelu")
def _prelu(func: Any, x: RowShardedTensor, weight: Tensor) -> Tensor:
    if splits_in(weight) or (x.axis == 1 and weight.numel() > 1):
        refuse("prelu with a weight per row")
    return split(func(x.local, weight), x.rows, x.axis)


def _own_random_numbers(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Ranks draw different numbers, and their generators move on by the same amount."""
    if kwargs.get("generator") is not None:
        refuse(f"{name_of(func)} with a generator")
    with seeded(draw() + current_job().world.rank):
        return func(*args, **kwargs)


@rule("dropout")
def _dropout(
    func: Any, x: RowShardedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """The mask depends on torch's generator, the replica and the rows' positions, not on ranks."""
    func(torch.empty(0), p, training)  # checks p
    if not training or p == 0:
        return x
    local = drop(x.local.movedim(x.axis, 0), p, x.rows.ids, draw())
    y = split(local.movedim(0, x.axis), x.rows, x.axis)
    return x.copy_(y) if inplace else y.contiguous()


@rule("rand_like randn_like bernoulli bernoulli_ uniform_ normal_ rrelu rrelu_ alpha_dropout")
def _random(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    if name_of(func).endswith("_") and not isinstance(args[0], RowShardedTensor):
        return pointwise(func, *args, **kwargs)  # fills a whole tensor, which must stay equal
    return _own_random_numbers(pointwise, func, *args, **kwargs)


@rule("zeros ones empty full rand randn new_zeros new_ones new_empty new_full", ALWAYS)
def _new(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    name = name_of(func)
    like, args = (args[:1], args[1:]) if name.startswith("new_") else ((), args)
    if "size" in kwargs:
        size = kwargs.pop("size")
    elif args and isinstance(args[0], tuple | list):
        size, args = args[0], args[1:]
    else:
        size, args = args, ()
    axis = next((axis for axis, n in enumerate(size) if isinstance(n, Count)), None)
    rows = None if axis is None else size[axis].layout
    if like and isinstance(x := like[0], RowShardedTensor):
        like = (x.local,)
        # PyG's scatter, when the number of nodes came from elsewhere than a tensor's shape.
        if rows is None and x.axis < len(size) and isinstance(size[x.axis], int):
            axis, rows = x.axis, x.rows.end_with(size[x.axis])
    if rows is None or axis is None:
        return func(*like, size, *args, **kwargs)
    args = (*like, replaced(size, axis, len(rows.ids)), *args)
    random, is_leaf = name in ("rand", "randn"), kwargs.pop("requires_grad", False)
    local = _own_random_numbers(func, *args, **kwargs) if random else func(*args, **kwargs)
    return split(local, rows, axis).requires_grad_(is_leaf)


@rule("new_tensor")
def _new_tensor(func: Any, x: Any, data: Any, **kwargs: Any) -> Tensor:
    if splits_in(data):
        refuse("new_tensor")
    return func(x.local, data, **kwargs)


@rule("arange", ALWAYS)
def _arange(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    *start, end = args or [None]
    if not isinstance(end, Count) or start not in ([], [0]) or kwargs.keys() - {"dtype", "device"}:
        return None
    like = func(*start, 0, **kwargs)
    ids = traced(Tensor.to, end.layout.ids, like.device, like.dtype, copy=True)
    return split(ids, end.layout, 0)
