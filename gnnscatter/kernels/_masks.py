"""Dropout's mask, as a hash of a row's key and a column. Every device gives the same mask.

The constants are SplitMix64's and those of Wellons's lowbias32, as signed integers.
"""

import math

import torch
from torch import Tensor

COLUMN_STEP, FIRST, SECOND = -0x61C88647, 0x7FEB352D, -0x7B935975


def _fold(bits: Tensor, by: int) -> Tensor:
    """`bits ^= bits >> by`, for unsigned bits."""
    return bits.bitwise_xor_((bits >> by).bitwise_and_((1 << 8 * bits.itemsize - by) - 1))


def row_keys(key: Tensor, ids: Tensor) -> Tensor:
    """64 well-mixed bits per id."""
    bits = (ids.long() * -0x61C8864680B583EB).add_(key).contiguous()
    _fold(bits, 30).mul_(-0x40A7B892E31B1A47)
    return _fold(_fold(bits, 27).mul_(-0x6B2FB644ECCEEE15), 31)


def drop(x: Tensor, keys: Tensor, p: float) -> Tensor:
    """Contiguous float32 or float64 rows, each element zeroed with probability p or scaled up."""
    threshold = min(round(p * 2**32), 2**32 - 1) - 2**31
    scale = x.new_full((), 1 / (1 - p) if p < 1 else 0)
    if x.is_cpu:
        from .cpu._dropout import fused_drop

        return fused_drop(x, keys, threshold, scale)
    return plain_drop(x, keys, threshold, scale)


def plain_drop(x: Tensor, keys: Tensor, threshold: int, scale: Tensor) -> Tensor:
    low, high = keys.view(torch.int32).view(len(keys), 2).split(1, dim=1)
    columns = torch.arange(math.prod(x.shape[1:]), dtype=torch.int32, device=x.device)
    bits = _fold(low + columns * COLUMN_STEP, 16).mul_(FIRST).bitwise_xor_(high)
    return (x * (_fold(bits, 15).mul_(SECOND) >= threshold).view(x.shape)).mul_(scale)
