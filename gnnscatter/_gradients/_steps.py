"""Refusing an optimizer's step that would move the copies of a parameter apart.

After a loss on plain rows, a gradient is whole only if something has summed it, and stays equal on
the ranks only if they all scale it alike.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._backward import AT_END, Backward
from .._control import Group, header, operation
from .._job import AT_INIT, current_job, has_job
from ..comm import Outline, check_claims, claim_equal, outline_of
from ._sums import GradientSum, sum_of

_OP = "optimizer.step"
_SAMPLE = 64  # elements of each parameter and gradient
_SCALED_APART = (
    "the parameters that all ranks hold must stay equal, but they or their gradients differ beside "
    "a ShardedParameter, of which torch's clipping, GradScaler and L-BFGS see only this rank's "
    "rows; use gs.nn.clip_grad_norm_, bfloat16, and an optimizer that treats each entry alone"
)


class _Steps:
    """Of one job."""

    def __init__(self) -> None:
        self._hook: Any = None
        self._holders: Group | None = None  # of the shares, if the last backward has dealt any
        self._compared = WeakIdKeyDictionary()

    def after_backward(self, backward: Backward) -> None:
        if not has_job() or not backward.from_whole_loss:
            return
        job = current_job()
        holders = job.world if backward.loss_axes - {"graph"} else job.graph
        self._holders = holders if backward.shares and holders.size > 1 else None
        if self._hook is None and job.world.size > 1:
            self._hook = job.cleanup.enter_context(register_optimizer_step_pre_hook(self.check))

    def check(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Collective in the two cases below."""
        if torch.compiler.is_compiling() or not has_job():
            return
        loose: list[Tensor] = []
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if (owner := sum_of(parameter)) is not None:
                if owner.has_new_sharded_gradients:
                    _check_scaled_alike(owner)
            elif self._holders and _is_whole(parameter) and parameter not in self._compared:
                loose.append(parameter)
        if self._holders and loose:
            self._compared.update(dict.fromkeys(_check_summed(self._holders, loose)))


def _is_whole(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.requires_grad


@operation(_OP)
@torch.no_grad()
def _check_scaled_alike(owner: GradientSum) -> None:
    """Collective over the graph group."""
    owner.has_new_sharded_gradients = False
    whole = list(filter(_is_whole, owner.parameters))
    for tensors in whole, [p.grad for p in whole if p.grad is not None and not p.grad.is_sparse]:
        if heads := [t.flatten()[:_SAMPLE].to(owner.job.device) for t in tensors]:
            claim_equal(torch.cat(heads), _SCALED_APART, _SAMPLE * len(heads))
    check_claims()


@operation(_OP)
def _check_summed(group: Group, parameters: list[Tensor]) -> list[Tensor]:
    """Collective. Returns those that have had a gradient, and need not be looked at again.

    One whose values differ between the ranks is each rank's own, and so is its gradient.
    """
    mine = [None if p.grad is None else [outline_of(p), outline_of(p.grad)] for p in parameters]
    group.check_collective(header(_OP, without_data_parallel=True))
    seen = []
    for parameter, *found in zip(parameters, *group.all_gather_json(mine), strict=False):
        if known := [[Outline(*each) for each in pair] for pair in found if pair]:
            are_equal = [all(map(first.is_like, rest)) for first, *rest in zip(*known, strict=True)]
            if are_equal == [True, False]:
                error: Any = ValueError(
                    "an optimizer needs summed gradients, but each rank has its own share for a "
                    f"parameter of the shape {list(parameter.shape)}; wrap its module in "
                    "gs.DataParallel, or if it holds this rank's rows, make it a "
                    "gs.nn.ShardedParameter"
                )
                error.is_on_all_ranks = True
                raise error
            seen.append(parameter)
    return seen


def _watch_steps(_: Group, cleanup: contextlib.ExitStack) -> None:
    AT_END.append(note := _Steps().after_backward)
    cleanup.callback(AT_END.remove, note)


AT_INIT.append(_watch_steps)
