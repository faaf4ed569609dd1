"""A plain tensor that meets rows must be equal on all ranks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._compat import current_backward, transforms_active, without_torch_function
from .._level import level
from ..comm import claim_equal


def must_be_equal(x: Tensor) -> bool:
    """In a backward, and in a call on plain rows, a plain tensor may be a rank's own."""
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        return False
    call = level.call
    if current_backward() != -1 or (call is not None and (call.is_rank_local or call.gives_shares)):
        return False
    with without_torch_function():
        # A parameter that learns is compared in its first backward.
        if type(x) is nn.Parameter and x.requires_grad and torch.is_grad_enabled():
            return False
        return x.layout is torch.strided and not (x.is_meta or transforms_active())


def claim_operand(x: Tensor, where: str, elements: int = 1024) -> None:
    """Collective over the graph group. For one that `must_be_equal`."""
    problem = (
        "a plain tensor that meets a DistTensor must be equal on all ranks, but the one of the "
        f"shape {list(x.shape)} in {where} differs between them; draw it from the same seed on all "
        "ranks, or pass each rank's own rows as gs.DistTensor(rows, partition)"
    )
    claim_equal(x, problem, elements)
