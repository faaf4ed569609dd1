"""Producing a stage's outbox, or any rows of it, wherever a transport wants them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels import ACCUMULATOR, Combine, Kernels, Launch, Like, Sparse
from ..transport import Outgoing, Writer, parts_of, rows_sent
from ._stages import Collect, Copy, Mixed, Stage


def outgoing_of(
    kernels: Kernels,
    stage: Stage | Collect,
    x: Like,
    combine: Combine,
    operands: Callable[[Any], tuple] | None = None,
    collected: Sparse | None = None,
) -> Outgoing | None:
    """None if no rank sends anything.

    Args:
        operands: picks the kernel's operands from what the exchange is given, if that is not `x`.
        collected: multiplies a second operand, of partial sums that join those of `stage.send`.
    """
    dtype, row_shape = x.dtype, x.shape[1:]
    if not stage.route.largest_inbox or 0 in row_shape:
        return None
    if isinstance(stage, Copy):
        prepare = functools.partial(_copier, kernels, stage, x)
    else:
        terms = [stage.send] if collected is None else [stage.send, collected]
        if isinstance(stage, Mixed):
            prepare = functools.partial(_mixer, kernels, stage, terms, x)
        else:
            prepare = functools.partial(_reducer, kernels, terms, x, combine)
            dtype = ACCUMULATOR[dtype]
    if operands is not None:
        prepare = functools.partial(_picking, prepare, operands)
    return Outgoing(dtype, row_shape, Writer(prepare))


def as_float32(halves: Tensor) -> Tensor:
    """Each pair of rows as one row."""
    return halves.view(-1).view(torch.float32).view(len(halves) // 2, *halves.shape[1:])


def _picking(prepare: Callable, operands: Callable[[Any], tuple], first: int, count: int) -> Launch:
    launch = prepare(first, count)
    return lambda out, given: launch(out, *operands(given))


def _copier(kernels: Kernels, stage: Copy, x: Like, first: int, count: int) -> Launch:
    whole = count == stage.route.outbox_rows
    return kernels.prepare_gather(stage.served if whole else stage.served[first : first + count], x)


def _reducer(
    kernels: Kernels, terms: list[Sparse], x: Like, combine: Combine, first: int, count: int
) -> Launch:
    out = Like((count, *x.shape[1:]), ACCUMULATOR[x.dtype])
    return kernels.prepare_reduce(out, terms, x, combine, first)


def _mixer(
    kernels: Kernels, stage: Mixed, terms: list[Sparse], x: Like, first: int, count: int
) -> Launch:
    """`first` and `count` are in rows of halves."""

    @functools.cache
    def reducer(begin: int, rows: int, wide: bool) -> Launch:
        out = Like((rows, *x.shape[1:]), torch.float32 if wide else x.dtype)
        return kernels.prepare_reduce(out, terms, x, "sum", begin)

    every_row, pieces = rows_sent(stage.route), []
    for part in parts_of(stage.route):
        size = part.rows * (1 + part.wide)
        low, high = max(part.place, first), min(part.place + size, first + count)
        if low < high:
            pieces.append((part, size, low, high))

    def write(out: Any, *rows: Tensor) -> None:
        if not isinstance(out, Tensor):  # all peers' inboxes, which know the type of each part
            return reducer(0, every_row, False)(out, *rows)
        for part, size, low, high in pieces:
            target = out[low - first : high - first]
            # A user's transport may cut the outbox anywhere, even through a float32 row.
            direct = (
                high - low == size and target.data_ptr() % 4 == target.storage_offset() % 2 == 0
            )
            made = target if direct else out.new_empty(size, *out.shape[1:])
            reducer(part.first, part.rows, part.wide)(
                as_float32(made) if part.wide else made, *rows
            )
            if not direct:
                target.copy_(made[low - part.place : high - part.place])

    return write
