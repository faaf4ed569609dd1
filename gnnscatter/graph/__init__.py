"""Graphs that are spread over a graph group."""

from ._graph import DistGraph
from ._graph import checked_graph as checked_graph
from ._partitioners import NAMES as NAMES
from ._partitioners import Nodes as Nodes
from ._partitioners import checksum as checksum
from ._partitioners import has_two_sides as has_two_sides
from ._partitioners import owners_alone as owners_alone
from ._partitioners import renumber as renumber

__all__ = ["DistGraph"]
