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
from ._vectors import EXP_LANES, add_scaled, dot, exp_in_place

_CHUNK, _AHEAD, _MOST_PREFETCHED = 32, 4, 16 * LINE
# A shape is compiled in only for a call that repays the wait, and only if the code stays short.
_LARGE, _WIDEST = 1 << 17, 1024


class _Kind(NamedTuple):
    """What a variant is compiled for. The last three are 0 if they are left to run time."""

    real: str
    index_type: str
    additive: bool
    heads: int
    depth: int  # of a head's key
    width: int  # of a head's value


@functools.cache
def _arithmetic(real: str, fixed: int) -> tuple[Any, Any]:
    """`dot` and `add_scaled`, for a length that may be known only at run time."""
    number = getattr(numba, real)

    def inner(a: int, b: int, length: int) -> Any:
        if fixed:
            return dot(a, b, real, fixed)
        total = number(0)
        for f in range(length):
            total += pointer(a, real)[f] * pointer(b, real)[f]
        return total

    def add(out: int, factor: Any, x: int, length: int) -> None:
        if fixed:
            add_scaled(out, factor, x, real, fixed)
        else:
            for f in range(length):
                pointer(out, real)[f] += factor * pointer(x, real)[f]

    return inlined(inner, real, fixed), inlined(add, real, fixed)


@functools.cache
def _helpers(real: str, additive: bool, fixed_depth: int) -> tuple[Any, Any, Any]:
    inner, single = _arithmetic(real, fixed_depth)[0], real == "float32"
    number = getattr(numba, real)

    def logit(query: int, key: int, edge: int, depth: int, scale: Any) -> tuple[Any, Any]:
        """Of one head, and its derivative by the sum or product that it is made from."""
        if additive:
            total = pointer(key, real)[0] + pointer(query, real)[0]
            if edge:
                total += pointer(edge, real)[0]
            scale = scale if total <= 0 else number(1)
        else:
            total = inner(query, key, depth)
            if edge:
                total += inner(query, edge, depth)
        return scale * total, scale

    def exponentials(values: Any, count: int) -> None:
        if single:
            for at in range(0, count, EXP_LANES):
                exp_in_place(values.ctypes.data + 4 * at)
        else:
            for at in range(count):
                values[at] = math.exp(values[at])

    def prefetch_row(start: int, size: int) -> None:
        for offset in range(0, min(size, _MOST_PREFETCHED), LINE):
            prefetch(start + offset)

    variant = real, additive, fixed_depth
    return (
        inlined(logit, *variant),
        inlined(exponentials, *variant),
        inlined(prefetch_row, *variant),
    )


