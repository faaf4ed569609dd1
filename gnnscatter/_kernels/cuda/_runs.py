"""Rows in the memory of several ranks, which one launch reads or writes."""

from typing import NamedTuple

import torch
from torch import Tensor

ROUNDING = {torch.float16: 1, torch.bfloat16: 2}  # as in reduce.cu


class Runs(NamedTuple):
    """Stands for a tensor of `shape`, whose rows lie in consecutive runs.

    `table` is on the device, with a `Run` of common.cuh for each: its first row, its address, and
    the ROUNDING of its type. A sender starts at row `shift`, and sends nothing if the device's word
    at the address `halted` is set.
    """

    table: Tensor
    shape: tuple[int, ...]
    shift: int = 0
    halted: int = 0
