"""Many float32 rows times a small matrix, where BLAS spends much of its time packing the rows.

Six rows of the result, two registers wide, stay in registers, and nothing is packed.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._interface import is_plain
from ._launch import Kernel, compiled, inlined, run
from ._llvm import (
    LINE,
    REGISTER_BYTES,
    accumulate,
    fence,
    filled,
    keep_loops_rolled,
    load,
    pointer,
    prefetch,
    store,
)

_SIZE, _LANES = 4, REGISTER_BYTES // 4
_MOST_WEIGHTS = 1 << 15
# With fewer registers than AVX2's, BLAS is left all but the products that wait for memory.
_WIDEST = _MOST_WEIGHTS if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 16
_STREAM_BYTES = 1 << 23  # a larger result would only push the operands out of the cache
# An outer sum takes rows that fit the first cache, and each thread adds up whole batches of them.
_ROWS_PER_PASS, _ROWS_PER_BATCH = 48, 48 * 128


@functools.cache
def _six_rows(lanes: int, stream: bool) -> Any:
    def six_rows(
        out: int, start: int, start_step: int, x: int, row_step: int, k_step: int, weight: int,
        r0: int, last: int, depth: int, width: int, coming: int,
    ) -> None:  # fmt: skip
        """`out[r] = start[r] + x[r] @ weight` from r0 on. A short block repeats its last row.

        The steps are strides in elements. Half a line from `coming` on is prefetched for each k.
        """
        keep_loops_rolled()
        span, values, size = min(width, 2 * lanes), pointer(x, "float32"), width * _SIZE
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        r4, r5, zero = min(r0 + 4, last), min(r0 + 5, last), filled(0.0, "float32", lanes, 2)
        for column in range(0, width, span):
            at = min(column, width - span) * _SIZE
            s0, s1, s2, s3, s4, s5 = zero, zero, zero, zero, zero, zero
            if start:
                first, step = start + at, start_step * _SIZE
                s0 = load(zero, first + r0 * step, span, "float32")
                s1 = load(zero, first + r1 * step, span, "float32")
                s2 = load(zero, first + r2 * step, span, "float32")
                s3 = load(zero, first + r3 * step, span, "float32")
                s4 = load(zero, first + r4 * step, span, "float32")
                s5 = load(zero, first + r5 * step, span, "float32")
            for k in range(depth):
                prefetch(coming + k * (LINE // 2))
                row = load(zero, weight + k * size + at, span, "float32")
                s0 = accumulate(s0, row, values[r0 * row_step + k * k_step], "sum")
                s1 = accumulate(s1, row, values[r1 * row_step + k * k_step], "sum")
                s2 = accumulate(s2, row, values[r2 * row_step + k * k_step], "sum")
                s3 = accumulate(s3, row, values[r3 * row_step + k * k_step], "sum")
                s4 = accumulate(s4, row, values[r4 * row_step + k * k_step], "sum")
                s5 = accumulate(s5, row, values[r5 * row_step + k * k_step], "sum")
            store(s0, out + r0 * size + at, span, "float32", stream)
            store(s1, out + r1 * size + at, span, "float32", stream)
            store(s2, out + r2 * size + at, span, "float32", stream)
            store(s3, out + r3 * size + at, span, "float32", stream)
            store(s4, out + r4 * size + at, span, "float32", stream)
            store(s5, out + r5 * size + at, span, "float32", stream)

    return inlined(six_rows, lanes, stream)


@functools.cache
def _variant(lanes: int, stream: bool) -> Kernel:
    six_rows = _six_rows(lanes, stream)

    def dense(
        begin: int, end: int, out: int, x: int, weight: int, bias: int, depth: int, width: int
    ) -> None:
        keep_loops_rolled()
        for row in range(begin, end, 6):
            coming = x + (row + 12) * depth * _SIZE
            six_rows(out, bias, 0, x, depth, 1, weight, row, end - 1, depth, width, coming)
        if stream:
            fence()

    return compiled(dense, lanes, stream)


@functools.cache
def _outer_variant(lanes: int) -> Kernel:
    six_rows = _six_rows(lanes, False)

    def outer_sums(
        begin: int, end: int, sums: int, a: int, b: int, count: int, height: int, width: int
    ) -> None:
        """A pass reads one of a batch's two sums and writes the other, since blocks may overlap."""
        keep_loops_rolled()
        size = height * width * _SIZE
        for batch in range(begin, end):
            first, start = batch * _ROWS_PER_BATCH, 0
            stop = min(first + _ROWS_PER_BATCH, count)
            for row in range(first, stop, _ROWS_PER_PASS):
                out = sums + (2 * batch + (stop - 1 - row) // _ROWS_PER_PASS % 2) * size
                rows, later = min(_ROWS_PER_PASS, stop - row), row + _ROWS_PER_PASS
                x, y = a + row * height * _SIZE, b + row * width * _SIZE
                for i in range(0, height, 6):
                    ahead = later + i * _ROWS_PER_PASS // height
                    coming = a + ahead * height * _SIZE
                    for at in range(0, 6 * _ROWS_PER_PASS * width * _SIZE // height, LINE):
                        prefetch(b + ahead * width * _SIZE + at)
                    six_rows(out, start, width, x, 1, height, y, i, height - 1, rows, width, coming)
                start = out

    return compiled(outer_sums, lanes)


def _lanes(width: int) -> int:
    return min(_LANES, 1 << (width.bit_length() - 1))


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b` for many rows, through BLAS where that is faster. Autograd does not see it."""
    (count, height), width = a.shape, b.shape[1]
    small = width >= _LANES and 0 < height * width <= _MOST_WEIGHTS // 2 and _WIDEST > 16
    if not (small and count == len(b) > 0 and _are_plain_floats(a, b)):
        return a.T @ b
    sums = a.new_empty(-(-count // _ROWS_PER_BATCH), 2, height, width)
    args = (sums.data_ptr(), a.data_ptr(), b.data_ptr(), count, height, width)
    run(_outer_variant(_lanes(width)), 0, len(sums), a.numel() * width // _LANES, None, args)
    return sums[:, 0].sum(0)


def dense(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`out = x @ weight.T + bias` for matrices of any kind, through BLAS where that is faster."""
    if not _suits(x, weight, bias):
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
        return
    width, depth = weight.shape
    columns = torch.empty(depth, width, dtype=x.dtype, device=x.device).copy_(weight.T)
    stream = out.nbytes >= _STREAM_BYTES and (out.data_ptr() | width * _SIZE) % LINE == 0
    kernel = _variant(_lanes(width), stream)
    addresses = (0 if t is None else t.data_ptr() for t in (out, x, columns, bias))
    run(kernel, 0, len(x), x.numel() * width // _LANES, None, (*addresses, depth, width))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Operands that don't fit each other go to torch too, for its error."""
    width, depth = weight.shape
    small = width > 1 and 0 < width * depth <= _MOST_WEIGHTS and min(width, depth) <= _WIDEST
    fits = x.shape[1] == depth and (bias is None or bias.shape == (width,))
    operands = [x] if bias is None else [x, bias]
    return (
        small
        and fits
        and weight.is_cpu
        and weight.dtype is x.dtype
        and _are_plain_floats(*operands)
    )


def _are_plain_floats(*tensors: Tensor) -> bool:
    return all(t.is_cpu and t.dtype is torch.float32 and is_plain(t) for t in tensors)
