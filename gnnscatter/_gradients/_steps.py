"""Refusing an optimizer's step that would move the copies of a parameter apart.

After a loss on plain rows, a gradient is whole only if something has summed it, and stays equal on
the ranks only if they all scale it alike.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import opaque
from .._control import Group, header, operation
from .._job import AT_INIT, current_job, has_job
from ..comm import Outline, check_claims, claim_equal, outline_of
from ._sums import GradientSum, is_wrapped, parameters_below, sum_of

_OP = "optimizer.step"
_NOTED = "gnnscatter noted"
_SAMPLE = 64  # elements of each parameter and gradient
_SCALED_APART = (
    "the parameters that all ranks hold must stay equal, but they or their gradients differ beside "
    "a ShardedParameter, of which torch's clipping, GradScaler and L-BFGS see only this rank's "
    "rows; use gs.nn.clip_grad_norm_, bfloat16, and an optimizer that treats each entry alone"
)
# For each parameter that no DataParallel has: the axis over which it has got shares, or None once
# an optimizer has found them summed.
_loose = WeakIdKeyDictionary()


def note_shares(value: Tensor, axis: str) -> None:
    """Not collective. For a rank-local loss or its entries, whose backward deals out shares.

    Compiled code has no history to search yet. So the loss is noted again as its backward begins.
    """
    if torch.compiler.is_compiling() or current_job().groups[axis].size == 1:
        return
    node: Any = value.grad_fn
    if node is not None:
        for parameter in parameters_below([node], _NOTED).values():
            if not is_wrapped(parameter) and _is_whole(parameter):
                _loose.setdefault(parameter, axis)
        node.metadata[_NOTED] = True


@opaque
def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    """With a closure, the gradients are there only when that has run."""

    def checked(closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            _check(optimizer)
            return loss

        return run

    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": checked(kwargs["closure"])}
    if len(args) == 2 and callable(args[1]):
        return (args[0], checked(args[1])), kwargs
    _check(optimizer)
    return None


@opaque
def _check(optimizer: Optimizer) -> None:
    """Collective, if the optimizer has parameters of either kind."""
    by_axis: dict[str, list[Tensor]] = {}
    groups = optimizer.param_groups if has_job() else ()
    for parameter in (p for group in groups for p in group["params"]):
        if (owner := sum_of(parameter)) is not None:
            if owner.is_unsummed and parameter.grad is not None:
                raise RuntimeError(
                    "an optimizer needs summed gradients, but each rank still has its own share; "
                    "make the last backward before a step outside no_sync()"
                )
            if owner.has_new_sharded_gradients:
                _check_scaled_alike(owner)
        elif axis := _loose.get(parameter):
            by_axis.setdefault(axis, []).append(parameter)
    for axis, parameters in by_axis.items():
        _check_summed(current_job().groups[axis], parameters)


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
def _check_summed(group: Group, parameters: list[Tensor]) -> None:
    """Collective. One whose values differ between the ranks is each rank's own."""
    mine = [None if p.grad is None else [outline_of(p), outline_of(p.grad)] for p in parameters]
    group.check_collective(header(_OP, without_data_parallel=True))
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
            _loose[parameter] = None
        else:
            del _loose[parameter]  # it has had no gradient yet


def _watch_steps(_: Group, cleanup: contextlib.ExitStack) -> None:
    cleanup.enter_context(register_optimizer_step_pre_hook(_before_step))
    cleanup.callback(_loose.clear)


AT_INIT.append(_watch_steps)
