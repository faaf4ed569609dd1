"""The tensors in a call's arguments. torch's pytree does this too, but far more slowly."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod")}
_IN_PLACE |= {"__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_IN_PLACE |= {"__setitem__"}
_SIMPLE = frozenset([int, float, bool, str, slice, type(None)])


def tensors_in(value: Any) -> list[Tensor]:
    """Through tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) in _SIMPLE:
                continue
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (tuple, list, dict)) and item:
                found += tensors_in(item)
    return found


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple or type(value) is list:
        items = [item if type(item) in _SIMPLE else map_tensors(function, item) for item in value]
        return type(value)(items)
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and tensors_in(value):  # such as the result of `max`
        items = [map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def written_by(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The argument that one of torch's functions changes in place, or None."""
    name = getattr(func, "__name__", "").split(".")[0]
    if (
        (name.endswith("_") and not name.endswith("__"))
        or name in _IN_PLACE
        or kwargs.get("inplace")
    ):
        return args[0] if args else next(iter(kwargs.values()))
    return kwargs.get("out")
