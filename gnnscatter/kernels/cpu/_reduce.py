"""The segment reduction behind scatter and aggregation.

A row's running total stays in vector registers while its entries stream past, and the source row
of a later entry is prefetched. A row too wide for the registers is cut into blocks. Every variant
adds in the same order, so all give the same bits.
"""

import functools
import math
from collections.abc import Sequence

import torch
from numba.extending import register_jitable
from torch import Tensor

from .._interface import ACCUMULATOR, Combine, Term
from ._launch import Kernel, compiled, run, type_name
from ._llvm import LINE, SIZE, accumulate, divide, fence, filled, load, pointer, prefetch, store

_REGISTER_BYTES = 32
_BLOCK, _LARGEST_BLOCK = 8, 13  # of AVX2's 16 registers
# Calls with fewer elements share one scalar variant, so that they don't wait for the compiler.
_TINY = 1 << 13
_STREAM_BYTES = 1 << 23  # larger outputs would only push the source rows out of the cache
_LINES_AHEAD = 64
_ABSENT = (0, 0, 0, 0, 0)
_ONES = {dtype: torch.ones(1, dtype=dtype, device="cpu") for dtype in set(ACCUMULATOR.values())}


@functools.cache
def _blocking(width: int, itemsize: int) -> tuple[int, int, bool]:
    """Lanes per register, registers in a row's last block, and whether full blocks precede it."""
    lanes = min(_REGISTER_BYTES // itemsize, 1 << (width.bit_length() - 1))
    registers = -(-width // lanes)
    if registers <= _LARGEST_BLOCK:
        return lanes, registers, False
    last = registers % _BLOCK
    return lanes, last + _BLOCK * (last < 2), True


@functools.cache
def _variant(
    dtypes: tuple[torch.dtype, ...], how: Combine, blocking: tuple[int, int, bool], stream: bool
) -> Kernel:
    target, source, index_a, index_b = map(type_name, dtypes)
    total = type_name(ACCUMULATOR[dtypes[0]])
    lanes, registers, wide = blocking
    out_size, a_size, b_size = SIZE[target], SIZE[source], SIZE[total]
    largest = 2**63 - 1 if total == "int64" else math.inf
    neutral = {"sum": 0, "max": -largest - 1, "min": largest}[how]
    extreme, step = how != "sum", _BLOCK * lanes

    def reduce(  # type: ignore[no-untyped-def]
        begin, end, first, width, heads, out, start, divisor, bias,
        a_ptr, a_col, a_weight, a_stride, a_rows, b_ptr, b_col, b_weight, b_stride, b_rows,
    ):  # fmt: skip
        part = width // heads
        a_bytes, b_bytes = width * a_size, width * b_size
        a_ahead = max(_LINES_AHEAD * LINE // max(a_bytes, LINE * 2), 2)
        b_ahead = max(_LINES_AHEAD * LINE // max(b_bytes, LINE * 2), 2)
        a_starts, b_starts = pointer(a_ptr, "int64"), pointer(b_ptr, "int64")
        a_cols, b_cols = pointer(a_col, index_a), pointer(b_col, index_b)
        a_weights, b_weights = pointer(a_weight, total), pointer(b_weight, total)
        a_final, b_final = a_starts[end] - 1, (b_starts[end] if b_ptr else 0) - 1

        def block(sums, row, head, at, span):  # type: ignore[no-untyped-def]
            element = (row - first) * width + at
            if start:
                sums = load(sums, start + element * b_size, span, total)
            lo, hi = a_starts[row], a_starts[row + 1]
            count = hi - lo
            base, weight = a_rows + at * a_size, head if a_stride else 0
            for k in range(lo, hi):
                _fetch(base + a_cols[min(k + a_ahead, a_final)] * a_bytes, span * a_size)
                values = load(sums, base + a_cols[k] * a_bytes, span, source)
                sums = accumulate(sums, values, a_weights[k * a_stride + weight], how)
            if b_ptr:
                lo, hi = b_starts[row], b_starts[row + 1]
                count += hi - lo
                base, weight = b_rows + at * b_size, head if b_stride else 0
                for k in range(lo, hi):
                    _fetch(base + b_cols[min(k + b_ahead, b_final)] * b_bytes, span * b_size)
                    values = load(sums, base + b_cols[k] * b_bytes, span, total)
                    sums = accumulate(sums, values, b_weights[k * b_stride + weight], how)
            if divisor:
                sums = divide(sums, pointer(divisor, total)[row - first])
            if bias:
                sums = accumulate(sums, load(sums, bias + at * b_size, span, total), 1, "sum")
            if extreme and count == 0:
                for i in range(span * out_size):
                    pointer(out, "int8")[element * out_size + i] = 0
            else:
                store(sums, out + element * out_size, span, target, stream)

        for row in range(begin, end):
            for head in range(heads):
                at, stop = head * part, (head + 1) * part
                if wide:
                    while stop - at > registers * lanes:
                        block(filled(neutral, total, lanes, _BLOCK), row, head, at, step)
                        at += step
                if lanes == 1:
                    for column in range(at, stop):
                        block(filled(neutral, total, 1, 1), row, head, column, 1)
                else:
                    block(filled(neutral, total, lanes, registers), row, head, at, stop - at)
        if stream:
            fence()

    return compiled(reduce, target, source, index_a, index_b, how, *blocking, stream)


@register_jitable
def _fetch(address: int, size: int) -> None:
    line = address & -LINE
    while line < address + size:
        prefetch(line)
        line += LINE


def _arguments(term: Term, one: Tensor) -> tuple[int, ...]:
    csr, weight, rows = term
    if weight is None:
        return (*csr.addresses, one.data_ptr(), 0, rows.data_ptr())
    heads = weight.shape[1] if weight.dim() == 2 else 1
    return (*csr.addresses, weight.data_ptr(), heads, rows.data_ptr())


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
    elements = out.numel()
    if not elements:
        return
    count, one = out.shape[0], _ONES[ACCUMULATOR[out.dtype]]
    width, lead, last, address = elements // count, terms[0], terms[-1], out.data_ptr()
    a = _arguments(lead, one)
    b = _ABSENT if last is lead else _arguments(last, one)
    heads = a[3] or 1
    work = elements + (lead.csr.entries + last.csr.entries) * width * count // lead.csr.rows // 2
    blocking, stream = (1, 1, False), False
    if work >= _TINY:
        blocking = _blocking(width // heads, one.itemsize)
        stream = (
            out.nbytes >= _STREAM_BYTES
            and start is None
            and (address | width // heads * out.itemsize) % LINE == 0
        )
    dtypes = (out.dtype, lead.rows.dtype, lead.csr.col.dtype, last.csr.col.dtype)
    extras = [0 if extra is None else extra.data_ptr() for extra in (start, divisor, bias)]
    args = (first, width, heads, address, *extras, *a, *b)
    run(_variant(dtypes, combine, blocking, stream), first, first + count, work, lead.csr, args)
