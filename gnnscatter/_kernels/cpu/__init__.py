"""The kernel interface on the CPU, in Numba."""

from ._attention import attend, attend_backward
from ._dense import dense, outer_sum
from ._dropout import dropout
from ._edges import edge_dot, tied_sum
from ._gather import gather, prepare_gather
from ._launch import compiled
from ._llvm import load_acquire, pause, pointer, store_release
from ._memory import empty, prepare_empty, upload
from ._reduce import prepare_reduce, reduce
from ._sorting import distinct, find_remote, group
from ._tiles import add_rows, read_pairs

__all__ = [
    "add_rows",
    "attend",
    "attend_backward",
    "compiled",
    "dense",
    "distinct",
    "dropout",
    "edge_dot",
    "empty",
    "find_remote",
    "gather",
    "group",
    "load_acquire",
    "outer_sum",
    "pause",
    "pointer",
    "prepare_empty",
    "prepare_gather",
    "prepare_reduce",
    "read_pairs",
    "reduce",
    "store_release",
    "tied_sum",
    "upload",
]
