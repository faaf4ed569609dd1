"""The forms in which users pass rows, and the one form in which operators take them."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from .._checks import check_dim, check_tensor
from .._kernels import ACCUMULATOR
from ..partition import Partition
from ..tensor import DistTensor

Rows = TypeVar("Rows", Tensor, DistTensor)
REDUCTIONS = ("sum", "mean", "max", "min")
_NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def unwrap(name: str, rows: object, dim: int, device: torch.device) -> tuple[Tensor, int]:
    """This rank's tensor, and its row dimension counted from the front."""
    if isinstance(rows, DistTensor):
        if dim != 0 and check_dim(name, rows.local, dim) != rows.dim:
            raise ValueError(f"{name} is partitioned along {rows.dim}, but dim is {dim}; omit dim")
        return unwrap(name, rows.local, rows.dim, device)
    tensor = check_tensor(name, rows, device)
    if tensor.dtype not in ACCUMULATOR and tensor.dtype not in _NARROW_INTEGERS:
        raise TypeError(
            f"{name} must hold float64, float32, bfloat16, float16 or integers, but holds "
            f"{tensor.dtype}; convert it"
        )
    return tensor, check_dim(name, tensor, dim)


def rewrap(like: object, result: Tensor, partition: Partition, dim: int) -> Any:
    return DistTensor(result, partition, dim) if isinstance(like, DistTensor) else result


def rows_first(x: Tensor, dim: int, samples: int | None = None) -> Tensor:
    """With an index per sample, the batch joins the rows. Otherwise it joins their width."""
    if samples is not None:
        return x.flatten(0, 1)
    return x.movedim(dim, 0) if dim else x


def rows_back(y: Tensor, dim: int, samples: int | None = None, rows: int = 0) -> Tensor:
    if samples is not None:
        return y.unflatten(0, (samples, rows))
    return y.movedim(0, dim).contiguous() if dim else y


def summable(x: Tensor) -> Tensor:
    return x if x.dtype in ACCUMULATOR else x.long()


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """`values`, one per row, shaped to broadcast over `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))
