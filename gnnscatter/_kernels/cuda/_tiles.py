"""The two ends of a tile of edges: reading rows of nodes, and adding to them."""

from torch import Tensor

from .._interface import Ends, Lookup, refuse_capture
from ._compile import TILES
from ._launch import Arguments, loaded
from ._segments import BLOCK, packing, patterns, width_of
from ._sorting import distinct, group

_READING_BLOCK = 256


def _arguments(lookup: Lookup) -> Arguments:
    slots, rows, ghosts = lookup
    return slots, slots.itemsize, rows, rows.shape[0], ghosts


def read_pairs(out: Tensor, a: Lookup, b: Lookup, product: bool) -> None:
    if not out.numel():
        return
    width = width_of(out)
    suffix, columns = packing(width, out, *a[1:], *b[1:])
    loaded(TILES[out.dtype], out.device).launch(
        f"read_{suffix}", out.numel() // columns, _READING_BLOCK,
        out, out.shape[0], width, *_arguments(a), *_arguments(b), int(product),
    )  # fmt: skip


def add_rows(out: Tensor, ends: Ends, rows: Tensor, factors: Lookup | None = None) -> None:
    """The first call for a tile sorts its edges by node, and waits for the device."""
    if not rows.numel():
        return
    if ends.memo is None:
        refuse_capture(out.device)
        nodes, places = distinct(ends.slots)
        ends.memo = nodes, group(places, len(nodes), 0)
    (nodes, csr), width = ends.memo, width_of(out)
    suffix, columns = packing(width, rows, out, *(factors or ())[1:])
    pieces, (walk,) = patterns([csr], rows, width // columns)
    last = (0,) * 5 if factors is None else _arguments(factors)
    loaded(TILES[out.dtype], out.device).launch(
        f"add_{suffix}", (pieces + csr.rows) * (width // columns), BLOCK,
        out, nodes, csr.rows, width, *walk, rows, *last,
    )  # fmt: skip
