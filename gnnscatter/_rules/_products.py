"""Rules for matrix products, and for torch's layers that are built on them."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import tree_map_only
from ..graph import graph_between
from ..ops import dist_aggregate, linear, row_wise
from ..tensor import (
    Layout,
    RowShardedTensor,
    aligned,
    locals_in,
    raise_unsupported,
    rows_of,
    shape_of,
    split,
    split_all,
    splits_in,
    sum_over_ranks,
    whole,
)
from ._table import RULES, name_of, rule


def _contract(
    func: Callable[..., Tensor], operands: Sequence[Tensor], labels: Sequence[str], result: str
) -> Tensor:
    """`func(*operands)`, a product whose dimensions are labelled as in einsum."""
    pairs: list[tuple[Any, str]] = list(zip(operands, labels, strict=True))
    lead, names = max(
        (pair for pair in pairs if isinstance(pair[0], RowShardedTensor)),
        key=lambda p: p[0].rows.total != 1,
    )
    assert isinstance(lead, RowShardedTensor)
    rows, label = lead.rows, names[lead.axis]
    if rows.total == 1:
        return func(*map(whole, operands))

    def part(x: Tensor, names: str) -> Tensor:
        if names.count(label) > 1:
            raise_unsupported("a diagonal across the rows")
        if label in names and shape_of(x)[names.index(label)] != 1:
            return aligned(x, rows, names.index(label))
        if isinstance(x, RowShardedTensor) and x.rows.total != 1:
            raise_unsupported("a product for every pair of rows")
        return whole(x)

    parts = tuple(part(*pair) for pair in pairs)
    if label in result:
        return row_wise(func, parts, {}, rows, result.index(label))
    return sum_over_ranks(func(*locals_in(parts)))


def _batch(count: int) -> str:
    """Labels for dimensions that broadcast."""
    return "".join(chr(0x100 + place) for place in reversed(range(count)))


@rule("matmul mm spmm bmm mv dot __matmul__")
def _matmul(func: Any, a: Tensor, b: Tensor) -> Tensor:
    if a.layout is not torch.strided:
        return _sparse_product(func, a, b)
    m, n = a.dim(), b.dim()
    left, right = "i" * (m > 1), "k" * (n > 1)
    labels = [_batch(m - 2) + left + "j", _batch(n - 2) + "j" + right]
    return _contract(func, [a, b], labels, _batch(max(m, n) - 2) + left + right)


def _sparse_product(func: Any, matrix: Tensor, x: Tensor, reduce: str = "sum") -> Tensor:
    """Every rank holds the sparse matrix, and works on the entries of its own rows."""
    if (
        matrix.layout is torch.strided
        or not isinstance(x, RowShardedTensor)
        or (x.axis, x.dim(), matrix.dim(), matrix.dense_dim()) != (0, 2, 2, 0)
        or matrix.shape[1] != x.rows.total
        or reduce not in ("sum", "mean")
    ):
        raise_unsupported(f"{name_of(func)} with these arguments")
    if matrix.layout is torch.sparse_csr:  # repeated entries stay apart, as in torch's own mean
        rows = torch.repeat_interleave(
            matrix.crow_indices().diff(), output_size=len(matrix.values())
        )
        ends = torch.stack([matrix.col_indices(), rows])
    else:
        matrix = matrix.to_sparse_coo().coalesce()
        ends = matrix.indices().flip(0)
    target = x.rows if len(matrix) == x.rows.total else Layout.even(len(matrix))

    def build() -> Any:
        even = Layout.even(ends.shape[1])
        return graph_between(split(rows_of(ends, even, 1), even, 1), x.rows, target)

    graph, edges = x.rows.remember(("a sparse matrix", target), ends, build)
    y = dist_aggregate(x.own, graph, rows_of(matrix.values(), edges, 0), reduce=reduce)
    return split(y, target, 0)


RULES[torch.sparse.mm] = _sparse_product


@rule("__rmatmul__")
def _rmatmul(func: Any, b: Tensor, a: Tensor) -> Tensor:
    return torch.matmul(a, b)


@rule("addmm")
def _addmm(func: Any, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.add(x * beta, a @ b, alpha=alpha)


@rule("einsum")
def _einsum(func: Any, equation: str, *operands: Any) -> Tensor:
    if not isinstance(operands[0], Tensor):
        (operands,) = operands
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [x.dim() - len(term) + 3 for x, term in zip(operands, terms, strict=True)]
    labels = [term.replace("...", _batch(span)) for term, span in zip(terms, spans, strict=True)]
    if not arrow:
        result = "..." + "".join(c for c in sorted(string.ascii_letters) if inputs.count(c) == 1)
    widest = max((n for n, term in zip(spans, terms, strict=True) if "..." in term), default=0)
    result = result.replace("...", _batch(widest))
    return _contract(lambda *parts: func(equation, *parts), operands, labels, result)


@rule("tensordot")
def _tensordot(func: Any, a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    dims = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first, second = ([d % x.dim() for d in named] for x, named in zip((a, b), dims, strict=True))
    names = _batch(a.dim() + b.dim())
    left, right = names[: a.dim()], list(names[a.dim() :])
    for mine, theirs in zip(first, second, strict=True):
        right[theirs] = left[mine]
    result = "".join(c for c in (*left, *right) if (c in left) != (c in right))
    product = functools.partial(torch.tensordot, dims=(first, second))
    return _contract(product, [a, b], [left, "".join(right)], result)


@rule("outer")
def _outer(func: Any, a: Tensor, b: Tensor) -> Tensor:
    return _contract(func, [a, b], ["i", "k"], "ik")


@rule("linear")
def _linear(func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(x, RowShardedTensor) and x.axis < x.dim() - 1 and not splits_in(weight, bias):
        return row_wise(
            linear if weight.dim() == 2 else func, (x, weight, bias), {}, x.rows, x.axis
        )
    product = x @ weight.t()
    return product if bias is None else product + bias


def _by_sample(names: str, inputs: int, least_dims: int) -> None:
    """Layers whose first `inputs` arguments hold independent samples along dimension 0."""

    @rule(names)
    def apply(func: Any, *args: Any, **kwargs: Any) -> Any:
        samples, rest = args[:inputs], args[inputs:]
        found = splits_in(samples)
        if splits_in(rest, kwargs) or any(x.axis or x.dim() < least_dims for x in found):
            raise_unsupported(f"{name_of(func)} across the rows")
        rows = found[0].rows
        samples = tree_map_only(Tensor, lambda x: aligned(x, rows, 0), samples)
        return row_wise(func, (*samples, *rest), kwargs, rows, 0)


_by_sample("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell bilinear", 2, 2)
_by_sample("conv1d", 1, 3)
_by_sample("conv2d", 1, 4)


@rule("lstm gru")
def _recurrent(func: Any, x: Any, state: Any, *options: Any) -> tuple[Tensor, ...]:
    batch_first = options[-1] is True
    if (
        not isinstance(x, RowShardedTensor)
        or x.axis != (0 if batch_first else 1)
        or splits_in(options)
    ):
        raise_unsupported(f"{name_of(func)} across the rows")
    if options[3] and options[4]:
        raise_unsupported(f"{name_of(func)} with dropout")
    state = tree_map_only(Tensor, lambda h: rows_of(h, x.rows, 1), state)
    y, *states = func(x.own, state, *options)
    return split(y, x.rows, x.axis), *split_all(states, x.rows, 1)
