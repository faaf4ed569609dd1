"""Changing one method of one module, with no change to its class."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

#: Of the format in which a parallelized model is pickled.
PICKLE_VERSION = 3


class Override:
    """Stands in for a method. Unlike a closure, it follows a deepcopy or a pickle."""

    #: Whether it is the way into a parallelized model.
    is_entry = False

    def __init__(self, module: nn.Module, name: str, function: Callable, *options: Any) -> None:
        self.module, self.name, self.function, self.options = module, name, function, options
        self.earlier = vars(module).get(name)
        vars(module)[name] = self

    @property
    def original(self) -> Any:
        return self.earlier or getattr(type(self.module), self.name).__get__(self.module)

    __wrapped__ = original  # for inspect.signature

    @property
    def signature(self) -> inspect.Signature:
        """Of `original`. That of a class's method is worked out once."""
        original = self.original
        while isinstance(original, Override):
            original = original.original
        if not inspect.ismethod(original):
            return inspect.signature(original)
        return _signature_of_method(original.__func__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Override:
        twin = memo[id(self)] = Override.__new__(Override)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin._outlast_setstate()
        return twin

    def __reduce__(self) -> tuple:
        from ._pickling import restore_method, stored  # which is built on this class

        return restore_method, (PICKLE_VERSION,), stored(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ._pickling import restore

        restore(self, state)
        self._outlast_setstate()

    def _outlast_setstate(self) -> None:
        """A copied or loaded module may make its `forward` anew, as PyG's Sequential does.

        This is called before that. Pickle and copy look for `__setstate__` on the instance first.
        """
        module, kind = self.module, type(self.module)
        is_plain = kind.__setstate__ is nn.Module.__setstate__ or hasattr(kind, "__deepcopy__")
        if is_plain or self.name != "forward" or "training" in vars(module):
            return

        def once(state: Any) -> None:
            del vars(module)["__setstate__"]
            module.__setstate__(state)
            step = state.get("forward") if isinstance(state, dict) else None
            if isinstance(step, Override) and (new := vars(module).get("forward")) is not step:
                vars(module)["forward"] = step
                while isinstance(step.earlier, Override):
                    step = step.earlier
                step.earlier = new

        vars(module)["__setstate__"] = once


@functools.lru_cache(maxsize=1024)
def _signature_of_method(function: Callable) -> inspect.Signature:
    return inspect.signature(types.MethodType(function, object))


def is_parallelized(model: nn.Module) -> bool:
    return getattr(vars(model).get("forward"), "is_entry", False)
