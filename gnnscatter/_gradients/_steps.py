"""Refusing an optimizer's step that would move the copies of a parameter apart.

After a loss on plain rows, a gradient is whole only if something has summed it, and stays equal on
the ranks only if they all scale it alike.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import opaque
from .._control import Group, operation
from .._job import AT_INIT, current_job, has_job
from ..comm import Claim, check_claims, check_now, claim_equal
from ._sums import GradientSum, is_wrapped, parameters_below, sum_of

_OP = "optimizer.step"
_NOTED = "gnnscatter noted"
_SAMPLE = 64  # elements of each parameter and gradient
_SCALED_APART = (
    "the parameters that all ranks hold must stay equal, but they or their gradients differ beside "
    "a ShardedParameter, of which torch's clipping, GradScaler and L-BFGS see only this rank's "
    "rows; use gs.nn.clip_grad_norm_, bfloat16, and an optimizer that treats each entry alone"
)
_UNSUMMED = (
    "an optimizer needs summed gradients, but each rank has its own share for a parameter of the "
    "shape {}; wrap its module in gs.DataParallel and call backward, or if each rank has other "
    "rows of it, make it a gs.nn.ShardedParameter"
)


class _Loss(NamedTuple):
    """Stands for one rank-local loss, by its identity."""

    axis: str


_last_loss: _Loss | None = None
# The parameters whose gradients we do not sum. Each has the loss after which it was last checked.
_loose = WeakIdKeyDictionary()


def note_shares(value: Tensor, axis: str, inputs: Iterable[Tensor] = ()) -> None:
    """Not collective. For a rank-local loss or its entries, whose backward deals out shares.

    Compiled code has no history to search yet. So the loss is noted again as its backward begins.
    `inputs` are those of `autograd.grad`, which get shares even within a DataParallel.
    """
    global _last_loss
    if torch.compiler.is_compiling() or current_job().groups[axis].size == 1:
        return
    node: Any = value.grad_fn
    if node is not None:
        below = itertools.filterfalse(is_wrapped, parameters_below([node], _NOTED).values())
        for parameter in filter(_is_whole, [*below, *inputs]):
            _loose[parameter] = None
        node.metadata[_NOTED], _last_loss = True, _Loss(axis)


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
    """Collective, unless a DataParallel has summed all its gradients and none is sharded."""
    groups = optimizer.param_groups if has_job() else ()
    is_of_the_job, due = False, []  # one rank may well train a model of its own on the side
    for parameter in (p for group in groups for p in group["params"]):
        if (owner := sum_of(parameter)) is not None:
            if owner.is_unsummed and parameter.grad is not None:
                raise RuntimeError(
                    "an optimizer needs summed gradients, but each rank still has its own share; "
                    "make the last backward before a step outside no_sync()"
                )
            if owner.has_new_sharded_gradients:
                _check_scaled_alike(owner)
        if _last_loss is None:
            continue
        is_loose = parameter in _loose
        is_of_the_job |= is_loose or owner is not None
        # Any other may have got a share unseen, as within a reentrant checkpoint.
        if (is_loose or owner is None) and _loose.get(parameter) is not _last_loss:
            due.append(parameter)
    due = [p for p in due if _is_whole(p) and not hasattr(p.grad, "is_summed_gradient")]
    if due and is_of_the_job and _last_loss is not None:
        _check_summed(current_job().groups[_last_loss.axis], due)
        for parameter in due:
            _loose[parameter] = _last_loss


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
@torch.no_grad()
def _check_summed(group: Group, parameters: list[Tensor]) -> None:
    """Collective. It is due in every step, since shares may be equal at first, as zeros are."""
    claims = [
        Claim(_totals(p.grad), _UNSUMMED.format(list(p.shape)))
        for p in parameters
        if p.grad is not None
    ]
    check_now(group, _OP, claims)


def _totals(grad: Tensor) -> Tensor:
    """Sums that all entries go into. A sample could miss a large table's few used rows.

    One is weighted by position, since two ranks may have the same numbers in other rows.
    """
    values = grad.to_dense().flatten().to(torch.promote_types(grad.dtype, torch.float32))
    weights = torch.arange(len(values), dtype=torch.float32, device=values.device).cos_()
    return torch.stack([values.sum(), (values * weights).sum(), values.abs().sum()])


def _forget() -> None:
    global _last_loss
    _last_loss = None
    _loose.clear()


def _watch_steps(_: Group, cleanup: contextlib.ExitStack) -> None:
    cleanup.enter_context(register_optimizer_step_pre_hook(_before_step))
    cleanup.callback(_forget)


AT_INIT.append(_watch_steps)
