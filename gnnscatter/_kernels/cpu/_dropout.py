"""Dropout in one pass, with the hash of each element in vector registers."""

import functools

import numba
import numpy as np
import torch
from torch import Tensor

from .._interface import ACCUMULATOR
from .._masks import COLUMN_STEP, FIRST, PER_SEED, PER_STEP, SECOND, KeyOrigin, threshold_and_scale
from ._launch import Kernel, compiled, run, type_name
from ._llvm import SIZE, pointer


@functools.cache
def _variant(dtype: torch.dtype) -> Kernel:
    real = type_name(dtype)
    size, number = SIZE[real], getattr(numba, real)
    step, first, second = COLUMN_STEP, FIRST, SECOND  # a closure is part of Numba's cache key

    def drop(
        begin: int, end: int, width: int, out: int, x: int, keys: int, threshold: int, scale: int
    ) -> None:
        halves, factor, least = pointer(keys, "int32"), pointer(scale, real)[0], np.int32(threshold)
        for row in range(begin, end):
            low, high, at = halves[2 * row], halves[2 * row + 1], row * width * size
            source, target = pointer(x + at, real), pointer(out + at, real)
            for f in range(width):  # Numba widens every result, and the casts narrow it again
                bits = np.uint32(low + f * step)
                bits = np.uint32(np.int32(bits ^ (bits >> 16)) * first ^ high)
                kept = np.int32(np.int32(bits ^ (bits >> 15)) * second) >= least
                target[f] = source[f] * (factor if kept else number(0))

    return compiled(drop, real)


def _fold(bits: Tensor, by: int) -> Tensor:
    """`bits ^= bits >> by`, for unsigned bits."""
    return bits.bitwise_xor_((bits >> by).bitwise_and_((1 << 64 - by) - 1))


def _fill_keys(keys: Tensor, origin: KeyOrigin) -> None:
    """64 well-mixed bits per id."""
    ids, offset, seed, step = origin
    offset += int(seed or 0) * PER_SEED + int(step or 0) * PER_STEP
    keys.copy_(ids).mul_(-0x61C8864680B583EB).add_((offset + 2**63) % 2**64 - 2**63)
    _fold(keys, 30).mul_(-0x40A7B892E31B1A47)
    _fold(_fold(keys, 27).mul_(-0x6B2FB644ECCEEE15), 31)


def dropout(out: Tensor, x: Tensor, p: float, keys: Tensor, origin: KeyOrigin | None) -> None:
    if not (elements := x.numel()):
        return
    if origin is not None:
        _fill_keys(keys, origin)
    wide = x.to(ACCUMULATOR[x.dtype])
    result = out if wide is x else wide  # halves are scaled in place, in their wide copy
    threshold, factor = threshold_and_scale(p)
    scale = wide.new_full((), factor)
    addresses = (result.data_ptr(), wide.data_ptr(), keys.data_ptr())
    args = (elements // len(x), *addresses, threshold, scale.data_ptr())
    run(_variant(wide.dtype), 0, len(x), elements, None, args)
    if result is not out:
        out.copy_(result)
