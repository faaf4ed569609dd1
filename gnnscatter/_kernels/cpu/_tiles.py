"""The two ends of a tile of edges: reading rows of nodes, and adding to them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._interface import Ends, Lookup
from ._launch import Kernel, address, compiled, inlined, run, type_name
from ._llvm import LINE, SIZE, pointer, prefetch
from ._vectors import add_product, combine

_AHEAD, _MOST_PREFETCHED = 8, 16 * LINE
# A width is compiled in only for a call that repays the wait, and only if the code stays short.
_LARGE, _WIDEST = 1 << 15, 1024


@functools.cache
def _row_finder(index: str) -> Any:
    def row_of(lookup: tuple, e: int, row_bytes: int) -> int:
        slots, rows, own, ghosts = lookup
        slot = pointer(slots, index)[e]
        return rows + slot * row_bytes if slot < own else ghosts + (slot - own) * row_bytes

    return inlined(row_of, index)


@functools.cache
def _reader(real: str, indexes: tuple[str, str], product: bool, fixed: int) -> Kernel:
    size, (first_row, second_row) = SIZE[real], map(_row_finder, indexes)
    how = "*" if product else "+"

    def read_pairs(
        begin: int, end: int, out: int, width: int,
        a_slots: int, a_rows: int, a_own: int, a_ghosts: int,
        b_slots: int, b_rows: int, b_own: int, b_ghosts: int,
    ) -> None:  # fmt: skip
        a, b = (a_slots, a_rows, a_own, a_ghosts), (b_slots, b_rows, b_own, b_ghosts)
        row_bytes = (fixed if fixed else width) * size
        for e in range(begin, end):
            coming = first_row(a, min(e + _AHEAD, end - 1), row_bytes)
            for offset in range(0, min(row_bytes, _MOST_PREFETCHED), LINE):
                prefetch(coming + offset)
            target, x, y = (
                out + e * row_bytes,
                first_row(a, e, row_bytes),
                second_row(b, e, row_bytes),
            )
            if fixed:
                combine(target, x, y, real, fixed, how)
            else:
                for f in range(width):
                    left, right = pointer(x, real)[f], pointer(y, real)[f]
                    pointer(target, real)[f] = left * right if product else left + right

    return compiled(read_pairs, real, *indexes, product, fixed)


@functools.cache
def _adder(real: str, indexes: tuple[str, str], weighted: bool, fixed: int) -> Kernel:
    size, index, factor_row = SIZE[real], indexes[0], _row_finder(indexes[1])

    def add_rows(
        begin: int, end: int, out: int, width: int, count: int, slots: int, rows: int,
        f_slots: int, f_rows: int, f_own: int, f_ghosts: int,
    ) -> None:  # fmt: skip
        """Each thread passes over all edges, and takes those whose slots are its own."""
        factors, slot_of = (f_slots, f_rows, f_own, f_ghosts), pointer(slots, index)
        row_bytes = (fixed if fixed else width) * size
        for e in range(count):
            if not begin <= slot_of[e] < end:
                continue
            later = min(e + _AHEAD, count - 1)
            for offset in range(0, min(row_bytes, _MOST_PREFETCHED), LINE):
                prefetch(out + slot_of[later] * row_bytes + offset)
                if weighted:
                    prefetch(factor_row(factors, later, row_bytes) + offset)
            target, x = out + slot_of[e] * row_bytes, rows + e * row_bytes
            y = factor_row(factors, e, row_bytes) if weighted else x
            if fixed and weighted:
                add_product(target, x, y, real, fixed)
            elif fixed:
                combine(target, target, x, real, fixed, "+")
            else:
                for f in range(width):
                    value = pointer(x, real)[f]
                    pointer(target, real)[f] += value * pointer(y, real)[f] if weighted else value

    return compiled(add_rows, real, *indexes, weighted, fixed)


def _fixed(rows: Tensor, width: int) -> int:
    return width if rows.numel() >= _LARGE and width <= _WIDEST and rows.is_floating_point() else 0


def _arguments(lookup: Lookup) -> tuple[int, int, int, int]:
    slots, rows, ghosts = lookup
    return slots.data_ptr(), rows.data_ptr(), rows.shape[0], address(ghosts)


def read_pairs(out: Tensor, a: Lookup, b: Lookup, product: bool) -> None:
    width, indexes = math.prod(out.shape[1:]), (type_name(a.slots.dtype), type_name(b.slots.dtype))
    kernel = _reader(type_name(out.dtype), indexes, product, _fixed(out, width))
    args = (out.data_ptr(), width, *_arguments(a), *_arguments(b))
    run(kernel, 0, out.shape[0], out.numel(), None, args)


def add_rows(out: Tensor, ends: Ends, rows: Tensor, factors: Lookup | None = None) -> None:
    if not rows.numel():
        return
    slots, width = ends.slots, math.prod(out.shape[1:])
    if ends.memo is None:
        low, high = torch.aminmax(slots)
        ends.memo = int(low), int(high) + 1
    indexes = type_name(slots.dtype), type_name((slots if factors is None else factors.slots).dtype)
    kernel = _adder(type_name(out.dtype), indexes, factors is not None, _fixed(rows, width))
    last = (0, 0, 0, 0) if factors is None else _arguments(factors)
    args = (out.data_ptr(), width, rows.shape[0], slots.data_ptr(), rows.data_ptr(), *last)
    run(kernel, ends.memo[0], ends.memo[1], rows.numel(), None, args)
