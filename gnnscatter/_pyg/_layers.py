"""The layers that get more than rules: refused outright, or sent to a faster or wider routine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import PYG_CACHES, tree_map_only
from ..comm import all_reduce
from ..graph import DistGraph
from ..nn import BatchNorm, Dropout, MoE, batch_norm
from ._attention import LAYERS as ATTENTION_LAYERS
from ._attention import attention_forward
from ._fused import gcn_forward, propagate
from ._row_wise import on_local_rows
from ._tensor import (
    RowShardedTensor,
    graph_of,
    in_model_code,
    outside_the_model,
    refuse,
    rows_of,
    split,
    splits_in,
    splitting,
)

_NEIGHBOURS = "searches all nodes for nearest neighbours"
_FOREIGN = "calls kernels outside torch"
REFUSED = {
    "DynamicEdgeConv": _NEIGHBOURS,
    "GravNetConv": _NEIGHBOURS,
    "XConv": _NEIGHBOURS,
    "CuGraphModule": _FOREIGN,
    "FusedGATConv": _FOREIGN,
    "SplineConv": _FOREIGN,
    "GPSConv": "attends to every pair of nodes",
    "MeshCNNConv": "depends on the order of the edges",
    "PANConv": "builds powers of the adjacency matrix",
    "WLConv": "numbers colours in the order of all nodes",
}


class Override:
    """Stands in for a method of one module. Unlike a closure, it follows a deepcopy or a pickle."""

    def __init__(self, module: nn.Module, name: str, function: Callable, *options: Any) -> None:
        self.module, self.name, self.function, self.options = module, name, function, options
        self._earlier = vars(module).get(name)
        vars(module)[name] = self

    @property
    def original(self) -> Any:
        return self._earlier or getattr(type(self.module), self.name).__get__(self.module)

    __wrapped__ = original  # for inspect.signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self, *args, **kwargs)


def _pyg_names(layer: nn.Module) -> list[str]:
    kinds = type(layer).__mro__
    return [kind.__name__ for kind in kinds if kind.__module__.startswith("torch_geometric.")]


def check_supported(layer: nn.Module) -> None:
    for name in _pyg_names(layer):
        if name in REFUSED:
            raise NotImplementedError(
                f"{type(layer).__name__} {REFUSED[name]}, so gs.parallelize cannot run it exactly; "
                "use another layer, or write it with gs.dist_gather and gs.dist_scatter"
            )


def override_layer(layer: nn.Module) -> None:
    import torch_geometric.nn as pyg

    if isinstance(layer, torch.jit.ScriptModule):
        return
    if isinstance(layer, pyg.MessagePassing) and "propagate" not in vars(layer):
        Override(layer, "propagate", propagate)
        for name in PYG_CACHES & vars(layer).keys():  # they hold the whole graph of earlier calls
            setattr(layer, name, None)
    if "forward" in vars(layer):
        return
    forward = type(layer).forward
    if forward is pyg.GCNConv.forward:
        Override(layer, "forward", gcn_forward)
    for name in ATTENTION_LAYERS:
        if forward is getattr(pyg, name).forward:
            Override(layer, "forward", attention_forward, name)
    if isinstance(layer, pyg.MessagePassing):
        Override(layer, "forward", _without_graph)
    elif forward is BatchNorm.forward or forward is pyg.BatchNorm.forward:
        Override(layer, "forward", _batch_norm, False)
    elif forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward):
        if not isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            Override(layer, "forward", _batch_norm, False)
    elif forward is Dropout.forward:
        Override(layer, "forward", _dropout, False)
    elif forward is pyg.HeteroLinear.forward:
        vars(layer)["is_sorted"] = False  # a rank's rows need not be in the caller's order
        Override(layer, "forward", _on_own_rows, False)
    elif str(forward.__module__).startswith("gnnscatter."):
        Override(layer, "forward", _on_own_rows, False)


def _without_graph(call: Override, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, DistGraph) for value in (*args, *kwargs.values())):
        raise TypeError(
            f"a DistGraph must be an argument or an attribute of a parallelized model, but reached "
            f"{type(call.module).__name__} in another way; parallelize the module that passes it on"
        )
    return call.original(*args, **kwargs)


def declare_row_wise(layer: nn.Module) -> None:
    forward = layer.forward  # a scripted module looks it up only now
    if not (isinstance(forward, Override) and forward.function is _row_wise):
        Override(layer, "forward", _row_wise)


def _row_wise(call: Override, *args: Any, **kwargs: Any) -> Any:
    if in_model_code() is None:
        return call.original(*args, **kwargs)
    return on_local_rows(type(call.module).__name__, call.original, args, kwargs)


def _batch_norm(call: Override, *args: Any, **kwargs: Any) -> Tensor:
    (x,) = (*args, *kwargs.values())
    if not splitting() and not isinstance(x, RowShardedTensor):
        return call.original(x)
    layer: Any = call.module
    state, lone = getattr(layer, "module", layer), getattr(layer, "allow_single_element", False)
    one_replica = isinstance(layer, BatchNorm) and layer.axis == "graph"
    if isinstance(x, RowShardedTensor) and x.axis == 1:
        refuse("rows as channels")
    with outside_the_model():
        if isinstance(x, RowShardedTensor):
            y = batch_norm(state, x.local, "graph" if one_replica else "world", lone)
            return split(y, x.rows, x.axis)
        if one_replica:
            return nn.BatchNorm1d.forward(layer, x)
        return batch_norm(state, x, "data", lone)


def _dropout(call: Override, x: Any, ids: Any = None, *, dim: int = 0) -> Any:
    """A row's id is its position, so all ranks drop the same elements of a whole tensor."""
    if ids is None and isinstance(x, RowShardedTensor):
        with outside_the_model():
            return split(call.original(x.local, x.rows.ids, dim=x.axis), x.rows, x.axis)
    if ids is None and splitting():
        return call.original(x, torch.arange(x.shape[dim], device=x.device), dim=dim)
    return _on_own_rows(call, x, ids, dim=dim)


