"""The linear-time sorts that plans are built from."""

import functools

import numpy as np
import torch
from torch import Tensor

from .._interface import Csr, Remote, index_dtype
from ._launch import Kernel, compiled, type_name
from ._llvm import SIZE, pointer, prefetch

_AHEAD = 16


@functools.cache
def _counting_sort(key_dtype: torch.dtype, position_dtype: torch.dtype) -> Kernel:
    key_type, position_type = type_name(key_dtype), type_name(position_dtype)
    position_size = SIZE[position_type]

    def counting_sort(length: int, count: int, keys: int, ptr: int, col: int) -> None:
        key_of, starts = pointer(keys, key_type), pointer(ptr, "int64")
        for i in range(length):
            prefetch(ptr + 8 * (key_of[min(i + _AHEAD, length - 1)] + 2))
            if key_of[i] >= 0:
                starts[key_of[i] + 2] += 1
        for key in range(count):
            starts[key + 2] += starts[key + 1]
        # starts[key + 1] is the key's cursor now, and ends as the next key's start.
        for i in range(length):
            prefetch(ptr + 8 * (key_of[min(i + 2 * _AHEAD, length - 1)] + 1))
            prefetch(col + position_size * starts[key_of[min(i + _AHEAD, length - 1)] + 1])
            key = key_of[i]
            if key >= 0:
                pointer(col, position_type)[starts[key + 1]] = i
                starts[key + 1] += 1

    return compiled(counting_sort, key_type, position_type)


def group(keys: Tensor, count: int, left_out: int | None = None) -> Csr:
    ptr = keys.new_zeros(count + 2, dtype=torch.int64)
    col = keys.new_empty(len(keys), dtype=index_dtype(len(keys)))
    sort = _counting_sort(keys.dtype, col.dtype)
    sort(len(keys), count, keys.data_ptr(), ptr.data_ptr(), col.data_ptr())
    return Csr(ptr[:-1], col[: int(ptr[count])])


def distinct(ids: Tensor) -> tuple[Tensor, Tensor]:
    values = ids.numpy()
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if high - low >= 8 * len(values):  # a table would grow with the graph, not with this rank
        found, places = np.unique(values, return_inverse=True)
    else:
        present = np.zeros(high - low + 1, bool)
        values = values - low
        present[values] = True
        found, places = np.flatnonzero(present) + low, (present.cumsum() - 1)[values]
    return torch.from_numpy(found).long(), torch.from_numpy(places)


def find_remote(ids: Tensor, offsets: tuple[int, ...], rank: int) -> Remote:
    (first, last), real = offsets[rank : rank + 2], ids >= 0
    entries = (((ids < first) & real) | (ids >= last)).nonzero().view(-1)
    wanted, places = distinct(ids[entries])
    per_rank = torch.searchsorted(wanted, ids.new_tensor(offsets)).diff().tolist()
    return Remote(entries, places, wanted, per_rank, len(ids) - int(real.count_nonzero()))
