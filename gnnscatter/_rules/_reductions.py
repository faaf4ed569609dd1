"""Rules for reductions and normalisations. One across the rows gives a whole tensor."""

from __future__ import annotations

import math
import types
from typing import Any

import torch
from torch import Tensor

from .._kernels import ACCUMULATOR
from ..ops import batch_norm, row_wise
from ..tensor import (
    RowShardedTensor,
    raise_unsupported,
    replaced,
    shape_of,
    split,
    splits_in,
    sum_over_ranks,
)
from ._elements import pointwise
from ._scattering import scatter_to_all
from ._shapes import along, dims_of
from ._table import RULES, name_of, rule


def _count(x: RowShardedTensor, dims: list[int]) -> int:
    return math.prod(shape_of(x)[d] for d in dims)


def _widened(x: Tensor) -> Tensor:
    return x.to(ACCUMULATOR[x.dtype])


@rule("sum mean")
def _sum(
    func: Any, x: RowShardedTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    dims = dims_of(x, dim)
    if x.axis not in dims:
        return along(func, x, dims, dims, keepdim, dtype=dtype)
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    rows, wide = x, ACCUMULATOR.get(dtype, dtype)
    if x.formula is not None and len(dims) > 1:  # so that only a number per edge is held
        rows = x.sum([d for d in dims if d != x.axis], True, dtype=wide)  # type: ignore[assignment]
    total = sum_over_ranks(rows.own.sum(dims, keepdim, dtype=wide))
    return (total / _count(x, dims) if name_of(func) == "mean" else total).to(dtype)


@rule("any all")
def _truth(func: Any, x: RowShardedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if name_of(func) == "any":
        return (x != 0).sum(dim, keepdim) > 0
    return (x == 0).sum(dim, keepdim) == 0


@rule("count_nonzero")
def _count_nonzero(func: Any, x: RowShardedTensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


@rule("allclose")
def _allclose(func: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@rule("equal")
def _equal(func: Any, x: Tensor, other: Tensor) -> bool:
    return shape_of(x) == shape_of(other) and bool((x == other).all())


@rule("amax amin")
def _extreme(func: Any, x: RowShardedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    dims = dims_of(x, dim)
    if x.axis not in dims:
        return along(func, x, dims, dims, keepdim)
    if not _count(x, dims):
        raise IndexError(f"{name_of(func)} needs at least one element, but the tensor has none")
    rows = x.own.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1)
    if len(rows) and not rows.requires_grad:  # with a gradient, all ties must be counted
        rows = func(rows, 0, True)
    index = torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
    result = scatter_to_all(rows, index, 1, name_of(func)[1:])[0]
    kept = [1 if d in dims else size for d, size in enumerate(shape_of(x))]
    return result.reshape(kept) if keepdim else result


@rule("max min")
def _max(func: Any, x: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    name = name_of(func)
    extreme = getattr(torch, f"a{name}")
    if isinstance(dim, Tensor) or other is not None:
        return pointwise(func, x, dim if other is None else other)
    if dim is None:
        return extreme(x)
    if dims_of(x, dim) != [x.axis]:
        return along(func, x, dim, dim, keepdim)
    size = shape_of(x)[x.axis]
    ids = x.rows.ids.to(x.device)
    places = split(ids.view(replaced([1] * x.dim(), x.axis, len(ids))), x.rows, x.axis)
    tied = (x == extreme(x.detach(), dim, True)) | x.isnan()
    first = torch.where(tied, places, size).amin(dim, True)
    values = torch.where(places == first, x, 0).sum(dim, keepdim, dtype=x.dtype)
    return getattr(torch.return_types, name)((values, first if keepdim else first.squeeze(dim)))


@rule("var std")
def _spread(
    func: Any,
    x: RowShardedTensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    correction: float | None = None,
) -> Tensor:
    if isinstance(dim, int) and func is getattr(torch.ops.aten, name_of(func)):
        raise_unsupported(f"{func} with a number, which it may take for `unbiased`")
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dims = dims_of(x, dim)
    correction = int(unbiased is not False) if correction is None else correction
    if x.axis not in dims:
        return along(func, x, dims, dims, correction=correction, keepdim=keepdim)
    wide = _widened(x)
    squares = (wide - wide.mean(dims, True)).square().sum(dims, keepdim)
    variance = squares / max(_count(x, dims) - correction, 0)
    return (_root(variance, 2) if name_of(func) == "std" else variance).to(x.dtype)


def _root(x: Tensor, p: float) -> Tensor:
    """With the gradient 0 at 0, as torch's norms have."""
    return x.masked_fill(x == 0, 1).pow(1 / p).masked_fill(x == 0, 0)


@rule("norm linalg_norm linalg_vector_norm")
def _norm(
    func: Any,
    x: RowShardedTensor,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    **options: Any,
) -> Tensor:
    p, dims, dtype = options.get("ord", p), dims_of(x, dim), options.get("dtype")
    of_matrix = len(dims) > 1 and name_of(func) == "linalg_norm" and p not in (None, "fro")
    p = 2 if p in (None, "fro") else p
    if of_matrix or isinstance(p, str):
        raise_unsupported("a matrix norm")
    if x.axis not in dims:
        return along(torch.linalg.vector_norm, x, dims, p, dims, keepdim, dtype=dtype)
    if p == math.inf:
        return x.abs().amax(dims, keepdim).to(dtype or x.dtype)
    if p < 1:
        raise_unsupported(f"a norm with p={p} across the rows")
    return _root(_widened(x).abs().pow(p).sum(dims, keepdim), p).to(dtype or x.dtype)


@rule("normalize")
def _normalize(
    func: Any,
    x: RowShardedTensor,
    p: float = 2.0,
    dim: Any = 1,
    eps: float = 1e-12,
    out: None = None,
) -> Tensor:
    return x / x.norm(p, dim, True).clamp_min(eps)


@rule("logsumexp")
def _logsumexp(func: Any, x: RowShardedTensor, dim: Any, keepdim: bool = False) -> Tensor:
    dims = dims_of(x, dim)
    if x.axis not in dims:
        return along(func, x, dims, dims, keepdim)
    top = x.detach().amax(dims, True).nan_to_num(posinf=0, neginf=0)
    result = (x - top).exp().sum(dims, True).log() + top
    return result if keepdim else result.squeeze(dims)


@rule("softmax log_softmax")
def _softmax(
    func: Any, x: RowShardedTensor, dim: Any = None, dtype: Any = None, **_: Any
) -> Tensor:
    if dim is None:  # torch's old default
        dim = 0 if x.dim() in (1, 3) else 1
    if dims_of(x, dim) != [x.axis]:
        return along(func, x, dim, dim, dtype=dtype)
    wide = _widened(x.to(dtype or x.dtype))
    wide = wide - wide.detach().amax(dim, True)
    logs = wide - wide.exp().sum(dim, True).log()
    return (logs.exp() if name_of(func) == "softmax" else logs).to(dtype or x.dtype)


@rule("layer_norm rms_norm")
def _layer_norm(
    func: Any, x: RowShardedTensor, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Tensor:
    return along(func, x, range(-len(normalized_shape), 0), normalized_shape, *args, **kwargs)


@rule("group_norm")
def _group_norm(func: Any, x: RowShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    func = torch.group_norm  # which, unlike the functional one, takes a rank with a single row
    return along(func, x, range(1, x.dim()), *args, **kwargs)


@rule("pad")
def _pad(func: Any, x: RowShardedTensor, pad: Any, *args: Any, **kwargs: Any) -> Tensor:
    return along(func, x, range(-(len(pad) // 2), 0), pad, *args, **kwargs)


@rule("cross linalg_cross cosine_similarity")
def _of_vector_pairs(func: Any, x: Tensor, y: Tensor, dim: Any = None, eps: float = 1e-8) -> Tensor:
    if dim is None:
        default = {"linalg_cross": -1, "cosine_similarity": 1}.get(name_of(func))
        dim = shape_of(x).index(3) if default is None else default
    count = max(x.dim(), y.dim())
    dim = dim % count
    if any(each.axis + count - each.dim() == dim for each in splits_in(x, y)):
        raise_unsupported(f"{name_of(func)} across the rows")
    if name_of(func) == "cosine_similarity":
        common = torch.result_type(x, y)
        pair = torch.broadcast_tensors(x.to(common), y.to(common))
        x, y = (v / v.norm(2, dim, True).clamp_min(eps) for v in pair)
        return (x * y).sum(dim)
    return pointwise(func, x, y, dim=dim)


def _batch_norm(func: Any, x: Any, running_mean: Any, running_var: Any, **options: Any) -> Tensor:
    """torch's own layer, outside a parallelized model. It counts its batches itself."""
    if not isinstance(x, RowShardedTensor) or x.axis == 1 or x.dim() > 3 or splits_in(options):
        raise_unsupported("batch_norm with these arguments")
    if not options["training"]:
        return row_wise(func, (x, running_mean, running_var), options, x.rows, x.axis)
    layer: Any = types.SimpleNamespace(**options, num_features=x.shape[1], num_batches_tracked=None)
    layer.running_mean, layer.running_var = running_mean, running_var
    layer.track_running_stats = running_mean is not None
    return split(batch_norm(layer, x.own, "graph"), x.rows, x.axis)


RULES[torch.nn.functional.batch_norm] = _batch_norm


@rule("instance_norm")
def _instance_norm(func: Any, x: RowShardedTensor, **options: Any) -> Tensor:
    if x.dim() != 3 or x.axis != 2:
        raise_unsupported("instance_norm with these arguments")
    running, rate = (options["running_mean"], options["running_var"]), options["momentum"]
    if options["use_input_stats"]:
        mean, variance = x.mean(2, True), x.var(2, correction=0, keepdim=True)
        unbiased = variance * (x.rows.total / (x.rows.total - 1))
        for kept, new in zip(running, (mean, unbiased), strict=True):
            if kept is not None:
                kept.lerp_(new.detach().mean(0).view(-1).to(kept.dtype), rate)
    else:
        mean, variance = (kept[:, None] for kept in running)
    y = (x - mean) * (variance + options["eps"]).rsqrt()
    y = y if options["weight"] is None else y * options["weight"][:, None]
    return y if options["bias"] is None else y + options["bias"][:, None]
