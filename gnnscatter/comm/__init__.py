"""Collectives for custom layers, on either axis of the mesh."""

from ._collectives import all_reduce

__all__ = ["all_reduce"]
