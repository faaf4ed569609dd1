"""`parallelize`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from .._checks import check_choice
from .._job import current_job
from ..graph import DistGraph, checksum
from ..ops import draw
from ..tensor import DistTensor
from ._arguments import KINDS, Call, leaves, mapped
from ._layers import Override, check_supported, override_layer
from ._layout import share
from ._tensor import RowShardedTensor, Splitting, replaying_views, seeded, splitting

_M = TypeVar("_M", bound=nn.Module)
# Those beside torch's. PyG's negative sampling draws from Python's.
_GENERATORS: list[tuple[Any, Any, Any]] = [
    (random, random.getstate, random.setstate),
    (np.random, np.random.get_state, np.random.set_state),
]


def parallelize(model: _M, rows: Mapping[str, str] | None = None) -> _M:
    """Let a PyG model take a `DistGraph` for its `edge_index`, and this rank's rows for the rest.

    The model is changed in place and returned; its class, parameters and state_dict stay. This is
    not collective, but each call of the model is, over the graph group, and over all ranks if it
    trains a BatchNorm. Values and gradients are those of one process. Where they could not be,
    `NotImplementedError` names the layer, here or in the call.

    A result with a row per node or edge comes back as this rank's rows, and any other, such as a
    pooled one, whole. Called with a tensor for `edge_index`, the model is plain PyG.

    Args:
        rows: for arguments of `forward` whose kind can't be told from their size and name:
            "nodes", "sources", "destinations", "edges" or "whole". With several graphs, put the
            name of one's argument in front, as in "mesh_index.edges".

    Example:
        >>> model = gs.DataParallel(gs.parallelize(model))
        >>> out = model(graph.shard(x), graph, edge_attr[graph.edge_ids])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {model!r}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"model must be the plain module, but is a {type(model).__name__}; use "
            "gs.DataParallel(gs.parallelize(model))"
        )
    kinds = dict(rows or {})
    for name, kind in kinds.items():
        check_choice(f"rows[{name!r}]", str(kind).rpartition(".")[2], KINDS)
    for layer in model.modules():
        check_supported(layer)
    for layer in model.modules():
        override_layer(layer)
    if isinstance(entry := vars(model).get("forward"), Override) and entry.function is _enter:
        entry.options = (kinds or entry.options[0],)
    else:
        Override(model, "forward", _enter, kinds)
    return model


def _enter(call: Override, *args: Any, **kwargs: Any) -> Any:
    return _uncompiled()(call, args, kwargs)


@functools.cache
def _uncompiled() -> Any:
    return torch.compiler.disable(_run)


def _run(forward: Override, args: tuple, kwargs: dict[str, Any]) -> Any:
    parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [*names, *(f"argument {place}" for place in range(len(names), len(args)))][: len(args)]
    arguments = dict(zip(names, args, strict=True)) | kwargs
    found = leaves(arguments)
    if splitting() or not _is_spread([leaf for leaf, _ in found]):
        return forward.original(*args, **kwargs)
    call = Call(found, forward.options[0], _random_states())
    with replaying_views():
        arguments = mapped(arguments, call.inward)
        args = tuple(map(arguments.pop, names))
        with _equal_random_numbers(call.notes), Splitting():
            results = forward.original(*args, **arguments)
        return mapped(results, call.outward)


def _is_spread(values: list[Any]) -> bool:
    if any(isinstance(value, DistGraph | DistTensor) for value in values):
        return True
    return not any(isinstance(value, RowShardedTensor) or is_edge_index(value) for value in values)


def is_edge_index(value: object) -> bool:
    if not isinstance(value, Tensor):
        return type(value).__name__ == "SparseTensor"
    integers = value.dtype in (torch.int32, torch.int64)
    return value.layout is not torch.strided or (integers and value.dim() == 2 == len(value))


def _random_states() -> list[int]:
    """A checksum of torch's generators, and one of each of the others."""
    device = current_job().device
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return [checksum(torch.cat(states)), *(crc32(pickle.dumps(get())) for _, get, _ in _GENERATORS)]


@contextlib.contextmanager
def _equal_random_numbers(states_by_rank: Sequence[list[int]]) -> Iterator[None]:
    """Whole tensors must stay equal on all ranks, also after a dropout or a lazy initialisation."""
    of_torch, *others = zip(*states_by_rank, strict=True)
    with contextlib.ExitStack() as stack:
        if len(set(of_torch)) > 1:
            stack.enter_context(seeded(share("sharing a seed", draw())[0]))
        for checksums, (module, get, restore) in zip(others, _GENERATORS, strict=True):
            if len(set(checksums)) > 1:
                seed = share("sharing a seed", int(module.random() * 2**32))[0]
                stack.callback(restore, get())
                module.seed(seed)
        yield
