"""The kernel interface on a GPU: the sources in cuda/, compiled on first use.

Importing this needs no CUDA package; launching does.
"""

from ._compile import RMA
from ._dropout import dropout
from ._edges import edge_dot, tied_sum
from ._gather import gather
from ._launch import WARP, Module, bytes_at, current_stream, empty, upload
from ._reduce import reduce
from ._runs import ROUNDING, Runs
from ._sorting import distinct, find_remote, group

__all__ = [
    "RMA",
    "ROUNDING",
    "WARP",
    "Module",
    "Runs",
    "bytes_at",
    "current_stream",
    "distinct",
    "dropout",
    "edge_dot",
    "empty",
    "find_remote",
    "gather",
    "group",
    "reduce",
    "tied_sum",
    "upload",
]
