"""The differentiable operations, written once for all transports."""

from ._aggregate import dist_aggregate
from ._indexed import dist_gather, dist_scatter
from ._softmax import dist_softmax

__all__ = ["dist_aggregate", "dist_gather", "dist_scatter", "dist_softmax"]
