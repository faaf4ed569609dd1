"""Training one model on all ranks: the loss, and the sums of gradients."""

from ._data_parallel import DataParallel
from ._loss import count_once, mean_loss
from ._sharded import ShardedParameter, clip_grad_norm_

__all__ = ["DataParallel", "ShardedParameter", "clip_grad_norm_", "count_once", "mean_loss"]
