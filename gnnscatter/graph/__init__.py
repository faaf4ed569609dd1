"""Graphs that are spread over a graph group."""

from ._graph import DistGraph

__all__ = ["DistGraph"]
