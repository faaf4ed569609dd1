"""Copying rows by index, whatever their type."""

import functools
import math

import torch
from torch import Tensor

from .._interface import Launch, Like
from ._launch import Kernel, compiled, do_nothing, is_small, run, type_name
from ._llvm import LINE, copy_chunk, fence, pointer, prefetch

_STREAM_BYTES = 1 << 23
_LINES_AHEAD = 64
_ZEROS = torch.zeros(LINE, dtype=torch.uint8, device="cpu")
_ZERO_ADDRESS = _ZEROS.data_ptr()


@functools.cache
def _variant(index_dtype: torch.dtype, chunk: int, stream: bool) -> Kernel:
    index = type_name(index_dtype)

    def gather(
        begin: int, end: int, out: int, rows: int, more: int,
        size: int, slots: int, count: int, zeros: int,
    ) -> None:  # fmt: skip
        slot_of = pointer(slots, index)
        ahead = max(_LINES_AHEAD * LINE // max(size, 2 * LINE), 1)
        more -= count * size
        for i in range(begin, end):
            slot = slot_of[min(i + ahead, end - 1)]
            coming = (rows if slot < count else more) + slot * size
            for line in range(coming & -LINE, coming + min(size, _LINES_AHEAD * LINE), LINE):
                prefetch(line)
            slot, target = slot_of[i], out + i * size
            source, moving = (rows if slot < count else more) + slot * size, 1
            if slot < 0:
                source, moving = zeros, 0
            at = 0
            while at < size - chunk:
                copy_chunk(target + at, source + at * moving, chunk, stream)
                at += chunk
            at = size - chunk  # the last chunk may overlap the one before
            copy_chunk(target + at, source + at * moving, chunk, stream)
        if stream:
            fence()

    return compiled(gather, index, chunk, stream)


def gather(out: Tensor, slots: Tensor, rows: Tensor, more: Tensor | None = None) -> None:
    prepare_gather(slots, Like(rows.shape, rows.dtype))(out, rows, more)


def prepare_gather(slots: Tensor, rows: Like) -> Launch:
    count, own = slots.shape[0], rows.shape[0]
    size = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    if not (total := count * size):
        return do_nothing
    chunk = min(LINE, 1 << (size.bit_length() - 1))

    def launch_large(out: Tensor, rows: Tensor, more: Tensor | None = None) -> None:
        address, extra = out.data_ptr(), 0 if more is None else more.data_ptr()
        aligned = address | size | LINE
        stream = total >= _STREAM_BYTES and aligned % 16 == 0
        kernel = _variant(slots.dtype, aligned & -aligned if stream else chunk, stream)
        args = address, rows.data_ptr(), extra, size, slots.data_ptr(), own, _ZERO_ADDRESS
        run(kernel, 0, count, total // 4, None, args)

    if not is_small(total // 4):
        return launch_large
    kernel, index = _variant(slots.dtype, chunk, False), slots.data_ptr

    def launch(out: Tensor, rows: Tensor, more: Tensor | None = None) -> None:
        extra = 0 if more is None else more.data_ptr()
        kernel(0, count, out.data_ptr(), rows.data_ptr(), extra, size, index(), own, _ZERO_ADDRESS)

    return launch
