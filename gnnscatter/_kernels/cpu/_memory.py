"""Large outputs, on huge pages and recycled.

A fresh 64 MiB tensor costs several times more in page faults than in the work that fills it. A
mapping comes back here only when the last tensor on it is gone, so results never alias.
"""

import contextlib
import functools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._interface import Like

_SMALLEST, _HUGE_PAGE = 1 << 20, 1 << 21
_MOST_IDLE = 16


class _Pool:
    """Idle and live mappings together never exceed twice the peak of the live ones."""

    def __init__(self) -> None:
        # A tensor may die on any thread at any moment; a deque's operations are atomic.
        self.idle: deque[mmap.mmap] = deque(maxlen=_MOST_IDLE)
        self.mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self.peak = 0

    def take(self, size: int) -> mmap.mmap:
        for block in sorted(self.idle.copy(), key=len):
            if size <= len(block) <= 2 * size:
                with contextlib.suppress(ValueError):
                    self.idle.remove(block)
                    return block
        idle = sum(map(len, self.idle.copy()))
        self.peak = max(self.peak, sum(map(len, self.mapped)) - idle + size)
        with contextlib.suppress(IndexError):
            while idle > self.peak:
                idle -= len(self.idle.popleft())
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.mapped.add(block)
        with contextlib.suppress(AttributeError, OSError):  # a hint, and only Linux takes it
            block.madvise(mmap.MADV_HUGEPAGE)
        return block


_pool = _Pool()


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    block = _pool.take(-(-size // _HUGE_PAGE) * _HUGE_PAGE)
    holder = np.frombuffer(block, np.uint8, size)
    weakref.finalize(holder, _pool.idle.append, block).atexit = False
    # Not a view of the bytes: autograd forbids changing a custom function's view in place.
    return torch.frombuffer(holder, dtype=dtype).resize_(shape)


def prepare_empty(like: Like, device: torch.device) -> Callable[[], Tensor]:
    shape, dtype = like
    if math.prod(shape) * dtype.itemsize >= _SMALLEST:
        return functools.partial(empty, shape, dtype, device)
    return functools.partial(torch.empty, *shape, dtype=dtype, device=device)


def upload(values: object, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)
