"""Layers that run on a DistGraph. They use only the public API, as a user's layer would."""

from .._parallel import ShardedParameter, clip_grad_norm_
from ._batch_norm import BatchNorm
from ._dropout import Dropout
from ._gat import GATConv
from ._gat import attention_scores as attention_scores
from ._gat import loop_attributes as loop_attributes
from ._gcn import GCNConv
from ._gcn import propagate as propagate
from ._moe import MoE
from ._sage import SAGEConv
from ._transformer import TransformerConv

__all__ = [
    "BatchNorm",
    "Dropout",
    "GATConv",
    "GCNConv",
    "MoE",
    "SAGEConv",
    "ShardedParameter",
    "TransformerConv",
    "clip_grad_norm_",
]

for _kind in BatchNorm, Dropout, GATConv, GCNConv, MoE, SAGEConv, ShardedParameter, TransformerConv:
    _kind.__module__ = __name__  # the name that pickles give
