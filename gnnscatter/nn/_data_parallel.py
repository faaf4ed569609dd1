"""torch's DistributedDataParallel, summing."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..comm._collectives import sum_in_place
from ..control import Group, header, operation
from ..mesh import _mesh


class DataParallel(DistributedDataParallel):
    """Keeps a model's parameters equal on all ranks, and sums their gradients over all ranks.

    Building it, and each backward through it, is collective over all ranks. With `gs.mean_loss`
    the gradients are those of one process that trains on everything. (Stock DDP averages, which is
    too small by the number of ranks.) Rank 0's parameters and buffers are copied to all ranks
    once, here. Other options go to DDP.

    Example:
        >>> model = gs.DataParallel(model.to(mesh.device))
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        world = _mesh()._world
        with world.checking():
            if not isinstance(module, nn.Module):
                raise TypeError(f"module must be a torch.nn.Module, but is {module!r}")
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            if lazy := [name for name, value in state.items() if nn.parameter.is_lazy(value)]:
                raise ValueError(
                    f"all parameters must have a shape, but {lazy} have none yet; "
                    "run the model once before wrapping it"
                )
        shapes = tuple((name, *t.shape, t.dtype, t.requires_grad) for name, t in state.items())
        world.agree(header("DataParallel", state=shapes))
        # A broadcast of buffers in each forward would be an unchecked collective. torch 2.13
        # renamed the option.
        known = inspect.signature(DistributedDataParallel).parameters
        if "broadcast_buffers" not in options:
            name = (
                "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
            )
            options.setdefault(name, False)
        super().__init__(module, process_group=world.process_group, **options)
        self.register_comm_hook(world, _sum_bucket)


@operation("DataParallel.backward")
def _sum_bucket(world: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer()
    world.agree(header("DataParallel.backward", bucket=bucket.index(), size=len(gradients)))
    sum_in_place(world, gradients)
    done: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[gradients.device] if gradients.is_cuda else None
    )
    done.set_result(gradients)
    return done