def _on_own_rows(call: Override, *args: Any, **kwargs: Any) -> Any:
    """For layers that treat each row alone, or that communicate by themselves."""
    found = splits_in(args, kwargs)
    if not splitting() and not found:
        return call.original(*args, **kwargs)
    edges = next((x.rows for x in found if graph_of(x) is not None), None)
    kinds = [x.rows for x in found[:1]] if edges is None else [*dict.fromkeys(edges.ends), edges]

    def local(x: Tensor) -> Any:
        if graph := graph_of(x):
            return graph
        if isinstance(x, RowShardedTensor) and x.rows in kinds:
            return x.local
        axis = x.axis if isinstance(x, RowShardedTensor) else 0
        fitting = [rows for rows in kinds if x.shape[axis : axis + 1] == (rows.total,)]
        if len(fitting) != 1:
            refuse(f"an argument of {type(call.module).__name__} with rows of an unclear kind")
        return rows_of(x, fitting[0], axis)

    if found:
        args, kwargs = tree_map_only(Tensor, local, (args, kwargs))
    with outside_the_model():
        results = call.original(*args, **kwargs)
        y, *others = results if isinstance(results, tuple) else (results,)
        if others and isinstance(call.module, MoE):
            others = [_as_whole(others[0])]
        elif others:
            refuse(f"further results of {type(call.module).__name__}")
    if found:
        y = split(y, kinds[0], next((x.axis for x in found if x.rows is not edges), 0))
    return (y, *others) if others else y


def _as_whole(loss: Tensor) -> Tensor:
    """A `mean_loss` needs its full gradient on each rank, but a whole tensor gets only a share."""
    return loss.detach() + all_reduce(loss - loss.detach(), "world")
