"""Graph files and checkpoints."""

from ._data import GraphData

__all__ = ["GraphData"]
