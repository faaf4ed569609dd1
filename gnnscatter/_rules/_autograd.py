"""Differentiating DistTensors, and what autograd's engine itself does to them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._backward import backward_from_whole_loss, on_this_thread
from .._compat import current_backward, with_torch_function, without_torch_function
from .._gradients import PLAIN, WHOLE, convert, summed_if_local
from .._level import level, running
from ..tensor import (
    DistTensor,
    Layout,
    RankLocalWhole,
    RowShardedTensor,
    WholeTensor,
    as_whole,
    for_rank_local_code,
    map_tensors,
    raise_unsupported,
    rows_of,
    run_rule,
    shape_of,
    spare_readers,
    split,
    splits_in,
    whole,
    wrap_local_rows,
)
from ._dispatch import UNSEEN
from ._table import DIRECT, name_of, own_rule, rule


@own_rule("own rows")
def own_rows(x: Tensor, rows: Layout, axis: int) -> Tensor:
    """Collective, unless `x` is split in this way. This rank's plain rows of any tensor."""

    def rule(x: Tensor) -> Tensor:
        x = whole(x) if isinstance(x, RowShardedTensor) and x.axis != axis else x
        return split(rows_of(x, rows, axis), rows, axis)

    return run_rule(rule, (x,), {}).own


def _as_rows_of(x: RowShardedTensor, local: Tensor | None) -> Tensor | None:
    return None if local is None else wrap_local_rows(local, x.rows, x.axis).settled()


def _plainly(func: Any, *args: Any, **kwargs: Any) -> Any:
    with without_torch_function():
        return func(*args, **kwargs)


@rule("requires_grad", DIRECT)
def _requires_grad(func: Any, x: DistTensor) -> bool:
    with without_torch_function():
        return func(x) or (isinstance(x, RowShardedTensor) and x.outline.requires_grad)


@rule("is_leaf grad_fn output_nr", DIRECT)
def _of_the_history(func: Any, x: DistTensor) -> Any:
    if isinstance(x, RowShardedTensor) and _plainly(Tensor.requires_grad.__get__, x.outline):  # type: ignore[attr-defined]
        x.settled()
    return _plainly(func, x)


