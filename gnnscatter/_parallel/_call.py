"""One call of a parallelized model's method, on either level."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import opaque, replaying_views
from .._control import header
from .._gradients import is_sharded, is_wrapped, note_running_wrapper
from .._job import current_job, has_job
from .._level import level
from ..graph import DistGraph
from ..tensor import DistTensor, RowShardedTensor, WholeTensor, for_rank_local_code
from ._arguments import (
    OP,
    Arguments,
    Tables,
    as_plain_rows,
    is_edge_index,
    is_result,
    leaves,
    mapped,
)
from ._methods import held_by
from ._override import Override
from ._random import equal_for_a_while, generator_checksums, take_first_ranks
from ._scope import Scope
from ._weights import copy_from_first, differing, state_of


class _History:
    """What a model's earlier calls tell of its later ones."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[DistGraph] = weakref.WeakSet()
        self.job: Any = None  # a weak reference to the one in which its weights were made equal
        self.was_rank_local = False


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


@opaque
def enter(method: Override, *args: Any, **kwargs: Any) -> Any:
    if level.call is not None or level.inside_rule:
        return method.original(*args, **kwargs)
    note_running_wrapper()
    model, history = method.module, _histories.setdefault(method.module, _History())
    names = _positional_names(method.signature, len(args))
    arguments, places = dict(zip(names, args, strict=True)) | kwargs, held_by(model)
    held = {name: holder[key] for name, (holder, key) in places.items()}
    if history.was_rank_local or method.name != "forward":
        held = {name: value for name, value in held.items() if not _is_a_result(value)}
    given, found = [leaf for leaf, _ in leaves(arguments)], leaves(held) + leaves(arguments)
    values = [leaf for leaf, _ in found]
    history.graphs.update(value for value in values if isinstance(value, DistGraph))
    has_rows = any(isinstance(value, RowShardedTensor) for value in given)
    is_whole_graph = has_rows or (
        not any(isinstance(value, DistGraph) for value in given)
        and _is_whole_graph(model, method.name, values, given)
    )
    earlier = None if method.name == "forward" else list(history.graphs)
    if not is_whole_graph and not _is_spread(values, earlier):
        results = method.original(*args, **kwargs)
        return mapped(results, _as_rank_local) if history.was_rank_local else results
    history.was_rank_local = not is_whole_graph
    _start_equal(model, history, is_whole_graph)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaying_views())
        if is_whole_graph and not any(isinstance(value, DistGraph) for value in values):
            _check_whole(found)
            scope = Scope(model, False, [], Tables([]), method.options[1], values)
            with scope.entered():
                return method.original(*args, **kwargs)
        call = Arguments(found, method.options[0], generator_checksums(), earlier or [])
        if is_whole_graph:
            take_first_ranks(current_job().graph, call.notes)
        else:
            stack.enter_context(equal_for_a_while(call.notes))
        held, arguments = mapped(held, call.inward), mapped(arguments, call.inward)
        args = tuple(map(arguments.pop, names))
        attributes = [(*places[name], held[name]) for name in held]
        inside = [leaf for leaf, _ in leaves({"": (args, arguments, held)})]
        scope = Scope(model, not is_whole_graph, attributes, call.tables, method.options[1], inside)
        hooks = contextlib.nullcontext() if is_whole_graph else scope.watching_hooks(as_plain_rows)
        with hooks, scope.entered():
            results = method.original(*args, **arguments)
        return mapped(results, functools.partial(call.outward, not is_whole_graph))


def _is_a_result(value: Any) -> bool:
    """Whether an attribute only has what the model has kept of an earlier call."""
    return not any(
        isinstance(leaf, DistGraph) or (isinstance(leaf, RowShardedTensor) and leaf.order)
        for leaf, _ in leaves({"": value})
    )


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"argument {place}" for place in range(len(names), count))][:count]


def _is_whole_graph(model: nn.Module, method: str, values: list[Any], given: list[Any]) -> bool:
    """Not collective. For a call whose arguments show neither a graph nor a DistTensor's rows."""
    own = (*values, *model.parameters(), *model.buffers())
    if any(
        isinstance(x, RowShardedTensor) and (x.order is None or isinstance(x, nn.Parameter))
        for x in own
    ):
        return method == "forward"
    if any(isinstance(value, DistGraph | RowShardedTensor) for value in values):
        return False
    # Its rows are inside objects of the user's own, or there are none.
    tensors = [x for x in given if isinstance(x, Tensor) and x.dim()]
    return (
        method == "forward"
        and all(isinstance(x, WholeTensor) for x in tensors)
        and not any(map(is_sharded, model.parameters()))
        and has_job()
    )


def _is_spread(values: list[Any], earlier: list[DistGraph] | None) -> bool:
    """Not collective. `earlier` is None for `forward`, which is spread unless it is plain PyG."""
    if any(isinstance(value, DistGraph | RowShardedTensor) for value in values):
        return True
    if earlier is None:
        return not any(map(is_edge_index, values))
    counts = {len(ids) for graph in earlier for ids in (graph.node_ids, graph.src_node_ids)}
    return any(
        is_result(x) or (x.is_floating_point() and x.dim() > 0 and x.size(0) in counts)
        for x in values
        if isinstance(x, Tensor) and not isinstance(x, WholeTensor)
    )


def _as_rank_local(leaf: Any, _: tuple) -> Any:
    """For what a method computes from tensors that the model has kept from a call on plain rows."""
    if isinstance(leaf, RowShardedTensor):
        return as_plain_rows(leaf)
    return for_rank_local_code(leaf) if isinstance(leaf, DistTensor) else leaf


def _start_equal(model: nn.Module, history: _History, with_buffers: bool) -> None:
    """Collective at a model's first call in a job. Its ranks take the first one's weights."""
    job = current_job()
    if history.job is not None and history.job() is job:
        return
    state = {n: t for n, t in state_of(model, with_buffers).items() if not is_sharded(t)}
    if job.graph.size > 1 and not any(map(is_wrapped, state.values())):
        with torch.no_grad():
            for name in differing(OP, state, job.graph, may_be_rows=False):
                copy_from_first(job.graph, state[name])
    history.job = weakref.ref(job)


def _check_whole(found: list[tuple[Any, tuple]]) -> None:
    """Collective. Beside DistTensors, a plain tensor is the same on all ranks."""
    group = current_job().graph
    plain = {path: leaf for leaf, path in found if type(leaf) is Tensor}
    group.check_collective(header(OP, whole=tuple(plain)))
    mine = generator_checksums(), [list(x.shape) for x in plain.values()]
    by_rank, shapes = zip(*group.all_gather_json(mine), strict=True)
    take_first_ranks(group, list(by_rank))
    for (name, *_), *theirs in zip(plain, *shapes, strict=True):
        if theirs.count(theirs[0]) != len(theirs):
            raise ValueError(
                f"beside DistTensors a plain tensor must be equal on all ranks, but {name} has the "
                f"shapes {theirs}; pass each rank's rows as gs.DistTensor(rows, partition)"
            )
