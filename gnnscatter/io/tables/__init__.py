"""From an edge table and a node table to numbered arrays, on disk, at any size."""

from ._graph import add_reverses, stored_graph

__all__ = ["add_reverses", "stored_graph"]
