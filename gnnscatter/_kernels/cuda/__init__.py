"""The kernel interface on a GPU: the sources in cuda/, compiled on first use.

Importing this needs no CUDA package; launching does.
"""

from ._attention import attend, attend_backward
from ._compile import RMA, build_all, device_library, headers
from ._dropout import dropout
from ._edges import edge_dot, tied_sum
from ._gather import gather
from ._launch import WARP, Module, bytes_at, current_stream, empty, upload
from ._prepared import prepare_empty, prepare_gather, prepare_reduce
from ._reduce import reduce
from ._runs import ROUNDING, Runs
from ._sorting import distinct, find_remote, group
from ._tiles import add_rows, read_pairs

__all__ = [
    "RMA",
    "ROUNDING",
    "WARP",
    "Module",
    "Runs",
    "add_rows",
    "attend",
    "attend_backward",
    "build_all",
    "bytes_at",
    "current_stream",
    "device_library",
    "distinct",
    "dropout",
    "edge_dot",
    "empty",
    "find_remote",
    "gather",
    "group",
    "headers",
    "prepare_empty",
    "prepare_gather",
    "prepare_reduce",
    "read_pairs",
    "reduce",
    "tied_sum",
    "upload",
]
