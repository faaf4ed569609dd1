"""Attention over a node's edges, with nothing stored per edge.

A row's edges are taken a chunk at a time: all their logits, then all the exponentials in vector
registers, then all their rows. The backward goes over the edges twice, by destination and by
source, so that each pass writes only its own rows. It must get the forward's logits bit for bit,
since with large ones a rounding error would overflow the exponential.
"""

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from .._interface import Attention, Csr
from ._launch import Kernel, address, compiled, inlined, run, type_name
from ._llvm import LINE, SIZE, pointer, prefetch
from ._memory import empty
from ._vectors import EXP_LANES, add_scaled, combine, dots, exp_in_place

_CHUNK, _AHEAD, _MOST_PREFETCHED = 32, 4, 16 * LINE
# A shape is compiled in only for a call that repays the wait, and only if the code stays short.
_LARGE, _WIDEST = 1 << 17, 2048


class _Kind(NamedTuple):
    """What a variant is compiled for. The last three are 0 if they are left to run time."""

    real: str
    index_type: str
    additive: bool
    bare: bool  # known to have neither edges' rows nor factors
    heads: int
    depth: int  # of a head's key
    width: int  # of a head's value


# The helpers take addresses, and also the lengths, for the variants that leave those to run time.


@functools.cache
def _dots(real: str, fixed_count: int, fixed_length: int) -> Any:
    size, number = SIZE[real], getattr(numba, real)

    def dot_products(out: int, a: int, b: int, count: int, length: int) -> None:
        if fixed_count:
            dots(out, a, b, real, fixed_count, fixed_length)
            return
        for i in range(count):
            x, y = pointer(a + i * length * size, real), pointer(b + i * length * size, real)
            total = number(0)
            for f in range(length):
                total += x[f] * y[f]
            pointer(out, real)[i] = total

    return inlined(dot_products, real, fixed_count, fixed_length)


@functools.cache
def _adding(real: str, fixed_count: int, fixed_length: int) -> Any:
    size = SIZE[real]

    def add_runs(out: int, factors: int, x: int, count: int, length: int) -> None:
        """`out[i] += factors[i] * x[i]`, for `count` runs of `length`."""
        for i in range(count):
            factor, at = pointer(factors, real)[i], i * length * size
            if fixed_count:
                add_scaled(out + at, factor, x + at, real, fixed_length)
            else:
                for f in range(length):
                    pointer(out + at, real)[f] += factor * pointer(x + at, real)[f]

    return inlined(add_runs, real, fixed_count, fixed_length)


@functools.cache
def _per_head(real: str, fixed: int, how: str) -> Any:
    code = ("+", "-", "*", "max").index(how)

    def per_head(out: int, a: int, b: int, heads: int) -> None:
        if fixed:
            combine(out, a, b, real, fixed, how)
            return
        for h in range(heads):
            x, y = pointer(a, real)[h], pointer(b, real)[h]
            if code == 3:
                pointer(out, real)[h] = y if y > x else x
            else:
                pointer(out, real)[h] = x + y if code == 0 else x - y if code == 1 else x * y

    return inlined(per_head, real, fixed, code)


