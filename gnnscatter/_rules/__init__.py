"""What each torch function does to a DistTensor."""

from . import (  # noqa: F401
    _autograd,
    _elements,
    _factories,
    _indexing,
    _levels,
    _losses,
    _products,
    _random,
    _reductions,
    _scattering,
    _shapes,
)
from ._dispatch import RowShardingMode, naming_unseen_code
from ._fx import forward_of_graph
from ._script import call_script
from ._table import own_rule

__all__ = ["RowShardingMode", "call_script", "forward_of_graph", "naming_unseen_code", "own_rule"]
