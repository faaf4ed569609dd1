"""The differentiable operations, written once for all transports."""

from ._aggregate import aggregate_halo as aggregate_halo
from ._aggregate import checked_sources as checked_sources
from ._aggregate import dist_aggregate
from ._aggregate import in_degree as in_degree
from ._indexed import dist_gather, dist_scatter
from ._rows import Rows as Rows
from ._rows import per_row as per_row
from ._rows import rewrap as rewrap
from ._rows import rows_back as rows_back
from ._rows import rows_first as rows_first
from ._rows import unwrap as unwrap
from ._softmax import dist_softmax
from ._softmax import softmax as softmax

__all__ = ["dist_aggregate", "dist_gather", "dist_scatter", "dist_softmax"]
