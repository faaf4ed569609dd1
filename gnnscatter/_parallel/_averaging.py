"""Noticing torch's own wrappers, which average the gradients that `mean_loss` needs summed."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import averaged_by_fsdp, has_comm_hook
from .._engine import leaves_below

_stock: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if type(parent) is DistributedDataParallel:
        _stock.add(parent)


# DDP leaves no trace on the module or in autograd's graph, so it is seen when it takes the module.
nn.modules.module.register_module_module_registration_hook(_note)


def averaged_below(loss: Any) -> str | None:
    """What is wrong, if a wrapper averages a parameter that this autograd node depends on."""
    by_ddp = [p for ddp in _stock if not has_comm_hook(ddp) for p in ddp.parameters()]
    if not (by_fsdp := averaged_by_fsdp()) and not by_ddp:
        return None
    reached = set(map(id, leaves_below(loss)))
    fixes: dict[str, tuple[list, str]] = {
        "DistributedDataParallel": (by_ddp, "use gs.DataParallel in its place"),
        "fully_shard": (by_fsdp, "call set_gradient_divide_factor(1.0) on each sharded module"),
    }
    for wrapper, (parameters, fix) in fixes.items():
        if not reached.isdisjoint(map(id, parameters)):
            return (
                f"gs.mean_loss gives each rank a share of the gradient, which must be summed, but "
                f"{wrapper} averages, so it is too small by the number of ranks; {fix}"
            )
    return None
