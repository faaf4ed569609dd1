"""The rule for each torch function that meets a row-sharded tensor."""

from . import _autograd, _elements, _indexing, _losses, _products, _reductions, _scattering, _shapes  # noqa: F401
