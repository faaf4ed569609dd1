"""`dist_message`: a user's function of an edge, run on a tile of edges at a time.

_operands   the arguments, and a few made-up edges to try the function on
_tape       recording the torch calls that the function makes, and replaying them
_rowwise    which of those calls are known to treat each row alone
_program    moving such calls from the edges to the nodes
_probe      trying the function: its program if it has one, and else a check by numbers
_tiling     a graph's tiles
_sweep      the forward and the backward over the tiles
_message    the operation itself
"""

from ._message import dist_message, traced_message
from ._operands import Operands

__all__ = ["Operands", "dist_message", "traced_message"]
