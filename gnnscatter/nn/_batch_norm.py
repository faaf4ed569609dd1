"""Batch normalisation with the statistics of all ranks' rows."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import comm, ops
from ..comm import all_reduce
from ..tensor import DistTensor
from ._inputs import Rows, check_one_of

_TOO_FEW = (
    "BatchNorm needs more than 1 value per channel to take statistics, but all ranks together "
    "have 1; use a larger batch, or call .eval()"
)


class BatchNorm(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with the statistics that one process would have on all rows.

    A call that takes statistics is collective over `axis`; one that uses the running ones is not.
    Ranks may hold different numbers of rows, or none. Other arguments and the state_dict are
    torch's.

    Args:
        axis: whose rows form the batch. "world" is everything; "graph" keeps replicas apart;
            "data" is for rows that all ranks of a graph group hold alike, as after a pooling.

    Example:
        >>> y = gs.nn.BatchNorm(64)(x)
    """

    def __init__(self, num_features: int, *args: Any, axis: str = "world", **options: Any) -> None:
        check_one_of("axis", axis, ("world", "graph", "data"))
        super().__init__(num_features, *args, **options)
        self.axis = axis

    def forward(self, x: Rows) -> Rows:  # type: ignore[override]
        """`x` is `[rows, C]` or `[rows, C, L]`, or a DistTensor of `[B, rows, C]`."""
        return batch_norm(self, x, self.axis)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, axis={self.axis!r}"


@ops.profiled("BatchNorm")
def batch_norm(
    module: nn.BatchNorm1d, x: Rows, axis: str = "world", allow_single_element: bool = False
) -> Rows:
    """What `module(x)` would give and do, if `x` held the rows of all ranks of `axis`.

    Collective as `BatchNorm` is. With `allow_single_element`, a batch of one row or none uses the
    running statistics, as in PyG.
    """
    with comm.checking(axis):
        rows = _checked(module, x)
    count = None
    if module.training or module.running_mean is None:
        count = all_reduce(torch.full((), rows.numel() // module.num_features, device="cpu"), axis)
    if count is None or (allow_single_element and count <= 1):
        state = (module.running_mean, module.running_var, module.weight, module.bias)
        y = F.batch_norm(rows, *state, eps=module.eps)
    else:
        ops.require(count != 1, _TOO_FEW)
        y = _normalised(module, rows, count, axis)
    if isinstance(x, DistTensor):
        return DistTensor(y.transpose(1, 2) if x.dim == 1 else y, x.partition, x.dim)
    return y


def _checked(module: nn.BatchNorm1d, x: object) -> Tensor:
    """This rank's rows, with the channels in dimension 1."""
    rows, dim = ops.local_rows("x", x)
    device = rows.device
    channels = 2 if dim == 1 else 1
    if rows.dim() not in (channels + 1, 3) or rows.shape[channels] != module.num_features:
        raise ValueError(
            f"x must have BatchNorm's {module.num_features} channels in dimension {channels} of at "
            f"most 3, but has the shape {list(rows.shape)}"
        )
    state = module.running_mean if module.weight is None else module.weight
    state = rows if state is None else state
    fits = rows.is_floating_point() and state.dtype in (rows.dtype, ops.accumulator(rows.dtype))
    if not fits or state.device != device:
        raise TypeError(
            f"x must be floating point and like BatchNorm's state, {state.dtype} on "
            f"{state.device}, but is {rows.dtype} on {device}; convert one of them with .to()"
        )
    return rows.transpose(1, 2) if dim == 1 else rows


def _normalised(module: nn.BatchNorm1d, x: Tensor, count: Tensor, axis: str) -> Tensor:
    """Collective. The variance is taken round the mean, so a large mean costs no digits."""
    wide, others = x.to(ops.accumulator(x.dtype)), (0, *range(2, x.dim()))
    divisor = count.clamp(min=1)
    mean = all_reduce(wide.sum(others, keepdim=True), axis) / divisor
    centred = wide - mean
    variance = all_reduce((centred * centred).sum(others, keepdim=True), axis) / divisor
    if module.training and module.track_running_stats:
        _track(module, mean.detach(), variance.detach(), count)
    scale = (variance + module.eps).rsqrt()
    if module.weight is not None:
        scale = scale * module.weight.view_as(scale)
    y = centred * scale
    return (y if module.bias is None else y.add_(module.bias.view_as(scale))).to(x.dtype)


def _track(module: Any, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    if (first := ops.is_first_run()) is False:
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
