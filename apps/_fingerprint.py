"""Checksums of a dataset that depend on neither the number of ranks nor the partition."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import gnnscatter as gs

from ._dataset import Nodes

_BLOCK = 1 << 18  # numbers
_MODULUS = 1 << 40  # small enough for an int64 to hold the sum over all ranks


def fingerprints(nodes: Nodes, masks: list[Tensor]) -> dict[str, int]:
    """Collective. A number for each part of the data, by that part's name."""
    edges: Any = nodes.edge_index
    numbers, ends = edges.node_ids.local, edges.local.T
    split: Any = masks[0].long() + 2 * masks[1].long() + 4 * masks[2].long()
    x: Any = nodes.x
    y: Any = nodes.y
    weight = [] if edges.edge_weight is None else [edges.edge_weight.local.float()]
    sums = {
        "edges": _sum_of_hashes(ends, *weight),
        "features": _sum_of_hashes(numbers, x.local),
        "labels": _sum_of_hashes(numbers, y.local),
        "splits": _sum_of_hashes(numbers, split.local),
    }
    totals = gs.comm.all_reduce(torch.tensor(list(sums.values()))) % _MODULUS
    return dict(zip(sums, totals.tolist(), strict=True))


def is_symmetric(nodes: Nodes) -> bool:
    """Collective. Whether each edge has a reverse. An edge's repeats all lie on one rank."""
    edges: Any = nodes.edge_index
    src, dst = edges.local.cpu().numpy().astype(np.uint64)
    count = np.uint64(len(nodes.x))
    pairs = np.unique(src * count + dst)
    excess = int(_mixed(pairs).sum()) - int(_mixed(pairs % count * count + pairs // count).sum())
    return int(gs.comm.all_reduce(torch.tensor(excess % _MODULUS))) % _MODULUS == 0


def _sum_of_hashes(*tensors: Tensor) -> int:
    """Over the rows that these tensors share. A sum does not depend on where each row lies."""
    width = sum(tensor.shape[1:].numel() for tensor in tensors)
    step, total = max(_BLOCK // width, 1), 0
    columns = _mixed(np.arange(1, width + 1, dtype=np.uint64))
    for start in range(0, len(tensors[0]), step):
        blocks = [tensor[start : start + step].cpu().double().numpy() for tensor in tensors]
        rows = np.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)
        bits = np.where(np.isnan(rows), np.inf, rows + 0.0).view(np.uint64)  # one NaN, one zero
        total += int(_mixed(_mixed(bits ^ columns).sum(1)).sum())
    return total % _MODULUS


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's last step, in which every bit of a number changes half of the result's."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
