"""Layers that run on a DistGraph."""

from ._batch_norm import BatchNorm
from ._dropout import Dropout
from ._gat import GATConv
from ._gcn import GCNConv
from ._moe import MoE
from ._sage import SAGEConv
from ._sharded import ShardedParameter, clip_grad_norm_

__all__ = [
    "BatchNorm",
    "Dropout",
    "GATConv",
    "GCNConv",
    "MoE",
    "SAGEConv",
    "ShardedParameter",
    "clip_grad_norm_",
]
