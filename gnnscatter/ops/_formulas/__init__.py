"""Rows per edge that are a formula until they are needed. docs/internals/formulas.md says why.

_tape      a formula's steps, which hold no tensor
_stored    the tensors that a formula reads, kept from later changes in place
_ends      the nodes that an index names, and the tiles of its entries
_program   moving steps from the edges to the nodes
_sweep     a function of one tile, run over all tiles, and its derivative
_run       from a tape to its rows or their sums, with derivatives
_formula   a DistTensor's formula, and extending it by a step
_edges     reading nodes by an edge's end, and reducing into them
"""

from ._edges import gather_rows, is_reduced_in_tiles, is_worth_a_formula, reduce_rows
from ._formula import at_once, row_wise
from ._sweep import unheard

__all__ = [
    "at_once",
    "gather_rows",
    "is_reduced_in_tiles",
    "is_worth_a_formula",
    "reduce_rows",
    "row_wise",
    "unheard",
]
