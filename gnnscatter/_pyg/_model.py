"""`parallelize`."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import pickle
import random
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from .._checks import check_choice
from .._compat import has_forward_hooks, replaying_views, version
from .._job import current_job
from ..graph import DistGraph, checksum
from ..ops import draw
from ..tensor import DistTensor
from ._arguments import KINDS, Call, is_result, leaves, mapped
from ._layers import Override, check_supported, declare_row_wise, override_layer
from ._layout import share
from ._methods import held_by, methods_of
from ._scope import Scope
from ._tensor import RowShardedTensor, refuse, seeded, splits_in, splitting

_M = TypeVar("_M", bound=nn.Module)
# Those beside torch's. PyG's negative sampling draws from Python's.
_GENERATORS: list[tuple[Any, Any, Any]] = [
    (random, random.getstate, random.setstate),
    (np.random, np.random.get_state, np.random.set_state),
]


# The graphs that each model has been called with, for its methods that take rows but no graph.
_graphs: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet] = weakref.WeakKeyDictionary()


def parallelize(
    model: _M, rows: Mapping[str, str] | None = None, *, row_wise: Iterable[Any] = ()
) -> _M:
    """Let a PyG model take a `DistGraph` for its `edge_index`, and this rank's rows for the rest.

    The model is changed in place and returned; its class, parameters and state_dict stay. This is
    not collective, but each call of the model or of a method is, over the graph group, and over
    all ranks if it trains a BatchNorm. Values and gradients are those of one process. Where they
    could not be, `NotImplementedError` names the layer, here or in the call.

    A result with a row per node or edge comes back as this rank's rows, and any other, such as a
    pooled one, whole. Called with a tensor for `edge_index`, the model is plain PyG.

    Args:
        rows: for arguments of `forward` whose kind can't be told from their size and name:
            "nodes", "sources", "destinations", "edges" or "whole". With several graphs, put the
            name of one's argument in front, as in "mesh_index.edges".
        row_wise: modules, their names or classes, and autograd.Function classes, that compute each
            row of their results from that row of their arguments, by code that torch cannot see.
            `gs.testing.assert_matches_single_process` checks the claim.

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
    if isinstance(model, torch.jit.ScriptModule):
        raise NotImplementedError(
            f"the model itself must be Python, but {model.original_name} is TorchScript; "
            "parallelize a module that calls it"
        )
    declared, functions = _row_wise_parts(model, row_wise)
    seen = [m for m in model.modules() if not any(m in part.modules() for part in declared)]
    for layer in seen:
        check_supported(layer)
    for layer in seen:
        override_layer(layer)
    for layer in declared:
        declare_row_wise(layer)
    for name in ("forward", *methods_of(model)):
        if isinstance(entry := vars(model).get(name), Override) and entry.function is _enter:
            entry.options = (kinds or entry.options[0], _declared_functions(entry) + functions)
        else:
            Override(model, name, _enter, kinds, functions)
    for owner in _correcting_with(model):
        parallelize(owner)
    return model


def _row_wise_parts(model: nn.Module, named: Any) -> tuple[list[nn.Module], tuple[type, ...]]:
    parts, modules, functions = dict(model.named_modules()), [], []
    for each in [named] if isinstance(named, str | type | nn.Module) else named:
        if isinstance(each, type) and issubclass(each, torch.autograd.Function):
            functions.append(each)
            continue
        found = [
            part
            for name, part in parts.items()
            if each is part or each == name or (isinstance(each, type) and isinstance(part, each))
        ]
        if not found:
            raise ValueError(
                "row_wise must hold modules of the model, their names or classes, or "
                f"autograd.Function classes, but holds {each!r}; see model.named_modules()"
            )
        modules += found
    return modules, tuple(functions)


def _correcting_with(model: nn.Module) -> list[nn.Module]:
    """A CorrectAndSmooth averages over all nodes between its two layers, so it goes with them."""
    from torch_geometric.nn import CorrectAndSmooth, LabelPropagation

    if not isinstance(model, LabelPropagation):
        return []
    owners = (each for each in gc.get_objects() if issubclass(type(each), CorrectAndSmooth))
    return [owner for owner in owners if model in owner.children()]


