"""Models that were pickled whole, with `torch.save(model)`, name this module."""

from .._parallel import ShardedParameter

__all__ = ["ShardedParameter"]