@functools.cache
def _helpers(real: str, additive: bool, fixed_heads: int, fixed_depth: int) -> tuple[Any, ...]:
    single, number, products = (
        real == "float32",
        getattr(numba, real),
        _dots(real, fixed_heads, fixed_depth),
    )
    plus, times = (_per_head(real, fixed_heads, how) for how in "+*")

    def logits(
        out: int, slopes: int, query: int, key: int, edge: int, scales: int, heads: int, depth: int
    ) -> None:
        """Of an edge. `slopes` is scratch, or gets the leaky ReLU's derivatives."""
        if additive:
            plus(out, key, query, heads)
            if edge:
                plus(out, out, edge, heads)
            for h in range(heads):
                positive = pointer(out, real)[h] > 0
                pointer(slopes, real)[h] = number(1) if positive else pointer(scales, real)[h]
        else:
            products(out, query, key, heads, depth)
            if edge:
                products(slopes, query, edge, heads, depth)
                plus(out, out, slopes, heads)
        times(out, out, slopes if additive else scales, heads)

    def exponentials(values: int, count: int) -> None:
        if single:
            for at in range(0, count, EXP_LANES):
                exp_in_place(values + 4 * at)
        else:
            for at in range(count):
                pointer(values, real)[at] = math.exp(pointer(values, real)[at])

    def fill(start: int, count: int, value: float) -> None:
        for at in range(count):
            pointer(start, real)[at] = value

    def prefetch_row(start: int, size: int) -> None:
        for offset in range(0, min(size, _MOST_PREFETCHED), LINE):
            prefetch(start + offset)

    variant = real, additive, fixed_heads, fixed_depth
    return tuple(inlined(each, *variant) for each in (logits, exponentials, fill, prefetch_row))


@functools.cache
def _forward(kind: _Kind) -> Kernel:
    """A row's statistics are its heads' peaks, and then the inverses of their sums."""
    real, index, additive, bare, fixed_heads, fixed_depth, fixed_width = kind
    size, number, lowest = SIZE[real], getattr(numba, real), float(np.finfo(real).min)
    logits, exponentials, fill, prefetch_row = _helpers(real, additive, fixed_heads, fixed_depth)
    plus, minus, times, larger = (_per_head(real, fixed_heads, how) for how in (*"+-*", "max"))
    add_values = _adding(real, fixed_heads, fixed_width)

    def attend(
        begin: int, end: int, ptr: int, col: int, out: int, stats: int,
        query: int, sources: int, edge: int, factors: int, scales: int,
        heads: int, depth: int, width: int,
    ) -> float:  # fmt: skip
        if fixed_heads:
            heads, depth, width = fixed_heads, fixed_depth, fixed_width
        if bare:
            edge = factors = 0
        starts, cols, step = pointer(ptr, "int64"), pointer(col, index), heads * size
        keys_bytes, values_bytes, final = step * depth, step * width, starts[end] - 1
        source_bytes = keys_bytes + values_bytes
        scratch = np.zeros((_CHUNK + 2) * heads + EXP_LANES, number)
        # `kept` rescales what earlier chunks have summed.
        spare = np.int64(scratch.ctypes.data)
        kept, weights = spare + step, spare + 2 * step
        for row in range(begin, end):
            y, peaks = out + row * values_bytes, stats + 2 * row * step
            sums, totals = pointer(y, real), peaks + step
            fill(y, heads * width, 0.0)
            fill(peaks, heads, lowest)
            fill(totals, heads, 0.0)
            for first in range(starts[row], starts[row + 1], _CHUNK):
                count = min(_CHUNK, starts[row + 1] - first)
                larger(kept, peaks, peaks, heads)  # a copy
                for k in range(first, first + count):
                    coming = cols[min(k + _AHEAD, final)]
                    prefetch_row(sources + coming * source_bytes, source_bytes)
                    own, key = query + row * keys_bytes, sources + cols[k] * source_bytes
                    at, extra = weights + (k - first) * step, edge + k * keys_bytes if edge else 0
                    logits(at, spare, own, key, extra, scales, heads, depth)
                    larger(peaks, peaks, at, heads)
                for logit in range(kept, weights + count * step, step):
                    minus(logit, logit, peaks, heads)
                exponentials(kept, (count + 1) * heads)
                if first > starts[row]:
                    times(totals, totals, kept, heads)
                    for h in range(heads):
                        factor = pointer(kept, real)[h]
                        for f in range(h * width, (h + 1) * width):
                            sums[f] *= factor
                for k in range(first, first + count):
                    at = weights + (k - first) * step
                    plus(totals, totals, at, heads)
                    if factors:
                        times(at, at, factors + k * step, heads)
                    add_values(y, at, sources + cols[k] * source_bytes + keys_bytes, heads, width)
                    if edge and not additive:
                        add_values(y, at, edge + k * values_bytes, heads, width)
            for h in range(heads):
                # The peak contributes 1, so only a row whose logits are all -inf sums to less.
                total = pointer(totals, real)[h]
                pointer(totals, real)[h] = share = number(1) if total < 1 else number(1) / total
                for f in range(h * width, (h + 1) * width):
                    sums[f] *= share
        return scratch[0]  # Numba frees an array after its last use, whoever has its address

    return compiled(attend, *kind)


