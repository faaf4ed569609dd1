"""Plans, and the one exchange that every operation on rows goes through."""

from .._kernels import Sparse
from ._exchange import Exchange
from ._fetch import can_fetch, fetch_rows
from ._operator import Operator
from ._plan import _OUT_OF_RANGE, Plan, _checked_ids
from ._routing import Gather, owners_of
from ._stages import PLAIN, WIDENED, Epilogue, Mixed, Stage, Sum

__all__ = [
    "PLAIN",
    "WIDENED",
    "_OUT_OF_RANGE",
    "Epilogue",
    "Exchange",
    "Gather",
    "Mixed",
    "Operator",
    "Plan",
    "Sparse",
    "Stage",
    "Sum",
    "_checked_ids",
    "can_fetch",
    "fetch_rows",
    "owners_of",
]