def _declared_functions(method: Override) -> tuple[type, ...]:
    return method.options[1] if len(method.options) > 1 else ()  # an older pickle has none


def _enter(call: Override, *args: Any, **kwargs: Any) -> Any:
    return _uncompiled()(call, args, kwargs)


@functools.cache
def _uncompiled() -> Any:
    return torch.compiler.disable(_run)


def _run(method: Override, args: tuple, kwargs: dict[str, Any]) -> Any:
    if splitting():
        return method.original(*args, **kwargs)
    model, kinds, row_wise = method.module, method.options[0], _declared_functions(method)
    parameters = inspect.signature(method).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [*names, *(f"argument {place}" for place in range(len(names), len(args)))][: len(args)]
    arguments, places = dict(zip(names, args, strict=True)) | kwargs, held_by(model)
    held = {name: holder[key] for name, (holder, key) in places.items()}
    found = leaves(held) + leaves(arguments)
    values, known = [leaf for leaf, _ in found], _graphs.setdefault(model, weakref.WeakSet())
    known.update(value for value in values if isinstance(value, DistGraph))
    earlier = None if method.name == "forward" else list(known)
    if not _is_spread(values, earlier):
        results = method.original(*args, **kwargs)
        return results if earlier is None or not splits_in(results) else mapped(results, _local)
    if not torch.is_grad_enabled():
        _join_explainer()
    records = any(isinstance(leaf, DistTensor) for leaf, _ in leaves(arguments))
    call = Call(found, kinds, _random_states(), earlier or [], records)
    with replaying_views():
        held, arguments = mapped(held, call.inward), mapped(arguments, call.inward)
        args = tuple(map(arguments.pop, names))
        scope = Scope([(*places[name], held[name]) for name in held], call.parameters, row_wise)
        scope.may_train = _is_explainer(model)
        with _equal_random_numbers(call.notes), _watching_hooks(model, scope), scope.entered():
            results = method.original(*args, **arguments)
        if any(version(tensor) != was for tensor, was in scope.copies):
            refuse("a change in place of rows that lie apart, after a slice of them was taken")
        scope.copies.clear()
        return mapped(results, call.outward)


def _local(leaf: Any, _: tuple) -> Any:
    return leaf.local if isinstance(leaf, RowShardedTensor) else leaf


def _is_spread(values: list[Any], earlier: list[DistGraph] | None) -> bool:
    """Not collective. `earlier` is None for `forward`, which is spread unless it is plain PyG."""
    if any(isinstance(value, DistGraph | DistTensor) for value in values):
        return True
    if earlier is None:
        return not any(map(is_edge_index, values))
    sides = [ids for graph in earlier for ids in (graph.node_ids, graph.src_node_ids)]
    counts = {len(ids) for ids in sides}
    return any(
        is_result(x) or (x.is_floating_point() and x.dim() > 0 and x.size(0) in counts)
        for x in values
        if isinstance(x, Tensor)
    )


def _join_explainer() -> None:
    """PyG's Explainer first asks the model for its prediction, and then runs its algorithm."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "Explainer.get_prediction":
        frame = frame.f_back
    if frame is not None and _is_explainer(algorithm := frame.f_locals["self"].algorithm):
        parallelize(algorithm)


def _is_explainer(model: nn.Module) -> bool:
    from torch_geometric.explain import ExplainerAlgorithm

    return isinstance(model, ExplainerAlgorithm)


@contextlib.contextmanager
def _watching_hooks(model: nn.Module, scope: Scope) -> Iterator[None]:
    """Mark the tensors that forward hooks get or make, since they may keep them for later."""

    def begin(_: nn.Module, *given: Any) -> None:
        scope.keep(given)
        scope.in_hooks += 1

    def end(*_: Any) -> None:
        scope.in_hooks -= 1

    with contextlib.ExitStack() as handles:
        handles.callback(scope.hand_over)
        for layer in filter(has_forward_hooks, list(model.modules())[1:]):
            for register in layer.register_forward_pre_hook, layer.register_forward_hook:
                handles.enter_context(register(begin, prepend=True, with_kwargs=True))
                handles.enter_context(register(end))
        yield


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
                module.random()  # so that the next call has another checksum
                stack.callback(restore, get())
                module.seed(checksums[0])
        yield