@functools.cache
def _backward(kind: _Kind, by_source: bool) -> Kernel:
    """The pass by destination comes first, and fills `notes`: the statistics and `<grad, y>`."""
    real, index, additive, bare, fixed_heads, fixed_depth, fixed_width = kind
    size, number = SIZE[real], getattr(numba, real)
    logits, exponentials, fill, prefetch_row = _helpers(real, additive, fixed_heads, fixed_depth)
    plus, minus, times = (_per_head(real, fixed_heads, how) for how in "+-*")
    add_keys, add_values = (_adding(real, fixed_heads, n) for n in (fixed_depth, fixed_width))
    products = _dots(real, fixed_heads, fixed_width)

    def attend_backward(
        begin: int, end: int, ptr: int, col: int, order: int, wide: int, out: int, for_edge: int,
        grad: int, y: int, stats: int, notes: int,
        query: int, sources: int, edge: int, factors: int, scales: int,
        heads: int, depth: int, width: int,
    ) -> float:  # fmt: skip
        if fixed_heads:
            heads, depth, width = fixed_heads, fixed_depth, fixed_width
        if bare:
            edge = factors = order = for_edge = 0
        starts, cols, step = pointer(ptr, "int64"), pointer(col, index), heads * size
        keys_bytes, values_bytes, final = step * depth, step * width, starts[end] - 1
        source_bytes = keys_bytes + values_bytes
        out_bytes = source_bytes if by_source else keys_bytes
        scratch, edges = (
            np.zeros((3 * _CHUNK + 1) * heads + EXP_LANES, number),
            np.zeros(_CHUNK, np.int64),
        )
        spare, block = np.int64(scratch.ctypes.data), _CHUNK * step
        slopes, pulls, weights = spare + step, spare + step + block, spare + step + 2 * block
        for row in range(begin, end):
            sums = out + row * out_bytes
            fill(sums, out_bytes // size, 0.0)
            if not by_source:
                note, at = notes + 3 * row * step, row * values_bytes
                for i in range(2 * heads):
                    pointer(note, real)[i] = pointer(stats + 2 * row * step, real)[i]
                products(note + 2 * step, grad + at, y + at, heads, width)
            for first in range(starts[row], starts[row + 1], _CHUNK):
                count = min(_CHUNK, starts[row + 1] - first)
                for j in range(count):
                    e, at, coming = first + j, j * step, cols[min(first + j + _AHEAD, final)]
                    u, v = (row, np.int64(cols[e])) if by_source else (np.int64(cols[e]), row)
                    if by_source:
                        prefetch_row(query + coming * keys_bytes, keys_bytes)
                        prefetch_row(grad + coming * values_bytes, values_bytes)
                        prefetch(notes + 3 * coming * step)
                        if order:
                            e = pointer(order, "int64")[e] if wide else pointer(order, "int32")[e]
                    else:
                        prefetch_row(sources + coming * source_bytes, source_bytes)
                    edges[j], own, key = e, query + v * keys_bytes, sources + u * source_bytes
                    extra, upstream = edge + e * keys_bytes if edge else 0, grad + v * values_bytes
                    logits(weights + at, slopes + at, own, key, extra, scales, heads, depth)
                    minus(weights + at, weights + at, notes + 3 * v * step, heads)
                    products(pulls + at, upstream, key + keys_bytes, heads, width)
                    if edge and not additive:
                        products(spare, upstream, extra, heads, width)
                        plus(pulls + at, pulls + at, spare, heads)
                exponentials(weights, count * heads)
                for j in range(count):
                    far, e = np.int64(cols[first + j]), edges[j]
                    u, v = (row, far) if by_source else (far, row)
                    weight, change, noted = (
                        weights + j * step,
                        pulls + j * step,
                        notes + 3 * v * step,
                    )
                    own, upstream = query + v * keys_bytes, grad + v * values_bytes
                    times(weight, weight, noted + step, heads)
                    if factors:
                        times(change, change, factors + e * step, heads)
                    minus(change, change, noted + 2 * step, heads)
                    times(change, change, weight, heads)
                    times(change, change, slopes + j * step if additive else scales, heads)
                    if factors:
                        times(weight, weight, factors + e * step, heads)
                    if additive:
                        plus(sums, sums, change, heads)
                    else:
                        other = own if by_source else sources + u * source_bytes
                        add_keys(sums, change, other, heads, depth)
                    if by_source:
                        add_values(sums + keys_bytes, weight, upstream, heads, width)
                        continue
                    if edge and not additive:
                        add_keys(sums, change, edge + e * keys_bytes, heads, depth)
                    if for_edge:
                        target = for_edge + e * keys_bytes
                        fill(target, heads * depth, 0.0)
                        if additive:
                            plus(target, target, change, heads)
                        else:
                            add_keys(target, change, own, heads, depth)
                            add_values(target, weight, upstream, heads, width)
        return scratch[0]  # Numba frees an array after its last use, whoever has its address

    return compiled(attend_backward, *kind, by_source)


def _prepared(csr: Csr, operands: Attention) -> tuple[_Kind, int, tuple[int, ...], Tensor]:
    """The variant, the work, the last arguments, and a tensor that those refer to."""
    shape = heads, _, width = operands.shape
    work, scale = csr.entries * heads * width, operands.query.new_full((heads,), operands.scale)
    fixed = shape if work >= _LARGE and heads * width <= _WIDEST else (0, 0, 0)
    bare = fixed[0] > 0 and operands.edge is None and operands.factors is None
    kind = _Kind(type_name(scale.dtype), type_name(csr.col.dtype), operands.additive, bare, *fixed)
    return kind, work, (*map(address, (*operands[:4], scale)), *shape), scale


def attend(out: Tensor, stats: Tensor, csr: Csr, operands: Attention) -> None:
    kind, work, last, _scale = _prepared(csr, operands)
    args = (*csr.addresses, out.data_ptr(), stats.data_ptr(), *last)
    run(_forward(kind), 0, csr.rows, work, csr, args)


def attend_backward(
    grads: tuple[Tensor, Tensor, Tensor | None],
    csr: Csr,
    outgoing: tuple[Csr, Tensor],
    operands: Attention,
    y: Tensor,
    stats: Tensor,
    grad: Tensor,
) -> None:
    (for_query, for_sources, for_edge), (transpose, order) = grads, outgoing
    kind, work, last, _scale = _prepared(csr, operands)
    notes = empty((stats.shape[0], 3, stats.shape[1]), stats.dtype, stats.device)
    last = (*map(address, (grad, y, stats, notes)), *last)
    args = (*csr.addresses, 0, 0, for_query.data_ptr(), address(for_edge), *last)
    run(_backward(kind, False), 0, csr.rows, work, csr, args)
    edges = 0 if operands.edge is None and operands.factors is None else order.data_ptr()
    args = (*transpose.addresses, edges, order.itemsize == 8, for_sources.data_ptr(), 0, *last)
    kind = kind._replace(index_type=type_name(transpose.col.dtype))
    run(_backward(kind, True), 0, transpose.rows, work, transpose, args)
