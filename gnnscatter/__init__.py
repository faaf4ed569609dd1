"""Distributed gather, scatter and graph convolution, for graphs too big for one device.

The public API is what this module and the subpackages that it names list in `__all__`.
"""

from . import comm, io, nn, testing, transport
from .errors import CollectiveMismatch, RankFailure
from .graph import DistGraph
from .io._checkpoint import load, save
from .io._read import read_graph
from .launch import spawn
from .mesh import Mesh, init, profile, shutdown
from .nn._data_parallel import DataParallel
from .nn._loss import mean_loss
from .nn._pyg import parallelize
from .ops import dist_aggregate, dist_gather, dist_scatter
from .ops._softmax import dist_softmax
from .partition import Partition
from .plan import Plan
from .tensor import DistTensor

__all__ = [
    "CollectiveMismatch",
    "DataParallel",
    "DistGraph",
    "DistTensor",
    "Mesh",
    "Partition",
    "Plan",
    "RankFailure",
    "comm",
    "dist_aggregate",
    "dist_gather",
    "dist_scatter",
    "dist_softmax",
    "init",
    "io",
    "load",
    "mean_loss",
    "nn",
    "parallelize",
    "profile",
    "read_graph",
    "save",
    "shutdown",
    "spawn",
    "testing",
    "transport",
]
