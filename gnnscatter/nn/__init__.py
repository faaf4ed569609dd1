"""Layers that run on a DistGraph."""

from ._gcn import GCNConv

__all__ = ["GCNConv"]
