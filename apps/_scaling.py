"""Scaling the features: counts by row, and measurements by column."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

KINDS = {
    "rows": "as counts: each node's add up to 1",
    "columns": "as measurements: each column has mean 0 and deviation 1 on the training nodes",
    "none": "not at all",
}
_FEWEST_COUNTS = 100
_FEWEST_WORDS = 5  # of a node, on average
_WIDEST_SPREAD = 10


class Scaling(NamedTuple):
    """One of `KINDS`. For "columns", each column's `mean` and `deviation`."""

    kind: str
    mean: list[float] | None = None
    deviation: list[float] | None = None

    def apply(self, x: Tensor) -> Tensor:
        if self.kind != "columns":
            return F.normalize(x.float(), p=1, dim=1) if self.kind == "rows" else x.float()
        mean, deviation = self._tensors(x.device)
        return ((x - mean) / deviation).float()

    def undo(self, x: Tensor) -> Tensor:
        """For "columns"."""
        mean, deviation = self._tensors(x.device)
        return x * deviation + mean

    def _tensors(self, device: torch.device) -> Tensor:
        return torch.tensor([self.mean, self.deviation], dtype=torch.float64, device=device)


def fit_scaling(kind: str, x: Tensor, train: Tensor) -> Scaling:
    """Collective. `kind` may be "auto", and `train` is a mask of the rows."""
    if kind == "auto":
        kind = "rows" if _are_counts(x) else "columns"
    if kind != "columns":
        return Scaling(kind)
    mean, deviation = _moments(x[train])
    if not deviation.all():  # such a column may still vary among the other nodes
        deviation = torch.where(deviation > 0, deviation, _moments(x)[1])
    return Scaling(kind, mean.tolist(), torch.where(deviation > 0, deviation, 1).tolist())


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation. A deviation that is only rounding becomes 0."""
    mean = (x := x.double()).mean(0)
    deviation = (x - mean).square().mean(0).sqrt()
    return mean, deviation * (deviation > 1e-12 * mean.abs())


def _are_counts(x: Tensor) -> bool:
    """Whether `x` is like a bag of words: many columns of one scale, mostly zeros, none negative.

    Dividing by a row's sum erases what other columns say, so all doubtful cases are measurements.
    """
    nodes, width = int(x.size(0)), x.shape[1]
    if width < _FEWEST_COUNTS or (x < 0).any():
        return False
    filled, sums = torch.tensor((x != 0).sum(0).tolist()), torch.tensor(x.float().sum(0).tolist())
    if not _FEWEST_WORDS * nodes <= filled.sum() < nodes * width / 5:
        return False
    if (x > 1).any() and (x.frac() != 0).any():  # neither counts nor shares, such as tf-idf
        return False
    typical = (sums / filled)[filled > 0]
    measured = (filled > 0.9 * nodes) & (sums != filled)  # nearly every node has it, and not as 1
    measured |= (filled > nodes / 2) & (sums > filled)
    return bool(typical.max() <= _WIDEST_SPREAD * typical.median() and not measured.any())
