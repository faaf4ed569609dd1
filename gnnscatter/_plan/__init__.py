"""Plans, and the differentiable gather and scatter by one, on which all else is built."""

from ._numbering import Directory, ids_of, numbered
from ._operators import RowWise, check_operand, gather, per_row, scatter, softmax
from ._plan import (
    OUT_OF_RANGE,
    Plan,
    PlanArguments,
    PlanState,
    check_plan_arguments,
    check_plan_job,
    checked_ids,
    halo_for_the_compiler,
    plan_from,
    plan_index,
    planned,
    shared_sizes,
    state_of_plan,
)

__all__ = [
    "OUT_OF_RANGE",
    "Directory",
    "Plan",
    "PlanArguments",
    "PlanState",
    "RowWise",
    "check_operand",
    "check_plan_arguments",
    "check_plan_job",
    "checked_ids",
    "gather",
    "halo_for_the_compiler",
    "ids_of",
    "numbered",
    "per_row",
    "plan_from",
    "plan_index",
    "planned",
    "scatter",
    "shared_sizes",
    "softmax",
    "state_of_plan",
]
