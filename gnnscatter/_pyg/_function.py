"""A user's autograd.Function. Its forward and its backward both run as code of the model.

Autograd is given this rank's rows, and a share of the gradient of each whole tensor. The user's
code sees all rows and the full gradients, so it need not be linear in them, nor row-wise.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat import apply_function, defines_setup_context, without_torch_function
from .._job import current_job
from ..comm import all_reduce
from ._tensor import RowShardedTensor, graph_of, on_mesh, rows_of, ruling, split, whole


def kind_of(x: Any) -> tuple | None:
    return (x.rows, x.axis, graph_of(x)) if isinstance(x, RowShardedTensor) else None


def as_kind(x: Any, kind: tuple | None) -> Any:
    """What the model's code gets for `x`, which autograd knows as a plain tensor."""
    if kind is None or x is None:
        return x
    x = split(x, *kind[:2])
    x.graph = kind[2]
    return x


class _Context:
    """The user's `ctx`. Tensors that it names must be those that autograd knows."""

    _ctx: Any
    _named: dict[str, tuple]

    def __init__(self, ctx: Any) -> None:
        vars(self).update(_ctx=ctx, _named={})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)

    def save_for_backward(self, *tensors: Tensor) -> None:
        self._named["save_for_backward"] = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._named["mark_dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._named["mark_non_differentiable"] = tensors

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self._ctx.needs_input_grad[1:]

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        with ruling(True), torch.enable_grad():
            return tuple(map(as_kind, self._ctx.saved_tensors, self._ctx.bridge.saved))


class _Call:
    """What is kept of one call, with the kind of each argument, result and saved tensor."""

    def __init__(self, function: Any, scope: Any, args: tuple, names: list[str]) -> None:
        self.function, self.scope, self.args, self.names = function, scope, args, names
        self.inputs = list(map(kind_of, args))
        self.outputs: list = []
        self.saved: list = []


class _OnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *given: Any) -> Any:
        ctx.bridge, theirs, function = call, _Context(ctx), call.function
        args, call.args = call.args, ()
        known = {id(seen): x for seen, x in zip(args, given, strict=True)}
        count = len(args) - len(call.names)
        named = dict(zip(call.names, args[count:], strict=True))
        with call.scope.entered():
            if defines_setup_context(function):
                results = function.forward(*args[:count], **named)
                function.setup_context(theirs, tuple(args[:count]), results)
            else:
                results = function.forward(theirs, *args[:count], **named)

        def local(x: Any) -> Any:
            if isinstance(x, RowShardedTensor) and id(x) not in known:
                known[id(x)] = x.local.detach()  # autograd restricts a result that is a view
            return known.get(id(x), x)

        named_tensors = vars(theirs)["_named"]
        for method, tensors in named_tensors.items():
            getattr(ctx, method)(*map(local, tensors))
        several = results if isinstance(results, tuple) else (results,)
        call.saved = list(map(kind_of, named_tensors.get("save_for_backward", ())))
        call.outputs = list(map(kind_of, several))
        return tuple(map(local, several)) if several is results else local(results)

    @staticmethod
    def backward(ctx: Any, *shares: Any) -> tuple:
        call = ctx.bridge
        grads = [
            on_mesh(all_reduce, grad) if kind is None and grad is not None else as_kind(grad, kind)
            for grad, kind in zip(shares, call.outputs, strict=True)
        ]
        with call.scope.entered():
            results = call.function.backward(_Context(ctx), *grads)
        results = results if isinstance(results, tuple | list) else (results,)

        def share(grad: Any, kind: tuple | None) -> Any:
            if not isinstance(grad, Tensor):
                return grad
            if kind is not None:
                return rows_of(grad, *kind[:2])
            return whole(grad) / current_job().graph.size

        with ruling(True):
            return None, *map(share, results, call.inputs), *results[len(call.inputs) :]


def apply_to_rows(function: Any, scope: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Collective, and so is its backward."""
    args = (*args, *kwargs.values())
    with ruling(True), without_torch_function():
        call = _Call(function, scope, args, list(kwargs))
        given = [x.local if isinstance(x, RowShardedTensor) else x for x in args]
        results = apply_function(_OnRows, call, *given)
        if isinstance(results, tuple):
            return tuple(map(as_kind, results, call.outputs))
        return as_kind(results, call.outputs[0])
