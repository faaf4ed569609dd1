"""Arrays that lie on disk, and are used a block of rows at a time."""

from __future__ import annotations

import copy
import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 23


class _Scratch:
    """A file without a name, which goes when the last column on it does."""

    def __init__(self, folder: Path) -> None:
        self.descriptor, name = tempfile.mkstemp(dir=folder)
        os.unlink(name)
        weakref.finalize(self, os.close, self.descriptor)


class Column:
    """An array in a file. It has `shape` and `dtype`, and a slice reads its rows.

    Mapping the file would do the same, but its pages would count as this process's memory.
    """

    def __init__(self, folder: Path, dtype: Any, row: tuple[int, ...] = ()) -> None:
        self.dtype, self.shape = np.dtype(dtype), (0, *row)
        self._file = _Scratch(folder)
        self._row_bytes, self._first = self.dtype.itemsize * math.prod(row), 0
        self._order: NDArray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, rows: NDArray) -> None:
        self.write(len(self), rows)

    def write(self, start: int, rows: NDArray) -> None:
        data = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.descriptor, data[done:], start * self._row_bytes + done)
        self.shape = (max(len(self), start + len(rows)), *self.shape[1:])

    def __getitem__(self, span: slice) -> NDArray:
        start, stop, _ = span.indices(len(self))
        rows = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        data, size, file = (
            rows.reshape(-1).view(np.uint8).data,
            self._row_bytes,
            self._file.descriptor,
        )
        if self._order is not None:
            for place, row in enumerate(self._order[span].tolist()):
                data[place * size : (place + 1) * size] = os.pread(file, size, row * size)
            return rows
        done = 0
        while done < len(data):
            done += os.preadv(file, [data[done:]], (self._first + start) * size + done)
        return rows

    def part(self, start: int, stop: int) -> Column:
        """Some of the rows, still on disk."""
        view = copy.copy(self)
        view._first, view.shape = self._first + start, (stop - start, *self.shape[1:])
        return view

    def reordered(self, order: NDArray) -> Column:
        view = copy.copy(self)
        view._order = None if np.array_equal(order, np.arange(len(order))) else order
        return view


class MemoryColumn:
    """A Column of numbers, for a graph that is wanted in memory anyway."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self._bytes = np.dtype(dtype), bytearray()

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __len__(self) -> int:
        return len(self._bytes) // self.dtype.itemsize

    def append(self, rows: NDArray) -> None:
        self._bytes += np.ascontiguousarray(rows, self.dtype).data

    def __getitem__(self, span: slice) -> NDArray:
        return np.frombuffer(self._bytes, self.dtype)[span].copy()


Array = Column | MemoryColumn | NDArray


def spans(*arrays: Array) -> Iterator[slice]:
    """Blocks of the rows that these arrays share."""
    widest = max(array.dtype.itemsize * math.prod(array.shape[1:]) for array in arrays)
    step, count = max(_BLOCK_BYTES // max(widest, 8), 1), len(arrays[0])
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