@functools.cache
def _forward(kind: _Kind) -> Kernel:
    real, index, additive, fixed_heads, fixed_depth, fixed_width = kind
    size, number, lowest = SIZE[real], getattr(numba, real), float(np.finfo(real).min)
    logit, exponentials, prefetch_row = _helpers(real, additive, fixed_depth)
    add = _arithmetic(real, fixed_width)[1]

    def attend(
        begin: int, end: int, ptr: int, col: int, out: int, stats: int,
        query: int, sources: int, edge: int, factors: int, scale_at: int,
        heads: int, depth: int, width: int,
    ) -> None:  # fmt: skip
        if fixed_heads:
            heads, depth, width = fixed_heads, fixed_depth, fixed_width
        starts, cols, scale = pointer(ptr, "int64"), pointer(col, index), pointer(scale_at, real)[0]
        key_bytes, value_bytes, final = depth * size, width * size, starts[end] - 1
        source_bytes = heads * (key_bytes + value_bytes)
        # The first `heads` of these rescale what earlier chunks have summed.
        weights = np.zeros((_CHUNK + 1) * heads + EXP_LANES, number)
        for row in range(begin, end):
            own, y = query + row * heads * key_bytes, out + row * heads * value_bytes
            sums, found = pointer(y, real), pointer(stats + row * heads * 2 * size, real)
            for f in range(heads * width):
                sums[f] = 0
            for h in range(heads):
                found[2 * h], found[2 * h + 1] = lowest, 0
            for first in range(starts[row], starts[row + 1], _CHUNK):
                count = min(_CHUNK, starts[row + 1] - first)
                for j in range(count):
                    k = first + j
                    prefetch_row(
                        sources + cols[min(k + _AHEAD, final)] * source_bytes, source_bytes
                    )
                    keys = sources + cols[k] * source_bytes
                    for h in range(heads):
                        at = h * key_bytes
                        extra = edge + k * heads * key_bytes + at if edge else 0
                        value = logit(own + at, keys + at, extra, depth, scale)[0]
                        weights[(j + 1) * heads + h] = value
                for h in range(heads):
                    peak = weights[h] = found[2 * h]
                    for j in range(1, count + 1):
                        peak = weights[j * heads + h] if weights[j * heads + h] > peak else peak
                    for j in range(count + 1):
                        weights[j * heads + h] -= peak
                    found[2 * h] = peak
                exponentials(weights, (count + 1) * heads)
                for h in range(heads):
                    total = found[2 * h + 1] * weights[h]
                    for j in range(1, count + 1):
                        total += weights[j * heads + h]
                    found[2 * h + 1] = total
                    if first > starts[row]:
                        for f in range(h * width, (h + 1) * width):
                            sums[f] *= weights[h]
                for j in range(count):
                    k = first + j
                    values = sources + cols[k] * source_bytes + heads * key_bytes
                    for h in range(heads):
                        weight, at = weights[(j + 1) * heads + h], h * value_bytes
                        if factors:
                            weight *= pointer(factors, real)[k * heads + h]
                        add(y + at, weight, values + at, width)
                        if edge and not additive:
                            add(y + at, weight, edge + k * heads * value_bytes + at, width)
            for h in range(heads):
                # The peak contributes 1, so only a row whose logits are all -inf sums to less.
                share = number(1) if found[2 * h + 1] < 1 else number(1) / found[2 * h + 1]
                found[2 * h + 1] = share
                for f in range(h * width, (h + 1) * width):
                    sums[f] *= share

    return compiled(attend, *kind)


