"""From an edge table and a node table to numbered arrays, on disk, at any size."""

from ._graph import stored_graph

__all__ = ["stored_graph"]