@rule("requires_grad_", DIRECT)
@rule("set requires_grad", DIRECT)
def _make_leaf(func: Any, x: DistTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    with without_torch_function():
        if not isinstance(x, RowShardedTensor) or not x.own.requires_grad:
            return func(x, *args, **kwargs)
        result = func(x.own, *args, **kwargs)
        if not x.own.requires_grad:
            x.detach_()
    return None if result is None else x


@rule("detach_", DIRECT)
def _detach(func: Any, x: DistTensor) -> Tensor:
    _plainly(func, x)
    if isinstance(x, RowShardedTensor):
        x.own = _plainly(Tensor.detach, x.own)
    return x


def _target(x: Tensor) -> Tensor:
    return x.target_of_gradient() if isinstance(x, RowShardedTensor) else x


@rule("retain_grad retains_grad register_post_accumulate_grad_hook", DIRECT)
def _of_the_gradient(func: Any, x: DistTensor, *args: Any) -> Any:
    return _plainly(func, _target(x), *args)


@rule("grad _grad", DIRECT)
def _gradient_so_far(func: Any, x: Any) -> Tensor | None:
    grad = _plainly(func, target := _target(x))
    return grad if target is x else _as_rows_of(x, grad)


@rule("set grad", DIRECT)
def _set_gradient(func: Any, x: Any, grad: Tensor | None) -> None:
    target = _target(x)
    if grad is not None and isinstance(x, RowShardedTensor):
        grad = own_rows(grad, x.rows, x.axis)
        grad = _as_rows_of(x, grad) if target is x else grad
    elif isinstance(grad, RowShardedTensor):
        grad = grad.full()
    _plainly(func, target, grad)


@rule("register_hook", DIRECT)
def _register_hook(func: Any, x: Any, hook: Callable) -> Any:
    if (target := _target(x)) is x:
        return _plainly(func, x, hook)
    rows, axis = x.rows, x.axis

    def on_own_rows(grad: Tensor) -> Tensor | None:
        changed = hook(wrap_local_rows(grad, rows, axis).settled())
        return None if changed is None else own_rows(changed, rows, axis)

    return _plainly(func, target, on_own_rows)


@rule("set data", DIRECT)
def _set_data(func: Any, x: Any, data: Tensor) -> None:
    """`Module.to` and some optimizers do this to a parameter."""
    with torch.no_grad():
        if isinstance(x, RowShardedTensor):
            own = _plainly(Tensor.detach, own_rows(data, x.rows, x.axis))
            if _plainly(Tensor.requires_grad.__get__, x.own):  # type: ignore[attr-defined]
                _plainly(func, x.own, own)  # which keeps its history
            else:
                x.own = own
            _plainly(func, x, wrap_local_rows(own, x.rows, x.axis))
            data = x.own
        else:
            _plainly(func, x, data := data.full() if isinstance(data, DistTensor) else data)
        if x.stands_for is not None:
            _plainly(func, x.stands_for, data)


def _as_tuple(tensors: Any) -> tuple:
    return tuple(tensors) if isinstance(tensors, tuple | list) else (tensors,)


def _roots(outputs: Any, given: Any) -> tuple[list[Any], list[Any]]:
    """Collective. Plain tensors to start from, and their gradients."""
    outputs = _as_tuple(outputs)
    roots, seeds = [], []
    for y, seed in zip(
        outputs, [None] * len(outputs) if given is None else _as_tuple(given), strict=True
    ):
        if isinstance(y, RowShardedTensor):
            if seed is None and shape_of(y).numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            seed = own_rows(torch.ones_like(y) if seed is None else seed, y.rows, y.axis)
            y = y.settled().own
        else:
            if isinstance(seed, DistTensor):
                seed = run_rule(lambda x: whole(x).clone(), (seed,), {}).plain()
            elif seed is not None and seed.requires_grad and isinstance(y, WholeTensor):
                (seed,) = convert([seed], PLAIN, WHOLE)
            y = y.plain() if isinstance(y, WholeTensor) else y
        roots.append(y)
        seeds.append(seed)
    return roots, seeds


def _edge(x: Any) -> Any:
    """What torch is given for an input, which keeps it from asking us again."""
    if isinstance(x, DistTensor) and x.stands_for is not None:
        # A reversible layer repeats its forward after the call, on the parameter itself.
        return x.stands_for
    x = _target(x)
    return _plainly(get_gradient_edge, x) if isinstance(x, DistTensor) else x


def _has_rank_local(outputs: Any) -> bool:
    return any(isinstance(y, RankLocalWhole) for y in _as_tuple(outputs))


@rule("autograd.grad", DIRECT)
def _grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple:
    if options.get("is_grads_batched"):
        raise_unsupported("autograd.grad with is_grads_batched")
    inputs, zeros = _as_tuple(inputs), options.pop("materialize_grads", False)
    options["allow_unused"] = options.get("allow_unused") or zeros
    with torch.enable_grad(), on_this_thread():
        edges = list(map(_edge, inputs))
        if _has_rank_local(outputs):
            with running(None):
                outputs = [for_rank_local_code(y) for y in _as_tuple(outputs)]
                grads = func(outputs, edges, grad_outputs, **options)
        else:
            roots, seeds = _roots(outputs, grad_outputs)
            with running(None), backward_from_whole_loss() as backward:
                grads = func(roots, edges, seeds, **options)
            grads = [summed_if_local(backward, *each) for each in zip(edges, grads, strict=True)]

        def typed(x: Any, grad: Any) -> Tensor | None:
            if grad is None:
                return torch.zeros_like(x) if zeros else None
            if isinstance(x, RowShardedTensor) and not isinstance(grad, DistTensor):
                is_whole = _target(x) is x and x.stands_for is None
                return _as_rows_of(x, own_rows(grad, x.rows, x.axis) if is_whole else grad)
            if isinstance(x, WholeTensor) and x.stands_for is None and type(grad) is Tensor:
                return as_whole(_plainly(Tensor.view_as, grad, grad))
            return grad

        return tuple(map(typed, inputs, grads))


@rule("backward", DIRECT)
def _backward(func: Any, outputs: Any, **options: Any) -> None:
    given = (
        options.pop("gradient", None)
        if func is Tensor.backward
        else options.pop("grad_tensors", None)
    )
    with torch.enable_grad():
        if options.get("inputs") is not None:
            options["inputs"] = list(map(_edge, _as_tuple(options["inputs"])))
        nested = current_backward() != -1  # an activation checkpoint's, and part of the outer pass
        if _has_rank_local(outputs) and not nested:
            roots, seeds = [for_rank_local_code(y) for y in _as_tuple(outputs)], given
            nested = True
        else:
            roots, seeds = _roots(outputs, given)
    this_pass = contextlib.nullcontext() if nested else backward_from_whole_loss()
    with running(None), on_this_thread(), this_pass:
        torch.autograd.backward(roots, seeds, **options)


_LIKE = ("detach", "clone", "_to_copy", "zeros_like", "ones_like", "empty_like")
_SPARSE = ("_sparse_coo_tensor_with_dims_and_tensors", "sparse_compressed_tensor")


@own_rule("below autograd")
def _below_autograd(operator: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    """What the engine does with saved tensors and gradients. It keeps the history itself."""
    name = name_of(operator).partition(".")[0]
    if name in _SPARSE and not any(rows.requires_grad for rows in splits_in(x, args)):
        with with_torch_function():  # outside a model, no rule sees these being made
            return operator(*map_tensors(_full, (x, *args)), **kwargs)
    with without_torch_function(), torch.no_grad():
        if name in ("add", "add_", "copy_") and isinstance(args[0], Tensor):
            lead: Any = x if isinstance(x, RowShardedTensor) else args[0]
            if x.shape == args[0].shape and (lead is x or name == "add"):
                parts = (own_rows(each, lead.rows, lead.axis).detach() for each in (x, args[0]))
                local = operator(*parts, *args[1:], **kwargs)
                return wrap_local_rows(local, lead.rows, lead.axis) if name == "add" else x
        elif isinstance(x, RowShardedTensor):
            if name == "alias" or (name == "view" and x.shape == tuple(args[0])):
                same = wrap_local_rows(x.own, x.rows, x.axis)
                same.graph = x.graph
                return same
            if name in _LIKE:
                like = wrap_local_rows(operator(x.own, *args, **kwargs), x.rows, x.axis)
                like.graph = x.graph if name == "detach" else None
                return like
            if name == "new_empty_strided" and x.shape == tuple(args[0]):
                return wrap_local_rows(x.own.new_empty(x.own.shape, **kwargs), x.rows, x.axis)
    return raise_unsupported(f"a transform of torch.func, or {UNSEEN}")


def _full(x: Tensor) -> Tensor:
    return x.full() if isinstance(x, DistTensor) else x


@rule("untyped_storage", DIRECT)
def _storage(func: Any, x: DistTensor) -> Any:
    """A reversible layer frees its input, and puts it back by `set_` in its backward."""
    if not isinstance(x, RowShardedTensor):
        return _plainly(func, x)
    _plainly(spare_readers, x)
    return _Storage(_plainly(func, x.own))


class _Storage:
    """Of this rank's rows. It can only be freed, since `set_` finds its size again."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def resize_(self, size: int) -> _Storage:
        if not size:
            self._storage.resize_(0)
        return self

    def __getattr__(self, name: str) -> Any:
        raise_unsupported(f"{name} of a tensor's storage")


@rule("data_ptr stride storage storage_offset __dlpack__ share_memory_ resize_ as_subclass", DIRECT)
def _of_the_memory(func: Any, x: DistTensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, RowShardedTensor) and (name_of(func) != "stride" or level.call is not None):
        raise_unsupported(f"{name_of(func)} of rows")
    return _plainly(func, x, *args, **kwargs)


@rule("set_", DIRECT)
def _refill(func: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, RowShardedTensor):
        return _plainly(func, x, *args, **kwargs)
    if len(args) != 1 or not isinstance(args[0], Tensor):
        raise_unsupported("set_ with these arguments")
    rows, own = own_rows(args[0], x.rows, x.axis), x.own
    with without_torch_function():
        if own.untyped_storage().nbytes():
            raise_unsupported("set_ of a tensor that still has its memory")
        last = sum((size - 1) * step for size, step in zip(own.shape, own.stride(), strict=True))
        own.untyped_storage().resize_(
            int(own.storage_offset() + last + 1) * own.itemsize * bool(own.numel())
        )
        own.data.copy_(rows)  # other aliases of that memory get the values too
    return x
