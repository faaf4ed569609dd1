"""What is predicted: a class or a number. Each has its loss, its score and its plain guess."""

import math
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import gnnscatter as gs

from ._dataset import Nodes
from ._scaling import Scaling, fit_scaling

_FEW_CLASSES = 20
_MOST_SPARE_CLASSES = 1 << 16
_WHOLE = re.compile(r"-?(0|[1-9]\d*)")


class Classification:
    """`y` has each node's class. Building it is collective."""

    name, metric, guess = "classification", "accuracy", "the commonest class"
    scaling = None

    def __init__(self, y: Tensor, train: Tensor, names: Sequence[str] | None) -> None:
        if (y.double().nan_to_num().frac() != 0).any():
            raise ValueError(
                "classes must be names or whole numbers, but the labels have fractions; pass "
                "--task regression, or list the labels in --classes"
            )
        self.y = y.nan_to_num(-1).long()
        if (top := int(self.y.max())) > len(y) + _MOST_SPARE_CLASSES:
            raise ValueError(
                f"y must number the classes from 0, but has {top:,} for {len(y):,} nodes; number "
                "them without gaps, or pass --task regression"
            )
        self.width = len(names) if names else top + 1
        counts = gs.comm.all_reduce(torch.bincount(own(self.y[train]), minlength=self.width))
        if counts.count_nonzero() < 2:
            raise ValueError(
                "the training nodes must have two classes or more, but have one; note that in an "
                "array a negative class means no label, so number the classes from 0"
            )
        present = gs.comm.all_gather(own(self.y).unique()).unique()
        self._commonest, self.summary = int(counts.argmax()), f"{int((present >= 0).sum())} classes"

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(out, y)

    def score(self, out: Tensor | None, nodes: Tensor) -> float:
        """Of the model's result at these nodes, or with None of the plain guess."""
        right = self.y == (self._commonest if out is None else out.argmax(1))
        return right[nodes].double().mean().item()


class Regression:
    """The model predicts `y`, which is the target after `scaling`. Building it is collective."""

    name, metric, guess = "regression", "RMSE", "the mean"
    width = 1

    def __init__(self, values: Tensor, train: Tensor, scaling: Scaling | None) -> None:
        self._values = values.nan_to_num().unsqueeze(1)
        self.scaling = scaling or fit_scaling("columns", self._values, train)
        self.y = self.scaling.apply(self._values)
        low, high = values[train].min().item(), values[train].max().item()
        self.summary = f"a number to predict, from {low:g} to {high:g} in training"

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(out, y)

    def score(self, out: Tensor | None, nodes: Tensor) -> float:
        """The root of the mean squared error, in the target's own unit."""
        error = self.scaling.undo(torch.zeros_like(self.y) if out is None else out) - self._values
        return math.sqrt(error[nodes].square().mean().item())


Task = Classification | Regression


def own(rows: Tensor) -> Tensor:
    """This rank's part of a DistTensor."""
    return rows.local  # type: ignore[attr-defined]


def numbers_of(y: Tensor, names: Sequence[str] | None) -> Tensor | None:
    """Collective. The labels as float64, with NaN for none; or None if they are text."""
    if names:
        if not all(map(_WHOLE.fullmatch, names)):
            return None
        table = torch.tensor([math.nan, *map(float, names)], dtype=torch.float64, device=y.device)
        return table[y + 1]
    values = y.double()
    if values.isinf().any():
        raise ValueError("a label must be finite, but y has an infinite one; write NaN for none")
    if (values.nan_to_num().frac() != 0).any() or (values < -1).any():
        return values
    return values.masked_fill(values == -1, math.nan)


def targets_of(y: Tensor, values: Tensor, from_table: bool) -> Tensor:
    """Collective. `numbers_of` for a regression, in which an array's -1 may well be a value."""
    if y.is_floating_point():
        return y.double()
    if not from_table and values.isnan().any():
        raise ValueError(
            "in a regression, it is ambiguous whether the integer -1 in y is a value or marks a "
            "node without one; save y as floats, with NaN for no label"
        )
    return values


def choose_task(nodes: Nodes, y: Tensor, values: Tensor | None) -> str:
    """Collective. Text and a few whole numbers are classes. Many of them leave a choice."""
    if values is not None and (values.nan_to_num().frac() != 0).any():
        return Regression.name
    labels = y[y >= 0] if values is None else values[~values.isnan()]
    distinct = gs.comm.all_gather(own(labels).unique()).unique()
    count, labelled = len(distinct), len(labels)
    if values is None:
        assert nodes.label_names is not None
        figures = sum(bool(re.match(r"\W*\d", name)) for name in nodes.label_names)  # as "72 kg"
        if figures > _FEW_CLASSES or count > max(_FEW_CLASSES, labelled / 2):
            raise ValueError(
                f"it is ambiguous whether the labels are classes: {labelled:,} nodes have "
                f"{count:,}, such as {nodes.label_names[-1]!r}; write measurements as plain "
                "numbers, or pass --task classification"
            )
        return Classification.name
    low, high = int(distinct[0]), int(distinct[-1])
    numbered = low in (0, 1) and high < 1.25 * count + 1
    if nodes.feature_names is None:  # a dataset's arrays, which may have hundreds of classes
        clear = low >= 0 and (count <= _FEW_CLASSES or (numbered and count**2 <= 4 * labelled))
    else:
        clear = count <= _FEW_CLASSES
    if not clear or (count > labelled / 2 and not numbered):
        raise ValueError(
            f"it is ambiguous whether the labels are classes or measurements: {labelled:,} nodes "
            f"have {count:,} whole numbers from {low:,} to {high:,}; pass --task regression or "
            "--task classification"
        )
    return Classification.name
