"""Communication for custom layers, along an axis of the mesh: "graph", "data" or "world".

Ranks are numbered within the axis. Results are new tensors. With `async_op=True` a call returns a
`Handle`, whose `wait()` gives the result; keep the input as it is until then.
"""

from .._torchlib import checking
from ._agreement import is_equal_on_ranks as is_equal_on_ranks
from ._agreement import refuse_full_gradients as refuse_full_gradients
from ._claims import CLAIMS as CLAIMS
from ._claims import Claim as Claim
from ._claims import check_claims as check_claims
from ._claims import check_now as check_now
from ._claims import claim_equal as claim_equal
from ._collective_ops import all_reduce_op as all_reduce_op
from ._collective_ops import sum_in_place as sum_in_place
from ._collectives import all_gather, all_reduce, all_to_all, barrier, broadcast, reduce_scatter
from ._handle import Handle
from ._handle import result_or_handle as result_or_handle
from ._pairs import recv, send, sendrecv
from ._wire import as_bytes as as_bytes

__all__ = [
    "Handle",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "checking",
    "recv",
    "reduce_scatter",
    "send",
    "sendrecv",
]
