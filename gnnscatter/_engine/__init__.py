"""Plans, the one exchange that moves rows by them, and the registered operators on top of it."""

from .._kernels import Sparse
from ._exchange import Exchange
from ._fetch import can_fetch, fetch_rows
from ._handles import fake_handle, new_handle, size_marker, target_of
from ._indexed_ops import RowWise, check_operand, gather, per_row, scatter, softmax
from ._library import Call, Collective, Op, each_sample, is_direct
from ._marks import Mark, leaves_below
from ._numbering import Directory, ids_of, numbered
from ._operator import Operator
from ._plan import (
    OUT_OF_RANGE,
    Plan,
    Planned,
    check_plan_arguments,
    check_plan_job,
    checked_ids,
    halo_for_the_compiler,
    plan_from,
    plan_index,
    planned,
    routing_of,
    shared_sizes,
)
from ._refusal import AXES, checked_axis, checking, refuse
from ._replicated import (
    check_each_mean,
    compare_header,
    counted_right,
    mark,
    mark_summed,
    mark_whole,
)
from ._routing import Gather, owners_of
from ._stages import PLAIN, WIDENED, Epilogue, Mixed, Stage, Sum

__all__ = [
    "AXES",
    "OUT_OF_RANGE",
    "PLAIN",
    "WIDENED",
    "Call",
    "Collective",
    "Directory",
    "Epilogue",
    "Exchange",
    "Gather",
    "Mark",
    "Mixed",
    "Op",
    "Operator",
    "Plan",
    "Planned",
    "RowWise",
    "Sparse",
    "Stage",
    "Sum",
    "can_fetch",
    "check_each_mean",
    "check_operand",
    "check_plan_arguments",
    "check_plan_job",
    "checked_axis",
    "checked_ids",
    "checking",
    "compare_header",
    "counted_right",
    "each_sample",
    "fake_handle",
    "fetch_rows",
    "gather",
    "halo_for_the_compiler",
    "ids_of",
    "is_direct",
    "leaves_below",
    "mark",
    "mark_summed",
    "mark_whole",
    "new_handle",
    "numbered",
    "owners_of",
    "per_row",
    "plan_from",
    "plan_index",
    "planned",
    "refuse",
    "routing_of",
    "scatter",
    "shared_sizes",
    "size_marker",
    "softmax",
    "target_of",
]
