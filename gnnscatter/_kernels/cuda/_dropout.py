"""Dropout in one launch, with the keys of the rows made on the way."""

import math
import struct

import torch
from torch import Tensor

from .._masks import PER_SEED, PER_STEP, KeyOrigin, threshold_and_scale
from ._compile import DROPOUT
from ._launch import loaded
from ._segments import packing

_BLOCK = 256


def dropout(out: Tensor, x: Tensor, p: float, keys: Tensor, origin: KeyOrigin | None) -> None:
    if not x.numel():
        return
    ids, offset, seed, step = origin or (None, 0, None, None)
    if origin and (step is None or step.is_cpu) and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "in a CUDA graph, dropout must count its steps on the GPU, but this one counts on the "
            "host and would repeat its mask; use a gs.nn.Dropout, moved with .to(mesh.device)"
        )
    if seed is not None and seed.is_cpu:  # the layer was not moved, since it has no parameters
        offset, seed = offset + int(seed) * PER_SEED, None
    if step is not None and step.is_cpu:
        offset, step = offset + int(step) * PER_STEP, None
    width, (threshold, scale) = math.prod(x.shape[1:]), threshold_and_scale(p)
    suffix, columns = packing(width, x, out)
    words = struct.unpack("qq", struct.pack("Qd", offset % 2**64, scale))
    loaded(DROPOUT, x.device).launch(
        f"dropout_{str(x.dtype).removeprefix('torch.')}_{suffix}", x.numel() // columns, _BLOCK,
        out, x, x.shape[0], width, keys, ids, 0 if ids is None else ids.itemsize, words[0], seed,
        step, threshold, words[1],
    )  # fmt: skip
