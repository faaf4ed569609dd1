"""Many float32 rows times a small matrix, where BLAS spends much of its time packing the rows.

Six rows of the result, two registers wide, stay in registers, and nothing is packed.
"""

import functools

import torch
from torch import Tensor

from .._interface import is_plain
from ._launch import Kernel, compiled, run
from ._llvm import accumulate, filled, keep_loops_rolled, load, pointer, store

_SIZE, _LANES = 4, 8
_MOST_WEIGHTS = 1 << 15
# The kernel has AVX2's registers. With wider ones BLAS is left all but the products that wait for
# memory.
_WIDEST = _MOST_WEIGHTS if torch.backends.cpu.get_cpu_capability() == "AVX2" else 16


@functools.cache
def _variant(lanes: int) -> Kernel:
    def dense(
        begin: int, end: int, out: int, x: int, weight: int, bias: int, depth: int, width: int
    ) -> None:
        keep_loops_rolled()
        span, values, size = min(width, 2 * lanes), pointer(x, "float32"), width * _SIZE
        zero, last = filled(0.0, "float32", lanes, 2), end - 1
        for r0 in range(begin, end, 6):  # a short block repeats its last row
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
            for column in range(0, width, span):
                at = min(column, width - span) * _SIZE
                s0 = load(zero, bias + at, span, "float32") if bias else zero
                s1, s2, s3, s4, s5 = s0, s0, s0, s0, s0
                for k in range(depth):
                    row = load(zero, weight + k * size + at, span, "float32")
                    s0 = accumulate(s0, row, values[r0 * depth + k], "sum")
                    s1 = accumulate(s1, row, values[r1 * depth + k], "sum")
                    s2 = accumulate(s2, row, values[r2 * depth + k], "sum")
                    s3 = accumulate(s3, row, values[r3 * depth + k], "sum")
                    s4 = accumulate(s4, row, values[r4 * depth + k], "sum")
                    s5 = accumulate(s5, row, values[r5 * depth + k], "sum")
                store(s0, out + r0 * size + at, span, "float32", False)
                store(s1, out + r1 * size + at, span, "float32", False)
                store(s2, out + r2 * size + at, span, "float32", False)
                store(s3, out + r3 * size + at, span, "float32", False)
                store(s4, out + r4 * size + at, span, "float32", False)
                store(s5, out + r5 * size + at, span, "float32", False)

    return compiled(dense, lanes)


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
    kernel = _variant(min(_LANES, 1 << (width.bit_length() - 1)))
    addresses = (0 if t is None else t.data_ptr() for t in (out, x, columns, bias))
    run(kernel, 0, len(x), x.numel() * width // _LANES, None, (*addresses, depth, width))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Operands that don't fit each other go to torch too, for its error."""
    width, depth = weight.shape
    small = width > 1 and 0 < width * depth <= _MOST_WEIGHTS and min(width, depth) <= _WIDEST
    fits = x.shape[1] == depth and (bias is None or bias.shape == (width,))
    operands = [x] if bias is None else [x, bias]
    floats = all(t.is_cpu and t.dtype is torch.float32 for t in (weight, *operands))
    return small and fits and floats and all(map(is_plain, operands))
