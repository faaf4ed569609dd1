"""Modules that torch.fx has generated, as e3nn's tensor products are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from .._compat import functions_named, with_torch_function
from .._level import in_model_code
from ._dispatch import RowShardingMode
from ._fx_rewrites import quicker_forward, written_in_a_graph
from ._generated import Generated, Watch, as_one_step


def forward_of_graph(module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the module's `forward`, while a parallelized model runs."""
    forward: Any = type(module).forward
    if in_model_code() and not kwargs:
        call = functools.partial(quicker_forward(module), module)
        code = Generated(forward, module, call, functools.partial(_interpret, module))
        if (found := as_one_step(code, args)) is not None:
            return found
    return forward(module, *args, **kwargs)


def _interpret(module: fx.GraphModule, args: Sequence, watch: Watch | None) -> Any:
    """In a rule, where the model's mode is off."""
    with with_torch_function(), RowShardingMode():
        if watch is None:
            return type(module).forward(module, *args)
        return _Watched(module, watch).run(*args)


class _Watched(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watch: Watch) -> None:
        super().__init__(module)
        self._watch = watch

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        self._watch.attribute(target.split("."), value := super().get_attr(target, args, kwargs))
        return value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError(f"the module {target} may do anything")

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        kind = Tensor if isinstance(args[0], Tensor) else type(args[0])
        return self.call_function(getattr(kind, target), args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = args[1] if target is getattr else target.__name__
        known = getattr, getattr(operator, name, None)
        if target not in (*known, *functions_named(name)):
            raise NotImplementedError(f"the function {name} may do anything")
        written = written_in_a_graph(target, args, kwargs)
        given = (*args, *kwargs.values())
        return self._watch.step(name, given, written, lambda: [target(*args, **kwargs)])[0]
