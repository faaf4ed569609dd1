"""Copying rows by index, whatever their type."""

import math

from torch import Tensor

from ._compile import GATHER
from ._launch import BATCH, Arguments, alignment, loaded, sending_threads, team_log
from ._runs import Runs

_BLOCK = 256


def gather(
    out: Tensor | Runs, slots: Tensor, rows: Tensor | Runs, more: Tensor | None = None
) -> None:
    """One side may be other ranks' memory. Then there is no `more`, and no -1 is sent."""
    operands: Arguments
    if isinstance(out, Runs):
        assert isinstance(rows, Tensor)
        kernel, like = "send", rows
        operands = (out.table, out.table.shape[0], out.shift, out.halted, rows)
    elif isinstance(rows, Runs):
        kernel, like, operands = "fetch", out, (out, rows.table, rows.table.shape[0])
    else:
        kernel, like, operands = "gather", out, (out, rows, rows.shape[0], more)
    count, size = out.shape[0], math.prod(out.shape[1:]) * like.itemsize
    if not count * size:
        return
    word = alignment(size, out, rows, more)
    team = team_log(size // word)
    threads = -(-count // BATCH) << team
    if kernel == "send":
        threads = min(threads, sending_threads(like.device))
    loaded(GATHER, like.device).launch(
        f"{kernel}_{word}", threads, _BLOCK,
        count, size // word, team, slots, slots.itemsize, *operands,
    )  # fmt: skip
