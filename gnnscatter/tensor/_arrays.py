"""NumPy arrays of rows. In one process an array shares its tensor's memory; here it is a copy.

So what is written into the array is carried over to the rows, before they are next used, and the
array is filled anew when a rule has changed the rows.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat import version, without_torch_function
from .._level import inside_rule
from ._layout import Layout, everywhere
from ._rows import whole
from ._tensor import ARRAYS, RowShardedTensor, graph_of, wrap_local_rows

#: By their memory, the views of rows that arrays were made of, each with those that are alive.
#: A rank may free an array before another does, so the views stay until all ranks find none left.
EXPORTED: weakref.WeakKeyDictionary[Any, dict[tuple, _View]] = weakref.WeakKeyDictionary()


class _Array:
    def __init__(self, whole: Tensor, x: RowShardedTensor) -> None:
        self.whole, self.ids, self.axis = whole.detach(), x.rows.ids.cpu(), x.axis
        self.own, self.version = x.own.detach(), _version(x.own)

    def carry_over(self) -> None:
        """Not collective. After a change through `.local`, the array is no longer the tensor's."""
        with without_torch_function(), torch.inference_mode(self.own.is_inference()):
            if self.version == _version(self.own):
                mine = self.whole.index_select(self.axis, self.ids)
                if not torch.equal(mine.nan_to_num(), self.own.nan_to_num()):
                    # A new version makes an index's key lapse, but would upset a later backward.
                    (self.own.data if mine.is_floating_point() else self.own).copy_(mine)
                    self.version = _version(self.own)

    def fill(self, values: Tensor) -> None:
        with torch.inference_mode(self.whole.is_inference()):
            self.whole.data.copy_(values)
        self.version = _version(self.own)


class _View:
    """Where rows lie in their memory, which this does not keep alive."""

    def __init__(self, own: Tensor, rows: Layout, axis: int) -> None:
        self.place = own.storage_offset(), own.shape, own.stride()
        self.dtype, self.rows, self.axis = own.dtype, rows, axis
        self.arrays: weakref.WeakSet[_Array] = weakref.WeakSet()

    def values(self, memory: Any) -> Tensor:
        """Collective."""
        own = torch.empty(0, dtype=self.dtype, device="cpu").set_(memory, *self.place)
        with inside_rule():
            return whole(wrap_local_rows(own, self.rows, self.axis))


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else version(x)


def note_array(array: np.ndarray, whole: Tensor, x: RowShardedTensor) -> None:
    """Not collective. `array` has the memory of `whole`, which has all rows of `x`."""
    with without_torch_function():
        if graph_of(x) is not None:  # its routes could not follow a change
            array.flags.writeable = False
            return
        memory, copy, view = x.own.untyped_storage(), _Array(whole, x), _View(x.own, x.rows, x.axis)
    views = EXPORTED.setdefault(memory, {})
    views.setdefault((view.place, view.dtype, x.rows, x.axis), view).arrays.add(copy)
    ARRAYS.append(entry := (memory, copy.carry_over))

    def when_freed() -> None:
        ARRAYS[:] = [other for other in ARRAYS if other is not entry]
        entry[1]()

    weakref.finalize(array, when_freed).atexit = False


def refill_arrays(x: RowShardedTensor) -> None:
    """Collective, if an array was made of this memory. With torch functions off, after a change."""
    if (views := EXPORTED.get(memory := x.outline.untyped_storage())) is None:
        return
    if everywhere("looking for arrays", not any(view.arrays for view in views.values())):
        del EXPORTED[memory]
        return
    for view in views.values():
        values = view.values(memory)
        for array in view.arrays:
            array.fill(values)
