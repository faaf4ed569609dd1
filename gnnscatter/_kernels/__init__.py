"""Internal: the local kernels of each kind of device."""

import functools
import importlib

import torch

from ._interface import (
    ACCUMULATOR,
    Attention,
    Combine,
    Csr,
    Ends,
    Kernels,
    Launch,
    Like,
    Lookup,
    Sparse,
    Term,
    Ties,
    index_dtype,
    is_plain,
    plain,
    refuse_capture,
)
from ._masks import PER_STEP, KeyOrigin

__all__ = [
    "ACCUMULATOR",
    "PER_STEP",
    "Attention",
    "Combine",
    "Csr",
    "Ends",
    "Kernels",
    "KeyOrigin",
    "Launch",
    "Like",
    "Lookup",
    "Sparse",
    "Term",
    "Ties",
    "index_dtype",
    "is_plain",
    "kernels_for",
    "plain",
    "refuse_capture",
]


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    """Import on first use, so that a CPU job loads nothing of CUDA."""
    return importlib.import_module(f"{__name__}.{device.type}")
