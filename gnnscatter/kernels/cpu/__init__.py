"""The kernel interface on the CPU, in Numba."""

from ._edges import edge_dot, tied_sum
from ._gather import gather
from ._memory import empty
from ._reduce import reduce
from ._sorting import distinct, group

__all__ = ["distinct", "edge_dot", "empty", "gather", "group", "reduce", "tied_sum"]
