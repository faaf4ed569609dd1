"""The bridge to PyG: a model's own code, run on tensors that only look whole.

Inside the model a tensor has its global shape and `edge_index` holds the caller's node ids, so all
ranks take the same branches as one process would. Each torch function that meets such a tensor
either has a rule here that gives the result of one process, or is refused.
"""

from . import rules  # noqa: F401
from ._layout import share
from ._model import is_edge_index, parallelize

__all__ = ["is_edge_index", "parallelize", "share"]
