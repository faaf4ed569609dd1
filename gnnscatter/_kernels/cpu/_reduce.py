"""The segment reduction behind scatter and aggregation.

A row's running total stays in vector registers while its entries stream past, and the source row
of a later entry is prefetched. A row too wide for the registers is cut into blocks. Every variant
adds in the same order, so all give the same bits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from .._interface import ACCUMULATOR, Combine, Launch, Like, Sparse, Term
from ._launch import Kernel, compiled, do_nothing, inlined, is_small, run, type_name
from ._llvm import (
    LINE,
    REGISTER_BYTES,
    SIZE,
    accumulate,
    divide,
    fence,
    filled,
    keep_loops_rolled,
    load,
    pointer,
    prefetch_block,
    store,
    zeroed,
)

_BLOCK, _LARGEST_BLOCK = 8, 13  # of at least 16 registers
# Calls with fewer elements share one scalar variant, so that they don't wait for the compiler.
_TINY = 1 << 13
# Larger outputs would only push the source rows out of the last cache, or out of the core's own.
_STREAM_BYTES, _STREAM_BYTES_IF_CACHED = 1 << 23, 1 << 20
_LINES_AHEAD = 64
# Source rows this few are in the cache, where a prefetch of every other line does better.
_CACHED_BYTES = 1 << 21
_ABSENT = (0, 0, 0, 0, 0)
_ONES = {dtype: torch.ones(1, dtype=dtype, device="cpu") for dtype in set(ACCUMULATOR.values())}


class _Blocking(NamedTuple):
    lanes: int = 1  # per register
    registers: int = 1  # in a row's last block
    wide: bool = False  # whether full blocks precede it
    width: int = 0  # if the row is one block: narrow rows can't afford to leave that to run time


class _Known(NamedTuple):
    """What a variant may assume. On rows in the cache, each instruction in the loop counts."""

    stream: bool = False  # the output is large, aligned, and not read
    single: bool = False  # there is no second term
    cached: bool = False  # the source rows are few
    stride: int = -1  # of all terms' weights, if it is 0 or 1


_SCALAR, _NOTHING = _Blocking(), _Known()


@functools.cache
def _blocking(width: int, heads: int, itemsize: int) -> _Blocking:
    part = width // heads
    lanes = min(REGISTER_BYTES // itemsize, 1 << (part.bit_length() - 1))
    registers = -(-part // lanes)
    if registers <= _LARGEST_BLOCK:
        return _Blocking(lanes, registers, False, width if heads == 1 else 0)
    last = registers % _BLOCK
    return _Blocking(lanes, last + _BLOCK * (last < 2), True)


@functools.cache
def _sweep(
    source: str, index: str, total: str, how: Combine, fixed: int, cached: bool, known_stride: int
) -> Callable[..., Any]:
    size, weight_size, index_size = SIZE[source], SIZE[total], SIZE[index]
    step = 2 * LINE if cached else LINE
    aligned = fixed > 0 and 0 in (fixed * size % LINE, LINE % (fixed * size))

    def sweep(sums: Any, term: tuple, width: int, row: int, head: int, at: int, span: int) -> Any:
        """Add a row's entries to `sums`, for `span` columns from column `at`."""
        keep_loops_rolled()
        ptr, col, weight, stride, entries, rows = term
        stride = stride if known_stride < 0 else known_stride
        starts, cols = pointer(ptr, "int64"), pointer(col, index)
        weights = pointer(weight + (head * weight_size if stride else 0), total)
        base, row_bytes = rows + at * size, width * size
        ahead = max(_LINES_AHEAD * LINE // max(row_bytes, 2 * LINE), 2)
        coming = pointer(col + min(ahead, entries - starts[row + 1]) * index_size, index)
        for k in range(starts[row], starts[row + 1]):
            prefetch_block(sums, base + coming[k] * row_bytes, span, source, aligned, step)
            values = load(sums, base + cols[k] * row_bytes, span, source)
            sums = accumulate(sums, values, weights[k * stride], how)
        return sums

    return inlined(sweep, source, index, total, how, fixed, cached, known_stride)


@functools.cache
def _variant(
    dtypes: tuple[torch.dtype, ...], how: Combine, blocking: _Blocking, known: _Known
) -> Kernel:
    target, source, index_a, index_b = map(type_name, dtypes)
    total = type_name(ACCUMULATOR[dtypes[0]])
    lanes, registers, wide, fixed = blocking
    stream, single, cached, stride = known
    out_size, b_size = SIZE[target], SIZE[total]
    largest = 2**63 - 1 if total == "int64" else math.inf
    neutral = {"sum": 0, "max": -largest - 1, "min": largest}[how]
    extreme, step = how != "sum", _BLOCK * lanes
    sweep_a = _sweep(source, index_a, total, how, fixed, cached, stride)
    sweep_b = _sweep(total, index_b, total, how, fixed, cached, stride)

    def fill_block(
        sums: Any, a: tuple, b: tuple, ends: tuple, row: int, head: int, at: int, span: int
    ) -> None:
        keep_loops_rolled()
        first, width, out, start, divisor, bias = ends
        element = (row - first) * width + at
        if start:
            sums = load(sums, start + element * b_size, span, total)
        sums = sweep_a(sums, a, width, row, head, at, span)
        if not single and b[0]:
            sums = sweep_b(sums, b, width, row, head, at, span)
        if divisor:
            sums = divide(sums, pointer(divisor, total)[row - first])
        if bias:
            sums = accumulate(sums, load(sums, bias + at * b_size, span, total), 1, "sum")
        if extreme and _is_empty(a[0], row) and _is_empty(b[0], row):
            sums = zeroed(sums)
        store(sums, out + element * out_size, span, target, stream)

    variant = (target, source, index_a, index_b, how, *blocking, *known)
    block = inlined(fill_block, *variant)

    def reduce(
        begin: int, end: int,
        out: int, a_rows: int, b_rows: int, start: int, divisor: int, bias: int,
        a_ptr: int, a_col: int, a_weight: int, a_stride: int, a_entries: int,
        b_ptr: int, b_col: int, b_weight: int, b_stride: int, b_entries: int,
        first: int, width: int, heads: int,
    ) -> None:  # fmt: skip
        keep_loops_rolled()
        if fixed:
            width, heads = fixed, 1
        a = (a_ptr, a_col, a_weight, a_stride, a_entries, a_rows)
        b = (b_ptr, b_col, b_weight, b_stride, b_entries, b_rows)
        ends, part = (first, width, out, start, divisor, bias), width // heads
        only_adds = single and start == out and not divisor and not bias
        for row in range(begin, end):
            if only_adds and _is_empty(a_ptr, row):
                continue
            for head in range(heads):
                at, stop = head * part, (head + 1) * part
                if wide:
                    while stop - at > registers * lanes:
                        sums = filled(neutral, total, lanes, _BLOCK)
                        block(sums, a, b, ends, row, head, at, step)
                        at += step
                while at < stop:  # once, except in the scalar variant
                    span = 1 if lanes == 1 else stop - at
                    block(filled(neutral, total, lanes, registers), a, b, ends, row, head, at, span)
                    at += span
        if stream:
            fence()

    return compiled(reduce, *variant)


@register_jitable(forceinline=True)
def _is_empty(ptr: int, row: int) -> bool:
    return not ptr or pointer(ptr, "int64")[row] == pointer(ptr, "int64")[row + 1]


def _arguments(matrix: Sparse, one: Tensor) -> tuple[int, ...]:
    csr, weight = matrix
    if weight is None:
        return (*csr.addresses, one.data_ptr(), 0, csr.entries)
    heads = weight.shape[1] if weight.dim() == 2 else 1
    return (*csr.addresses, weight.data_ptr(), heads, csr.entries)


def reduce(
    out: Tensor,
    terms: Sequence[Term],
    combine: Combine = "sum",
    *,
    first: int = 0,
    start: Tensor | None = None,
    divisor: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    rows, more = terms[0].rows, terms[1].rows if len(terms) > 1 else None
    matrices = [Sparse(csr, weight) for csr, weight, _ in terms]
    likes = Like(out.shape, out.dtype), Like(rows.shape, rows.dtype)
    launch = prepare_reduce(likes[0], matrices, likes[1], combine, first)
    launch(out, rows, more, start, divisor, bias)


def prepare_reduce(
    out: Like, matrices: Sequence[Sparse], rows: Like, combine: Combine = "sum", first: int = 0
) -> Launch:
    count, width = out.shape[0], math.prod(out.shape[1:])
    if not count * width:
        return do_nothing
    one, out_size, end = _ONES[ACCUMULATOR[out.dtype]], out.dtype.itemsize, first + count
    lead, last, single = matrices[0].csr, matrices[-1].csr, len(matrices) == 1
    a = _arguments(matrices[0], one)
    b = _ABSENT if single else _arguments(matrices[1], one)
    heads = a[3] or 1
    work = count * width + (lead.entries + last.entries) * width * count // lead.rows // 2
    blocking, known, may_stream = _SCALAR, _NOTHING, False
    if work >= _TINY:
        blocking = _blocking(width, heads, one.itemsize)
        source_bytes = math.prod(rows.shape) * rows.dtype.itemsize
        cached = width * one.itemsize > 2 * LINE and source_bytes <= _CACHED_BYTES
        large = count * width * out_size >= (_STREAM_BYTES_IF_CACHED if cached else _STREAM_BYTES)
        may_stream = large and width // heads * out_size % LINE == 0
        stride = a[3] if heads == 1 and (single or a[3] == b[3]) else -1
        known = _Known(False, single, cached, stride)
    variant = (out.dtype, rows.dtype, lead.col.dtype, last.col.dtype), combine, blocking
    kernel = _variant(*variant, known) if is_small(work) and not may_stream else None
    fixed = (*a, *b, first, width, heads)

    def launch(
        out: Tensor,
        rows: Tensor,
        more: Tensor | None = None,
        start: Tensor | None = None,
        divisor: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        changing = (
            out.data_ptr(),
            rows.data_ptr(),
            0 if more is None else more.data_ptr(),
            0 if start is None else start.data_ptr(),
            0 if divisor is None else divisor.data_ptr(),
            0 if bias is None else bias.data_ptr(),
        )
        if kernel is not None:
            return kernel(first, end, *changing, *fixed)
        stream = may_stream and start is None and changing[0] % LINE == 0
        chosen = _variant(*variant, known._replace(stream=stream))
        # Naming `matrices` here also keeps alive the tensors whose addresses are in `fixed`.
        run(chosen, first, end, work, matrices[0].csr, changing + fixed)

    return launch
