"""Distributed gather, scatter and graph convolution, for graphs too big for one device.

The public API is what this module and its `nn`, `comm` and `testing` list in `__all__`.
"""

from . import comm, nn, testing
from .errors import CollectiveMismatch, RankFailure
from .graph import DistGraph
from .launch import spawn
from .mesh import Mesh, init, profile, shutdown
from .nn._data_parallel import DataParallel
from .nn._loss import mean_loss
from .ops import dist_aggregate, dist_gather, dist_scatter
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
    "init",
    "mean_loss",
    "nn",
    "profile",
    "shutdown",
    "spawn",
    "testing",
]
