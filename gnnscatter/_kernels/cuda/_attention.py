"""Attention over a node's edges. attention.cu says how the work is split."""

import struct

from torch import Tensor

from .._interface import Attention, Csr
from ._compile import ATTENTION
from ._launch import Arguments, loaded, team_log
from ._segments import BLOCK, patterns, width_of


def attend(out: Tensor, stats: Tensor, csr: Csr, operands: Attention) -> None:
    if not out.numel():
        return
    pieces, (walk,) = patterns([csr], out, 0)
    both = stats, stats.new_empty(pieces, *stats.shape[1:])
    _launch("forward", (out, *both), csr.rows, pieces, walk, operands)
    _join(out, both, *operands.shape[::2], pieces, walk)


def attend_backward(
    grads: tuple[Tensor, Tensor, Tensor | None],
    csr: Csr,
    outgoing: tuple[Csr, Tensor],
    operands: Attention,
    y: Tensor,
    stats: Tensor,
    grad: Tensor,
) -> None:
    (for_query, for_sources, for_edge), (transpose, order) = grads, outgoing
    shared = grad, y, stats, stats.new_empty(stats.shape[:2]), order, order.itemsize
    for name, out, pattern in ("by_target", for_query, csr), ("by_source", for_sources, transpose):
        if out.numel():
            pieces, (walk,) = patterns([pattern], out, 0)
            first = out, for_edge, *shared
            _launch(name, first, pattern.rows, pieces, walk, operands)
            _join(out, (None, None), 1, width_of(out), pieces, walk)


def _launch(
    name: str,
    first: Arguments,
    rows: int,
    pieces: int,
    walk: Arguments,
    operands: Attention,
) -> None:
    (heads, depth, width), like = operands.shape, operands.query
    # The shape alone decides the order of a dot product, so that all passes get the same logits.
    packed = (width | heads * depth) * like.itemsize % 16 == 0
    columns = 16 // like.itemsize if packed else 1
    team = team_log(width // columns)
    teams = (pieces + rows) * heads * -(-width // (columns << team))
    kind = "additive" if operands.additive else "dot"
    scale = struct.unpack("q", struct.pack("d", operands.scale))[0]
    loaded(ATTENTION[like.dtype], like.device).launch(
        f"{name}_{kind}_{'packed' if packed else 'single'}", teams << team, BLOCK,
        *first, rows, team, *walk, *operands[:4], scale, heads, depth, width,
    )  # fmt: skip


def _join(
    out: Tensor, stats: Arguments, heads: int, width: int, pieces: int, walk: Arguments
) -> None:
    if pieces:
        loaded(ATTENTION[out.dtype], out.device).launch(
            "join", pieces * heads * width, BLOCK, out, *stats, out.shape[0], heads, width, *walk
        )
