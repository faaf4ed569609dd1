"""Large outputs, on huge pages and recycled.

A fresh 64 MiB tensor costs several times more in page faults than in the work that fills it. The
storages are torch's own, so a result can be resized like any tensor. One is used again only when
nothing else refers to it, so results never alias.
"""

import ctypes
import functools
import math
import mmap
import threading
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from ..._compat import is_only_reference
from .._interface import Like

_SMALLEST = 1 << 20
_MOST_KEPT = 32
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Pool:
    """The storages given out last. Together they never exceed twice the peak of the live ones."""

    def __init__(self) -> None:
        self.kept: list[UntypedStorage] = []
        self.peak = 0
        self._lock = threading.RLock()

    def take(self, size: int) -> UntypedStorage:
        with self._lock:
            sizes = [storage.nbytes() for storage in self.kept]
            fitting = (p for p, has in enumerate(sizes) if size <= has <= size + size // 4)
            for place in sorted(fitting, key=sizes.__getitem__):
                if self._is_idle(place):
                    vars(storage := self.kept.pop(place)).clear()  # what its last user noted
                    # torch.save writes a whole storage, so it must not hold an earlier result.
                    ctypes.memset(storage.data_ptr() + size, 0, sizes[place] - size)
                    break
            else:
                self._make_room(size, sizes)
                storage = _on_huge_pages(size)
            self.kept = [*self.kept[1 - _MOST_KEPT :], storage]
            return storage

    def _is_idle(self, place: int) -> bool:
        return is_only_reference(self.kept, place) and not self.kept[place].is_shared()

    def _make_room(self, size: int, sizes: list[int]) -> None:
        idle = [place for place in range(len(sizes)) if self._is_idle(place)]
        spare, dropped = sum(sizes[place] for place in idle), set()
        self.peak = max(self.peak, sum(sizes) - spare + size)
        for place in idle:
            if spare > self.peak:
                spare -= sizes[place]
                dropped.add(place)
        self.kept = [storage for place, storage in enumerate(self.kept) if place not in dropped]


def _on_huge_pages(size: int) -> UntypedStorage:
    storage = UntypedStorage(size, device="cpu")
    if hasattr(mmap, "MADV_HUGEPAGE"):  # a hint, and only Linux takes it
        before = storage.data_ptr() % mmap.PAGESIZE
        _madvise(storage.data_ptr() - before, size + before, mmap.MADV_HUGEPAGE)
    return storage


_pool = _Pool()


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(_pool.take(size), 0, shape, ())


def prepare_empty(like: Like, device: torch.device) -> Callable[[], Tensor]:
    shape, dtype = like
    if math.prod(shape) * dtype.itemsize >= _SMALLEST:
        return functools.partial(empty, shape, dtype, device)
    return functools.partial(torch.empty, *shape, dtype=dtype, device=device)


def upload(values: object, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)
