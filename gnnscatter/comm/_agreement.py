"""Looking whether ranks hold the same values. The answer only ever decides whether to raise."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._backward import this_backward
from .._compat import current_backward, without_torch_function, without_transforms
from .._control import Group, header


class Outline(NamedTuple):
    """A few numbers that tell tensors apart."""

    elements: int = 0
    magnitude: float = 0.0
    weighted_sum: float = 0.0  # with weights that go by position
    not_finite: float = 0.0  # how many; the sums leave them out
    tolerance: float = 0.0

    def is_like(self, other: Outline) -> bool:
        """To rounding."""
        margin = max(self.tolerance, other.tolerance) * self.magnitude
        return (self.elements, self.not_finite) == (other.elements, other.not_finite) and not any(
            abs(a - b) > margin for a, b in zip(self[1:3], other[1:3], strict=True)
        )


def outline_of(value: Tensor | None) -> Outline:
    """Not collective. It waits for a GPU."""
    if value is None:
        return Outline()
    with without_torch_function(), without_transforms():
        flat = torch.func.debug_unwrap(value).detach().to_dense().reshape(-1)
        tolerance = min(64 * torch.finfo(flat.dtype).eps, 0.01)
        flat = (flat.real + flat.imag if flat.is_complex() else flat).double()
        weights = torch.arange(len(flat), device=flat.device).cos()
        finite = flat.nan_to_num(0, 0, 0)
        sums = finite.abs().sum(), (finite * weights).sum(), (finite != flat).sum().double()
        magnitude, weighted, not_finite = torch.stack(sums).tolist()
        return Outline(len(flat), magnitude, weighted, not_finite, tolerance)


def is_equal_on_ranks(
    group: Group, value: Tensor | None, within: int | None = None, op: str = "comparing a value"
) -> bool:
    """Collective. Whether it is, to rounding, in each run of `within` ranks. It waits for a GPU."""
    if (within := within or group.size) == 1:
        return True
    every = _outlines(group, value, op, 0)
    return all(every[rank - rank % within].is_like(each) for rank, each in enumerate(every))


def refuse_full_gradients(group: Group, grad: Tensor | None, origin: int) -> None:
    """Collective. For the backward of a plain result that all ranks hold, which sums their shares.

    If no whole loss has dealt out shares, and all ranks bring the same, each has brought all of it.
    """
    if group.size == 1 or current_backward() == -1 or this_backward().from_whole_loss:
        return
    every = _outlines(group, grad, "checking a gradient", origin)
    if every[0].magnitude > 0 and all(map(every[0].is_like, every)):
        raise ValueError(
            "a value that all ranks hold must count once, but each of them differentiates it in "
            "full; pass what is differentiated through gs.mean_loss, or through gs.count_once as "
            "in autograd.grad(gs.count_once(energy.sum()), pos); if that is each rank's own sum, "
            "take gs.comm.all_reduce of it first"
        )


def _outlines(group: Group, value: Tensor | None, op: str, origin: int) -> list[Outline]:
    mine = outline_of(value)
    group.check_collective(header(op, compared=True), origin)
    return [Outline(*each) for each in group.all_gather_json(mine)]