@functools.cache
def _backward(kind: _Kind, by_source: bool) -> Kernel:
    """The pass by destination comes first, and fills `notes`: the statistics and `<grad, y>`."""
    real, index, additive, fixed_heads, fixed_depth, fixed_width = kind
    size, number = SIZE[real], getattr(numba, real)
    logit, exponentials, prefetch_row = _helpers(real, additive, fixed_depth)
    add_key, (inner, add_value) = _arithmetic(real, fixed_depth)[1], _arithmetic(real, fixed_width)

    def attend_backward(
        begin: int, end: int, ptr: int, col: int, order: int, wide: int, out: int, for_edge: int,
        grad: int, y: int, stats: int, notes: int,
        query: int, sources: int, edge: int, factors: int, scale_at: int,
        heads: int, depth: int, width: int,
    ) -> None:  # fmt: skip
        if fixed_heads:
            heads, depth, width = fixed_heads, fixed_depth, fixed_width
        starts, cols, scale = pointer(ptr, "int64"), pointer(col, index), pointer(scale_at, real)[0]
        key_bytes, value_bytes, final = depth * size, width * size, starts[end] - 1
        keys_bytes, values_bytes = heads * key_bytes, heads * value_bytes
        source_bytes, noted = keys_bytes + values_bytes, pointer(notes, real)
        out_bytes = source_bytes if by_source else keys_bytes
        weights = np.zeros(_CHUNK * heads + EXP_LANES, number)
        slopes, edges = np.zeros_like(weights), np.zeros(_CHUNK, np.int64)
        for row in range(begin, end):
            sums = out + row * out_bytes
            for f in range(out_bytes // size):
                pointer(sums, real)[f] = 0
            if not by_source:
                for i in range(row * heads, (row + 1) * heads):
                    noted[3 * i] = pointer(stats, real)[2 * i]
                    noted[3 * i + 1] = pointer(stats, real)[2 * i + 1]
                    noted[3 * i + 2] = inner(grad + i * value_bytes, y + i * value_bytes, width)
            for first in range(starts[row], starts[row + 1], _CHUNK):
                count = min(_CHUNK, starts[row + 1] - first)
                for j in range(count):
                    e = first + j
                    u, v = (row, int(cols[e])) if by_source else (int(cols[e]), row)
                    coming = cols[min(e + _AHEAD, final)]
                    if by_source:
                        prefetch_row(query + coming * keys_bytes, keys_bytes)
                        prefetch_row(grad + coming * values_bytes, values_bytes)
                        prefetch(notes + coming * heads * 3 * size)
                        if order:
                            e = pointer(order, "int64")[e] if wide else pointer(order, "int32")[e]
                    else:
                        prefetch_row(sources + coming * source_bytes, source_bytes)
                    edges[j] = e
                    for h in range(heads):
                        at = h * key_bytes
                        own, key = query + v * keys_bytes + at, sources + u * source_bytes + at
                        extra = edge + e * keys_bytes + at if edge else 0
                        value, slopes[j * heads + h] = logit(own, key, extra, depth, scale)
                        weights[j * heads + h] = value - noted[3 * (v * heads + h)]
                exponentials(weights, count * heads)
                for j in range(count):
                    far, e = int(cols[first + j]), edges[j]
                    u, v = (row, far) if by_source else (far, row)
                    for h in range(heads):
                        i, place, at = v * heads + h, e * heads + h, h * key_bytes
                        own, key = query + i * key_bytes, sources + u * source_bytes + at
                        value_at, upstream = keys_bytes + h * value_bytes, grad + i * value_bytes
                        pull = inner(upstream, sources + u * source_bytes + value_at, width)
                        if edge and not additive:
                            pull += inner(upstream, edge + place * value_bytes, width)
                        weight = weights[j * heads + h] * noted[3 * i + 1]
                        factor = pointer(factors, real)[place] if factors else number(1)
                        change = weight * (pull * factor - noted[3 * i + 2]) * slopes[j * heads + h]
                        if additive:
                            pointer(sums, real)[h] += change
                        else:
                            add_key(sums + at, change, own if by_source else key, depth)
                        if by_source:
                            add_value(sums + value_at, weight * factor, upstream, width)
                        elif additive:
                            if for_edge:
                                pointer(for_edge, real)[place] = change
                        elif edge:
                            add_key(sums + at, change, edge + place * key_bytes, depth)
                            if for_edge:
                                target = for_edge + place * key_bytes
                                for f in range(depth):
                                    pointer(target, real)[f] = 0
                                add_key(target, change, own, depth)
                                add_value(target, weight * factor, upstream, width)

    return compiled(attend_backward, *kind, by_source)


def _prepared(csr: Csr, operands: Attention) -> tuple[_Kind, int, tuple[int, ...], Tensor]:
    """The variant, the work, the last arguments, and a tensor that those refer to."""
    shape = heads, depth, width = operands.shape
    work, scale = csr.entries * heads * width, operands.query.new_full((), operands.scale)
    fixed = shape if work >= _LARGE and depth > 0 and width <= _WIDEST else (0, 0, 0)
    kind = _Kind(type_name(scale.dtype), type_name(csr.col.dtype), operands.additive, *fixed)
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
    notes = empty((*stats.shape[:2], 3), stats.dtype, stats.device)
    last = (*map(address, (grad, y, stats, notes)), *last)
    args = (*csr.addresses, 0, 0, for_query.data_ptr(), address(for_edge), *last)
    run(_backward(kind, False), 0, csr.rows, work, csr, args)
    edges = 0 if operands.edge is None and operands.factors is None else order.data_ptr()
    args = (*transpose.addresses, edges, order.itemsize == 8, for_sources.data_ptr(), 0, *last)
    kind = kind._replace(index_type=type_name(transpose.col.dtype))
    run(_backward(kind, True), 0, transpose.rows, work, transpose, args)
