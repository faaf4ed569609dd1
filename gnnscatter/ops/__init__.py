"""The differentiable operations, written once for all transports."""

from ._aggregate import dist_aggregate
from ._indexed import dist_gather, dist_scatter

__all__ = ["dist_aggregate", "dist_gather", "dist_scatter"]
