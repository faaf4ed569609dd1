"""The table of rules. A rule is `function(func, *args, **kwargs)`, for torch's function `func`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat import aten_overloads, functions_named, is_pointwise_operator

Rule = Callable[..., Any]
# Keyed on torch's functions themselves. Another function of the same name has no rule.
RULES: dict[Any, Rule] = {}
#: Asked, in a parallelized model, for a size that is a Count. None declines.
FACTORIES: dict[Any, Rule] = {}
#: For whole values too. They get the user's own tensors, and nothing is done about gradients.
DIRECT: dict[Any, Rule] = {}


def rule(names: str, table: dict[Any, Rule] = RULES) -> Callable[[Rule], Rule]:
    """Register a rule for torch's functions of these names."""

    def register(function: Rule) -> Rule:
        for name in [names] if names.startswith("set ") else names.split():
            found = functions_named(name)
            assert found, f"torch has no function {name}"
            table.update(dict.fromkeys(found, function))
        return function

    return register


def own_rule(name: str) -> Callable[[Rule], Rule]:
    """Register `function(*args, **kwargs)` for what DistTensor itself asks by this name."""

    def register(function: Rule) -> Rule:
        DIRECT[name] = lambda _, /, *args, **kwargs: function(*args, **kwargs)
        return function

    return register


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return ("set " if name == "__set__" else "") + func.__self__.__name__
    return "autograd.grad" if func is torch.autograd.grad else name.removeprefix("special_")


def rule_for(func: Any) -> Rule | None:
    return RULES.get(func) or FACTORIES.get(func) or _by_kind(func)


@functools.lru_cache(maxsize=4096)
def _by_kind(func: Any) -> Rule | None:
    name = name_of(func)
    if func not in functions_named(name):
        is_pointwise = is_pointwise_operator(func)
    elif name.startswith("_foreach_"):
        return RULES[functions_named("_foreach_add")[0]]
    else:
        overloads = aten_overloads(name.removesuffix("_"))
        # torch 2.11 doesn't tag leaky_relu.
        is_pointwise = "leaky_relu" in name or any(map(is_pointwise_operator, overloads))
    return RULES[torch.add] if is_pointwise else None


def functions(names: str) -> set[Any]:
    """All of torch's functions and methods that have one of these names."""
    return {function for name in names.split() for function in functions_named(name)}
