"""The kernels of aggregation's derivatives: a dot product per edge, and sums over tied messages."""

import functools
from typing import Any

import numba
import torch
from numba.extending import register_jitable
from torch import Tensor

from .._interface import Csr, Term, Ties
from ._launch import Kernel, address, compiled, run, type_name
from ._llvm import LINE, SIZE, pointer, prefetch

_AHEAD = 12
# A loop over a narrow head ends before its vector part begins, unless its length is compiled in.
# That takes a variant per width, which only a large call repays.
_NARROW, _LARGE = 32, 1 << 20


@register_jitable
def _tied(message: float, chosen: float) -> bool:
    return (message == chosen) | ((message != message) & (chosen != chosen))


@register_jitable(fastmath={"reassoc", "contract"})  # free to vectorise; fixed once compiled
def _dot(a: Any, b: Any, length: Any, total: Any) -> Any:
    for f in range(length):
        total += a[f] * b[f]
    return total


@functools.cache
def _edge_dot(dtype: torch.dtype, index_dtype: torch.dtype, masked: bool, fixed: int) -> Kernel:
    real, index = type_name(dtype), type_name(index_dtype)
    size, number = SIZE[real], getattr(numba, real)

    def edge_dot(
        begin: int, end: int, width: int, heads: int, out: int, ptr: int,
        col: int, at_rows: int, at_cols: int, x: int, scale: int, y: int,
    ) -> None:  # fmt: skip
        starts, cols = pointer(ptr, "int64"), pointer(col, index)
        part, final = fixed if fixed else width // heads, starts[end] - 1
        for row in range(begin, end):
            for k in range(starts[row], starts[row + 1]):
                coming = at_cols + cols[min(k + _AHEAD, final)] * width * size
                for line in range(coming & -LINE, coming + width * size, LINE):
                    prefetch(line)
                for head in range(heads):
                    here = (row * width + head * part) * size
                    there = (cols[k] * width + head * part) * size
                    a, b = pointer(at_rows + here, real), pointer(at_cols + there, real)
                    total = number(0)
                    if masked:
                        sent, chosen = pointer(x + there, real), pointer(y + here, real)
                        factor = pointer(scale, real)[k * heads + head] if scale else number(1)
                        for f in range(part):
                            if _tied(factor * sent[f], chosen[f]):
                                total += a[f] * b[f]
                    else:
                        total = _dot(a, b, part, total)
                    pointer(out, real)[k * heads + head] = total

    return compiled(edge_dot, real, index, masked, fixed)


@functools.cache
def _tied_sum(dtype: torch.dtype, index_dtype: torch.dtype) -> Kernel:
    real, index = type_name(dtype), type_name(index_dtype)
    size, number = SIZE[real], getattr(numba, real)

    def tied_sum(
        begin: int, end: int, width: int, heads: int, out: int, ptr: int, col: int,
        weight: int, rows: int, x: int, scale: int, y: int, transposed: int,
    ) -> None:  # fmt: skip
        starts, cols, part = pointer(ptr, "int64"), pointer(col, index), width // heads
        final, far = starts[end] - 1, y if transposed else x
        for row in range(begin, end):
            for f in range(width):
                pointer(out, real)[row * width + f] = 0
            for k in range(starts[row], starts[row + 1]):
                coming = cols[min(k + _AHEAD, final)] * width * size
                for line in range(coming, coming + width * size, LINE):
                    prefetch(rows + line)
                    prefetch(far + line)
                for head in range(heads):
                    here = (row * width + head * part) * size
                    there = (cols[k] * width + head * part) * size
                    sums, values = pointer(out + here, real), pointer(rows + there, real)
                    sent = pointer(x + (here if transposed else there), real)
                    chosen = pointer(y + (there if transposed else here), real)
                    factor = pointer(scale, real)[k * heads + head] if scale else number(1)
                    times = pointer(weight, real)[k * heads + head] if weight else number(1)
                    for f in range(part):
                        value = times * values[f]
                        sums[f] += value if _tied(factor * sent[f], chosen[f]) else number(0)

    return compiled(tied_sum, real, index)


def _heads(*weights: Tensor | None) -> int:
    return max((w.shape[1] for w in weights if w is not None and w.dim() == 2), default=1)


def edge_dot(
    out: Tensor, csr: Csr, at_rows: Tensor, at_cols: Tensor, ties: Ties | None = None
) -> None:
    if not out.numel():
        return
    width = at_rows[0].numel()
    marks = (0, 0, 0) if ties is None else map(address, ties)
    operands = (*csr.addresses, at_rows.data_ptr(), at_cols.data_ptr(), *marks)
    part, work = width // _heads(out), csr.entries * width
    fixed = part if ties is None and part < _NARROW and work >= _LARGE else 0
    kernel = _edge_dot(out.dtype, csr.col.dtype, ties is not None, fixed)
    args = (width, _heads(out), out.data_ptr(), *operands)
    run(kernel, 0, csr.rows, work, csr, args)


def tied_sum(out: Tensor, term: Term, ties: Ties, transposed: bool) -> None:
    if not out.numel():
        return
    csr, weight, rows = term
    width = out[0].numel()
    operands = (*csr.addresses, *map(address, (weight, rows, *ties)), transposed)
    args = (width, _heads(weight, ties.weight), out.data_ptr(), *operands)
    run(_tied_sum(out.dtype, csr.col.dtype), 0, csr.rows, csr.entries * width, csr, args)
