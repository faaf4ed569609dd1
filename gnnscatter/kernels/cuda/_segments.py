"""How the kernels that walk a sparse pattern see it, with its long rows cut into pieces.

One launch reduces the pieces, and the next combines each row's in order. The cuts depend on the
row's length alone, so the bits do not depend on the device or on which rows a call covers.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._interface import ACCUMULATOR, Csr
from ._launch import alignment

BLOCK = 64  # small, since a block holds its place until its longest row is done
_LONG = 128
Arguments = tuple[Tensor | int | None, ...]


class Memo:
    """What is derived from a pattern. Making it is the only step that waits for the device."""

    def __init__(self, csr: Csr) -> None:
        lengths = csr.ptr.diff()
        long = (lengths > _LONG).nonzero().view(-1)
        self.long_rows = long.cpu().numpy()
        self.row_of_entries: Tensor | None = None
        if not len(long):
            return
        # The square root keeps both a piece and a hub's list of pieces short.
        step = lengths[long].double().sqrt().long().clamp_(min=_LONG)
        counts = (lengths[long] + step - 1) // step
        self.pieces = torch.zeros_like(csr.ptr).index_put_((long + 1,), counts).cumsum_(0)
        self.pieces_before = np.concatenate([[0], counts.cumsum(0).cpu().numpy()])
        which = torch.repeat_interleave(counts)
        self.row_of, step = long[which], step[which]
        place = torch.arange(len(which), device=which.device) - self.pieces[self.row_of]
        self.begins = csr.ptr[self.row_of] + place * step
        self.ends = torch.minimum(self.begins + step, csr.ptr[self.row_of + 1])

    def pieces_of(self, first: int, count: int) -> list[int]:
        """Where the pieces of a range of rows begin and end."""
        if not len(self.long_rows):
            return [0, 0]
        return self.pieces_before[self.long_rows.searchsorted([first, first + count])].tolist()


def memo_of(csr: Csr) -> Memo:
    if not isinstance(csr.memo, Memo):
        csr.memo = Memo(csr)
    return csr.memo


def pattern(
    csr: Csr, first: int, out: Tensor, reduce_pieces: Callable[[Tensor, Arguments, Tensor], None]
) -> Arguments:
    """The PATTERN_PARAMETERS for the rows of `out`, which begin at row `first` of `csr`.

    If some are long, `reduce_pieces(partial, their pattern, the row of each)` is called first.
    """
    memo, begins = memo_of(csr), csr.addresses[0] + 8 * first
    col = (csr.col, csr.col.itemsize)
    low, high = memo.pieces_of(first, out.shape[0])
    if low == high:
        return (begins, begins + 8, *col, None, None, 0)
    partial = out.new_empty((high - low, *out.shape[1:]), dtype=ACCUMULATOR[out.dtype])
    pieces = (memo.begins[low:], memo.ends[low:], *col, None, None, 0)
    reduce_pieces(partial, pieces, memo.row_of[low:])
    return (begins, begins + 8, *col, memo.pieces[first:], partial, low)


def heads_of(weight: Tensor | None) -> int:
    return 1 if weight is None or weight.dim() == 1 else weight.shape[1]


def width_of(rows: Tensor) -> int:
    return math.prod(rows.shape[1:])


def packing(part: int, rows: Tensor, *others: Tensor | None) -> tuple[str, int]:
    """A kernel's suffix and its threads' number of columns, for heads of `part` columns."""
    if alignment(part * rows.itemsize, rows, *others) == 16:
        return "packed", 16 // rows.itemsize
    return "single", 1
