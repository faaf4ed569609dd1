"""Batch normalisation with the statistics of all ranks' rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._torchlib import Call, checking
from ..comm import all_reduce_op
from ..tensor import RowShardedTensor, raise_unsupported, run_on_whole, run_with_parameters, split
from ._formulas import row_wise
from ._rows import accumulator, local_rows
from ._run_time import is_first_run, profiled, require
from ._whole_graph import with_rule

_TOO_FEW = (
    "BatchNorm needs more than 1 value per channel to take statistics, but all ranks together "
    "have 1; use a larger batch, or call .eval()"
)


def _of_dist_tensors(function: Callable, given: dict[str, Any]) -> Tensor:
    module, x, axis = given["module"], given["x"], given.get("axis", "world")

    def on_whole(x: Tensor) -> Tensor:
        """A graph group's ranks all hold these rows."""
        return function(given | {"x": x, "axis": None if axis == "graph" else "data"})

    def on_rows(x: RowShardedTensor) -> Tensor:
        if x.axis == 1 and not x.order:
            raise_unsupported("rows as channels")
        if x.formula is not None and not module.training and module.running_mean is not None:
            state = (module.running_mean, module.running_var, module.weight, module.bias)
            return row_wise(F.batch_norm, (x, *state), {"eps": module.eps}, x.rows, x.axis)
        y = function(given | {"x": x.own.transpose(1, 2) if x.axis == 1 else x.own})
        y = split(y.transpose(1, 2) if x.axis == 1 else y, x.rows, x.axis)
        y.order = x.order
        return y

    if isinstance(x, RowShardedTensor):
        return run_with_parameters(module, on_rows, (x,))
    return run_with_parameters(module, on_whole, (x,), run_on_whole)


@with_rule(_of_dist_tensors)
@profiled("BatchNorm")
def batch_norm(
    module: nn.BatchNorm1d,
    x: Tensor,
    axis: str | None = "world",
    allow_single_element: bool = False,
) -> Tensor:
    """What `module(x)` would give and do, if `x` held the rows of all ranks of `axis`.

    Collective as `gs.nn.BatchNorm` is; with None for `axis`, each rank has a batch of its own. With
    `allow_single_element`, a batch of one row or none uses the running statistics, as in PyG.
    """
    with checking(axis or "graph"):
        rows = _checked(module, x)
    count = None
    if module.training or module.running_mean is None:
        count = _summed(torch.full((), rows.numel() // module.num_features, device="cpu"), axis)
    if count is None or (allow_single_element and count <= 1):
        state = (module.running_mean, module.running_var, module.weight, module.bias)
        return F.batch_norm(rows, *state, eps=module.eps)
    require(count != 1, _TOO_FEW)
    return _normalised(module, rows, count, axis)


def _summed(x: Tensor, axis: str | None) -> Tensor:
    return x if axis is None else all_reduce_op(Call("BatchNorm", axis), x, "sum")


def _checked(module: nn.BatchNorm1d, x: object) -> Tensor:
    rows = local_rows("x", x)[0]
    device = rows.device
    if rows.dim() not in (2, 3) or rows.shape[1] != module.num_features:
        raise ValueError(
            f"x must have BatchNorm's {module.num_features} channels in dimension 1 of at "
            f"most 3, but has the shape {list(rows.shape)}"
        )
    state = module.running_mean if module.weight is None else module.weight
    state = rows if state is None else state
    fits = rows.is_floating_point() and state.dtype in (rows.dtype, accumulator(rows.dtype))
    if not fits or state.device != device:
        raise TypeError(
            f"x must be floating point and like BatchNorm's state, {state.dtype} on "
            f"{state.device}, but is {rows.dtype} on {device}; convert one of them with .to()"
        )
    return rows


def _normalised(module: nn.BatchNorm1d, x: Tensor, count: Tensor, axis: str | None) -> Tensor:
    """Collective. The variance is taken round the mean, so a large mean costs no digits."""
    wide, others = x.to(accumulator(x.dtype)), (0, *range(2, x.dim()))
    divisor = count.clamp(min=1)
    mean = _summed(wide.sum(others, keepdim=True), axis) / divisor
    centred = wide - mean
    variance = _summed((centred * centred).sum(others, keepdim=True), axis) / divisor
    if module.training and module.track_running_stats:
        _track(module, mean.detach(), variance.detach(), count)
    scale = (variance + module.eps).rsqrt()
    if module.weight is not None:
        scale = scale * module.weight.view_as(scale)
    y = centred * scale
    return (y if module.bias is None else y.add_(module.bias.view_as(scale))).to(x.dtype)


def _track(module: Any, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    first: Any = True  # a layer that counts its batches itself repeats this, as in one process
    if module.num_batches_tracked is not None:
        if (first := is_first_run()) is False:
            return
        module.num_batches_tracked.add_(first)
    rate = module.momentum
    if rate is None:  # left on the device, so that the host does not wait for it
        rate = module.num_batches_tracked.to(module.running_mean.dtype).reciprocal()
    if isinstance(first, Tensor):  # compiled code cannot branch on these
        rate = (rate * (first & (count > 0)).to(mean.device, torch.float64)).to(module.running_mean)
    elif not count:
        return
    unbiased = variance * (count.double() / (count - 1))
    for running, batch in (module.running_mean, mean), (module.running_var, unbiased):
        running.lerp_(batch.view(-1).to(running.dtype), rate)
