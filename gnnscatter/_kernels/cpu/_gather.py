"""Copying rows by index, whatever their type."""

import functools

import torch
from torch import Tensor

from ._launch import Call, Kernel, compiled, run, type_name
from ._llvm import LINE, copy_chunk, fence, pointer, prefetch

_STREAM_BYTES = 1 << 23
_LINES_AHEAD = 64
_ZEROS = torch.zeros(LINE, dtype=torch.uint8, device="cpu")
_ZERO_ADDRESS = _ZEROS.data_ptr()


@functools.cache
def _variant(index_dtype: torch.dtype, chunk: int, stream: bool) -> Kernel:
    index = type_name(index_dtype)

    def gather(
        begin: int, end: int, out: int, rows: int, size: int,
        slots: int, count: int, more: int, zeros: int,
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
    if out.nbytes:
        run(*prepare_gather(out, slots, rows, more))


def prepare_gather(out: Tensor, slots: Tensor, rows: Tensor, more: Tensor | None = None) -> Call:
    total, count, address = out.nbytes, out.shape[0], out.data_ptr()
    size = total // count
    stream = total >= _STREAM_BYTES and (address | size) % 16 == 0
    aligned = address | size | LINE
    chunk = aligned & -aligned if stream else min(LINE, 1 << (size.bit_length() - 1))
    extra = 0 if more is None else more.data_ptr()
    args = (address, rows.data_ptr(), size, slots.data_ptr(), rows.shape[0], extra, _ZERO_ADDRESS)
    return Call(_variant(slots.dtype, chunk, stream), 0, count, total // 4, None, args)
