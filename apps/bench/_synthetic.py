"""Graphs and features as pure functions of a position, so any rank can make any share of them."""

import math
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KINDS = ("uniform", "rmat", "grid")
_CHUNK = 1 << 15
_RMAT = [int(share * 2**16) for share in (0.57, 0.76, 0.95)]  # Graph500's quadrants, cumulative


def _hash(counters: NDArray, seed: int, stream: int) -> NDArray:
    """SplitMix64."""
    z = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z += np.uint64(hash((seed, stream)) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(factor)
    return z ^ (z >> np.uint64(31))


def integers(ids: Tensor, bound: int, seed: int, stream: int) -> Tensor:
    drawn = _hash(ids.cpu().numpy(), seed, stream) % np.uint64(bound)
    return torch.from_numpy(drawn.astype(np.int64)).to(ids.device)


def features(ids: Tensor, samples: range, width: int, seed: int, dtype: torch.dtype) -> Tensor:
    """`[samples, ids, width]`, in multiples of 1/64 from -2 to 2: exact in any dtype."""
    words, numbers = -(-width // 8), ids.cpu().numpy()
    out = torch.empty(len(samples), len(ids), width, dtype=dtype, device=ids.device)
    for (i, sample), at in product(enumerate(samples), range(0, len(ids), _CHUNK)):
        counters = numbers[at : at + _CHUNK, None] * words + np.arange(words)
        drawn = _hash(counters, seed, 1000 + sample).view(np.int8)[:, :width]
        out[i, at : at + _CHUNK] = torch.from_numpy(drawn) / 64
    return out


def edges(kind: str, nodes: int, total: int, share: range, seed: int) -> Tensor:
    """The edges numbered `share` of a directed graph with `total` edges."""
    out = np.empty((2, len(share)), np.int64)
    for at in range(0, len(share), _CHUNK):
        ids = np.arange(share.start + at, min(share.start + at + _CHUNK, share.stop))
        if kind == "grid":
            out[:, at : at + _CHUNK] = _grid(ids, nodes, total)
        elif kind == "rmat":
            out[:, at : at + _CHUNK] = _rmat(ids, nodes, seed)
        else:
            out[:, at : at + _CHUNK] = [_hash(ids, seed, end) % np.uint64(nodes) for end in (0, 1)]
    return torch.from_numpy(out)


def _grid(ids: NDArray, nodes: int, total: int) -> list[NDArray]:
    """A square mesh that wraps round; each node hears from its nearest neighbours."""
    degree, side = -(-total // nodes), math.isqrt(nodes)
    reach = range(-math.isqrt(degree) - 1, math.isqrt(degree) + 2)
    nearest = sorted(product(reach, reach), key=lambda step: math.hypot(*step))[1:]
    steps = np.array([down * side + right for down, right in nearest])
    return [(ids // degree + steps[ids % degree]) % nodes, ids // degree]


def _rmat(ids: NDArray, nodes: int, seed: int) -> NDArray:
    """A power-law graph: each bit of the two ends picks a quadrant of the adjacency matrix."""
    bits = max((nodes - 1).bit_length(), 2)
    ends = np.zeros((2, len(ids)), np.uint64)
    for level in range(bits):
        if level % 4 == 0:
            draws = _hash(ids, seed, 100 + level).view(np.uint16).reshape(-1, 4)
        past = [draws[:, level % 4] >= bound for bound in _RMAT]
        ends <<= np.uint64(1)
        ends |= np.stack([past[1], past[0] ^ past[1] ^ past[2]])
    for factor in (0x9E3779B1, 0x85EBCA6B):  # one-to-one, and spreads the hubs over the id range
        ends = (ends * np.uint64(factor) + np.uint64(1)) % np.uint64(1 << bits)
        ends ^= ends >> np.uint64(bits // 2)
    return ends % np.uint64(nodes)
