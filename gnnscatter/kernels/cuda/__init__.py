"""The kernel interface on a GPU: the sources in cuda/, compiled on first use.

Importing this needs no CUDA package; launching does.
"""

from ._edges import edge_dot, tied_sum
from ._gather import gather
from ._launch import empty
from ._reduce import reduce
from ._sorting import distinct, group

__all__ = ["distinct", "edge_dot", "empty", "gather", "group", "reduce", "tied_sum"]
