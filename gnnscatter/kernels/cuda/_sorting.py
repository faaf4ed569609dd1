"""The sorts that plans are built from, on torch's radix sort."""

import torch
from torch import Tensor

from .._interface import Csr, index_dtype


def group(keys: Tensor, count: int) -> Csr:
    ordered, positions = keys.sort(stable=True)
    ptr = torch.searchsorted(ordered, torch.arange(count + 1, dtype=keys.dtype, device=keys.device))
    left_out = int(ptr[0])
    return Csr(ptr - left_out, positions[left_out:].to(index_dtype(len(keys))))


def distinct(ids: Tensor) -> tuple[Tensor, Tensor]:
    found, places = torch.unique(ids, sorted=True, return_inverse=True)
    return found.long(), places
