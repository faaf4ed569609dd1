"""Copying rows by index, whatever their type."""

from torch import Tensor

from ._compile import GATHER
from ._launch import BATCH, alignment, loaded, team_log

_BLOCK = 256


def gather(out: Tensor, slots: Tensor, rows: Tensor, more: Tensor | None = None) -> None:
    if not out.numel():
        return
    count = out.shape[0]
    size = out.nbytes // count
    word = alignment(size, out, rows, more)
    team = team_log(size // word)
    loaded(GATHER, out.device).launch(
        f"gather_{word}", -(-count // BATCH) << team, _BLOCK,
        out, count, size // word, team, slots, slots.itemsize, rows, rows.shape[0], more,
    )  # fmt: skip
