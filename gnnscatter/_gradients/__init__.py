"""The gradient of a value that several ranks hold: whole on each of them, or a share on each."""

from ._convert import PLAIN, SHARE, WHOLE, Gradient, convert
from ._once import check_equal, counted_once, shared_again
from ._steps import note_shares
from ._sums import (
    GradientSum,
    adopt_below,
    is_sharded,
    is_wrapped,
    note_local_code,
    stop_searches_at,
    summed_if_local,
)
from ._wrappers import note_running_wrapper

__all__ = [
    "PLAIN",
    "SHARE",
    "WHOLE",
    "Gradient",
    "GradientSum",
    "adopt_below",
    "check_equal",
    "convert",
    "counted_once",
    "is_sharded",
    "is_wrapped",
    "note_local_code",
    "note_running_wrapper",
    "note_shares",
    "shared_again",
    "stop_searches_at",
    "summed_if_local",
]
