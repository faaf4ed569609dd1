"""Which of a model's methods are parallelized, and what it holds that is spread over ranks."""

from __future__ import annotations

import inspect
import itertools
import weakref
from typing import Any

from torch import nn

from ..graph import DistGraph
from ..tensor import RowShardedTensor

_FRAMEWORK = (
    "torch.", "builtins.", "abc.", "typing.", "torch_geometric.nn.conv.message_passing.",
    "lightning.", "lightning_fabric.", "pytorch_lightning.",
)  # fmt: skip
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SIMPLE = frozenset([bool, int, float, str, type(None), slice])
# By their ids, a model's tuples of such values. They cannot change, and e3nn has thousands.
_plain_tuples: weakref.WeakKeyDictionary[nn.Module, dict[int, tuple]] = weakref.WeakKeyDictionary()
_MOST_TUPLES = 1 << 14


def methods_of(model: nn.Module) -> list[str]:
    """The names of those that its own classes define, beside `forward`."""
    kinds = type(model).__mro__
    theirs = [kind for kind in kinds if f"{kind.__module__}.".startswith(_FRAMEWORK)]
    taken = {"reset_parameters", *(name for kind in theirs for name in vars(kind))}
    found = {name: value for kind in reversed(kinds) for name, value in vars(kind).items()}
    return [
        name
        for name, value in found.items()
        if name not in taken
        and not name.endswith("__")
        and inspect.isfunction(value)
        and not inspect.isgeneratorfunction(inspect.unwrap(value))
    ]


def held_by(model: nn.Module) -> dict[str, tuple[dict, str]]:
    """By its path, the dict and the key of each attribute with a graph or a DistTensor in it."""
    found, plain = {}, _plain_tuples.setdefault(model, {})
    for prefix, module in model.named_modules():
        state = vars(module)
        for name in sorted(state.keys() - _OF_EVERY_MODULE):
            if type(value := state[name]) not in _SIMPLE and _has_spread(value, plain):
                found[f"{prefix}.{name}" if prefix else name] = state, name
    return found


def _has_spread(value: Any, plain: dict[int, tuple]) -> bool:
    if id(value) in plain:
        return False
    if isinstance(value, dict):
        value = list(value.values())
    elif type(value).__module__.startswith("torch_geometric.data."):
        value = [item for store in getattr(value, "stores", ()) for item in store.values()]
    if not isinstance(value, tuple | list):
        return isinstance(value, DistGraph | RowShardedTensor)
    # A long list is a log or a table of numbers.
    items = [item for item in itertools.islice(value, 64) if type(item) not in _SIMPLE]
    found = any([_has_spread(item, plain) for item in items])
    if (
        isinstance(value, tuple)
        and len(plain) < _MOST_TUPLES
        and all(id(i) in plain for i in items)
    ):
        plain[id(value)] = value
    return found
