"""Distributed gather, scatter and graph convolution, for graphs too big for one device.

The public API is what this module and the subpackages that it names list in `__all__`.
"""

from . import comm, io, nn, ops, testing, transport
from ._checkpoint import load, save
from ._engine import Plan
from ._parallel import DataParallel, count_once, mean_loss
from ._pyg import parallelize
from .errors import CollectiveMismatch, GradientScaleWarning, RankFailure
from .graph import DistGraph
from .io import read_graph
from .launch import spawn
from .mesh import Mesh, current_mesh, init, profile, shutdown
from .ops import (
    dist_aggregate,
    dist_attention,
    dist_gather,
    dist_message,
    dist_scatter,
    dist_softmax,
)
from .partition import Partition
from .tensor import DistTensor

__version__ = "0.1.0"

__all__ = [
    "CollectiveMismatch",
    "DataParallel",
    "DistGraph",
    "DistTensor",
    "GradientScaleWarning",
    "Mesh",
    "Partition",
    "Plan",
    "RankFailure",
    "comm",
    "count_once",
    "current_mesh",
    "dist_aggregate",
    "dist_attention",
    "dist_gather",
    "dist_message",
    "dist_scatter",
    "dist_softmax",
    "init",
    "io",
    "load",
    "mean_loss",
    "nn",
    "ops",
    "parallelize",
    "profile",
    "read_graph",
    "save",
    "shutdown",
    "spawn",
    "testing",
    "transport",
]
