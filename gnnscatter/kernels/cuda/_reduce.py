"""The segment reduction behind scatter and aggregation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._interface import Combine, Term
from ._compile import REDUCE
from ._launch import loaded
from ._segments import BLOCK, Arguments, heads_of, packing, pattern, width_of

_ROUNDING = {torch.float16: 1, torch.bfloat16: 2}  # as in reduce.cu
_NO_TERM = (None,) * 10


def reduce(
    out: Tensor,
    terms: Sequence[Term],
    combine: Combine = "sum",
    *,
    first: int = 0,
    start: Tensor | None = None,
    divisor: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    if not out.numel():
        return

    def pattern_of(term: Term) -> Arguments:
        def reduce_pieces(partial: Tensor, pieces: Arguments, _: Tensor) -> None:
            _launch(partial, [term], [pieces], combine, None, None, None)

        return pattern(term.csr, first, out, reduce_pieces)

    _launch(out, terms, [pattern_of(term) for term in terms], combine, start, divisor, bias)


def _launch(
    out: Tensor,
    terms: Sequence[Term],
    patterns: list[Arguments],
    combine: Combine,
    start: Tensor | None,
    divisor: Tensor | None,
    bias: Tensor | None,
) -> None:
    width, rows = width_of(out), terms[0].rows
    heads = max(heads_of(term.weight) for term in terms)
    suffix, columns = packing(width // heads, rows, terms[-1].rows, out, start)
    operands = [
        (*where, term.weight, heads_of(term.weight), term.rows)
        for term, where in zip(terms, patterns, strict=True)
    ]
    a, b = (*operands, _NO_TERM)[:2]
    loaded(REDUCE[rows.dtype], out.device).launch(
        f"{combine}_{suffix}", out.numel() // columns, BLOCK,
        out, _ROUNDING.get(out.dtype, 0), out.shape[0], width, start, divisor, bias, *a, *b,
    )  # fmt: skip
