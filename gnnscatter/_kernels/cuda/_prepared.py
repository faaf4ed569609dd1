"""Kernels bound to a plan's tensors.

The rest of a launch is worked out each time: it depends on the alignment of the rows, on the
stream, and on whether the device has counted a pattern's long rows yet.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._interface import Combine, Launch, Like, Sparse, Term
from ._gather import gather
from ._reduce import reduce
from ._runs import Runs


def prepare_empty(like: Like, device: torch.device) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, *like.shape, dtype=like.dtype, device=device)


def prepare_gather(slots: Tensor, rows: Like) -> Launch:
    def launch(out: Tensor | Runs, rows: Tensor, more: Tensor | None = None) -> None:
        gather(out, slots, rows, more)

    return launch


def prepare_reduce(
    out: Like, matrices: Sequence[Sparse], rows: Like, combine: Combine = "sum", first: int = 0
) -> Launch:
    def launch(
        out: Tensor | Runs,
        rows: Tensor,
        more: Tensor | None = None,
        start: Tensor | None = None,
        divisor: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        terms = [Term(*matrices[0], rows)]
        if more is not None:
            terms.append(Term(*matrices[1], more))
        reduce(out, terms, combine, first=first, start=start, divisor=divisor, bias=bias)

    return launch
