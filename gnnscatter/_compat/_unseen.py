"""Code that no torch function mode sees, and torch's functions by their names."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

_C: Any = torch._C


_interception = threading.Lock()
_intercepting: list[None] = []
_originals: dict[tuple[Any, str], Any] = {}


def _hidden_calls(repeatable: Callable, script: Callable) -> dict[tuple[Any, str], Any]:
    frame = torch.utils.checkpoint._CheckpointFrame
    begin, forward = frame.__init__, CheckpointFunction.forward

    def scripted(call: Callable) -> Callable:
        return lambda self, /, *args, **kwargs: script(self, call, args, kwargs)

    def non_reentrant(self: Any, function: Callable, *args: Any, **kwargs: Any) -> None:
        begin(self, repeatable(function), *args, **kwargs)

    def reentrant(ctx: Any, function: Callable, *args: Any) -> Any:
        return forward(ctx, repeatable(function), *args)

    return {
        (frame, "__init__"): non_reentrant,
        (CheckpointFunction, "forward"): staticmethod(reentrant),
        (_C.ScriptFunction, "__call__"): scripted(_C.ScriptFunction.__call__),
        (_C.ScriptMethod, "__call__"): scripted(_C.ScriptMethod.__call__),
    }


@contextlib.contextmanager
def intercepting(repeatable: Callable, script: Callable) -> Iterator[None]:
    """Within it, on all threads, an activation checkpoint repeats `repeatable(function)`, and a
    scripted function is called as `script(function, its own call, args, kwargs)`."""
    with _interception:
        if not _intercepting:
            for (owner, name), stand_in in _hidden_calls(repeatable, script).items():
                _originals[owner, name] = vars(owner)[name]
                setattr(owner, name, stand_in)
        _intercepting.append(None)
    try:
        yield
    finally:
        with _interception:
            _intercepting.pop()
            while _originals and not _intercepting:
                (owner, name), original = _originals.popitem()
                setattr(owner, name, original)


def is_script_method(func: Any) -> bool:
    return isinstance(func, _C.ScriptMethod)


def operator_for(node: Any) -> tuple[Any, Any]:
    """The operator that a node of a TorchScript graph calls, and its schema."""
    return _operator_of(node.schema())


@functools.cache
def _operator_of(text: str) -> tuple[Any, Any]:
    schema = _C.parse_schema(text)
    space, _, name = schema.name.partition("::")
    return getattr(
        getattr(getattr(torch.ops, space), name), schema.overload_name or "default"
    ), schema


def script_attribute(owner: Any, name: str) -> Any:
    return owner.getattr(name) if isinstance(owner, _C.ScriptModule) else getattr(owner, name)


def set_script_attribute(owner: Any, name: str, value: Any) -> None:
    owner.setattr(name, value) if isinstance(owner, _C.ScriptModule) else setattr(
        owner, name, value
    )


@functools.cache
def script_dtype(dtype: Any) -> Any:
    """TorchScript's number for a dtype, or the dtype for its number."""
    if isinstance(dtype, torch.dtype):
        return torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="cpu"))
    return torch.ops.aten.empty([0], dtype=dtype, device="cpu").dtype


def is_pointwise_operator(func: Any) -> bool:
    """Whether it is one of `torch.ops`, and says that it works on single elements."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return all(is_pointwise_operator(getattr(func, name)) for name in func.overloads())
    return isinstance(func, torch._ops.OpOverload) and torch.Tag.pointwise in func.tags


@functools.cache
def functions_named(name: str) -> list[Any]:
    """torch's own functions of this name, as a torch function mode is given them."""
    setter, name = name.startswith("set "), name.removeprefix("set ")
    if name == "autograd.grad":
        return [torch.autograd.grad]
    spaces = torch, Tensor, _C.TensorBase, nn.functional, _C._nn, _C._VariableFunctions
    spaces += (torch.autograd, torch.ops.aten, _C._linalg)  # type: ignore[assignment]
    found: list[Any] = [getattr(space, name, None) for space in spaces]
    found += [each for each in vars(Tensor).values() if getattr(each, "__name__", None) == name]
    found.append(getattr(_C._special, f"special_{name}", None))
    return [
        (each.__set__ if setter else each.__get__) if hasattr(each, "__set__") else each
        for each in found
        if hasattr(each, "__set__") or (callable(each) and not isinstance(each, type))
    ]
