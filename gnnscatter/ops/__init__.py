"""The differentiable operations, and the further parts that `gs.nn`'s layers are made of."""

from ._aggregate import dist_aggregate, source_rows
from ._attention import additive_attention, dist_attention
from ._batch_norm import batch_norm
from ._dropout import drop as drop
from ._dropout import drop_rows as drop_rows
from ._dropout import dropout
from ._dropout import random_seed as random_seed
from ._fixed_weights import UNWEIGHTED, FixedWeights
from ._formulas import at_once as at_once
from ._formulas import gather_rows as gather_rows
from ._formulas import is_reduced_in_tiles as is_reduced_in_tiles
from ._formulas import is_worth_a_formula as is_worth_a_formula
from ._formulas import reduce_rows as reduce_rows
from ._formulas import row_wise as row_wise
from ._formulas import unheard as unheard
from ._indexed import dist_gather, dist_scatter, dist_softmax
from ._linear import add_linear_, linear
from ._message import dist_message
from ._rows import accumulator, local_rows
from ._run_time import is_first_run, profiled, require
from ._run_time import recomputing as recomputing
from ._self_loops import self_loops, with_self_loops
from ._whole_graph import takes_dist_tensors

__all__ = [
    "UNWEIGHTED",
    "FixedWeights",
    "accumulator",
    "add_linear_",
    "additive_attention",
    "batch_norm",
    "dist_aggregate",
    "dist_attention",
    "dist_gather",
    "dist_message",
    "dist_scatter",
    "dist_softmax",
    "dropout",
    "is_first_run",
    "linear",
    "local_rows",
    "profiled",
    "require",
    "self_loops",
    "source_rows",
    "takes_dist_tensors",
    "with_self_loops",
]
