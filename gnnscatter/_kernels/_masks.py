"""Dropout's mask, as a hash of a row's key and a column. Every device gives the same mask.

The constants are SplitMix64's and those of Wellons's lowbias32, as signed integers. dropout.cu has
them too.
"""

from typing import NamedTuple

from torch import Tensor

COLUMN_STEP, FIRST, SECOND = -0x61C88647, 0x7FEB352D, -0x7B935975
# Arbitrary odd multipliers. Changing one changes the masks of a resumed run.
PER_SEED, PER_STEP = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


class KeyOrigin(NamedTuple):
    """A row's key is a hash of its id and `offset + seed * PER_SEED + step * PER_STEP`.

    `seed` and `step` are int64 scalars, on the rows' device or on the host.
    """

    ids: Tensor
    offset: int
    seed: Tensor | None = None
    step: Tensor | None = None


def threshold_and_scale(p: float) -> tuple[int, float]:
    """An element is kept if its hash, as an int32, reaches the threshold, and is then scaled."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0
