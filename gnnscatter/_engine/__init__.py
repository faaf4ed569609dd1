"""Plans, and the one exchange that every operation on rows goes through."""

from ._operator import Operator
from ._plan import _OUT_OF_RANGE, Plan, _checked_ids
from ._routing import Gather, owners_of
from ._stages import PLAIN, WIDENED, Epilogue, Mixed, Sparse, Stage, Sum

__all__ = [
    "PLAIN",
    "WIDENED",
    "_OUT_OF_RANGE",
    "Epilogue",
    "Gather",
    "Mixed",
    "Operator",
    "Plan",
    "Sparse",
    "Stage",
    "Sum",
    "_checked_ids",
    "owners_of",
]
