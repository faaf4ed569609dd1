"""Layers that run on a DistGraph."""

from .._parallel import ShardedParameter, clip_grad_norm_
from ._batch_norm import BatchNorm
from ._batch_norm import batch_norm as batch_norm
from ._dropout import Dropout
from ._dropout import _draw as _draw
from ._dropout import drop as drop
from ._gat import GATConv
from ._gcn import GCNConv
from ._linear import linear as linear
from ._moe import MoE
from ._recompute import recomputing as recomputing
from ._sage import SAGEConv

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
