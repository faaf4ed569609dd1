"""Routes, and the one exchange that moves rows along them. It knows nothing of autograd."""

from .._kernels import Sparse
from ._exchange import Exchange
from ._fetch import can_fetch, fetch_rows
from ._gather_map import GatherMap, owners_of
from ._linear_map import LinearMap
from ._relay import (
    FEWEST_SAVED,
    WORTH_RELAYING,
    Fan,
    is_worth_relaying,
    peer_of_rows,
    relayed_sum,
    renumbered,
    stand_ins,
    thinned_routes,
)
from ._stages import PLAIN, WIDENED, Copy, Epilogue, Mixed, Relayed, Stage, Sum

__all__ = [
    "FEWEST_SAVED",
    "PLAIN",
    "WIDENED",
    "WORTH_RELAYING",
    "Copy",
    "Epilogue",
    "Exchange",
    "Fan",
    "GatherMap",
    "LinearMap",
    "Mixed",
    "Relayed",
    "Sparse",
    "Stage",
    "Sum",
    "can_fetch",
    "fetch_rows",
    "is_worth_relaying",
    "owners_of",
    "peer_of_rows",
    "relayed_sum",
    "renumbered",
    "stand_ins",
    "thinned_routes",
]
