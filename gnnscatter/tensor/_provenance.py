"""Keys that tell that two indices or masks are equal, without a look at their values.

A model derives the same indices from `edge_index` in every step. Comparing them with those of the
last step would make the host wait for the GPU. So a constant gets a random key, and the result of a
deterministic function of keyed tensors and Python integers gets a hash of that call.

Equal keys mean equal values on this rank. Different keys, or none, mean nothing. A key lapses when
torch's version counter shows a change in place, through any view. `.data` and NumPy get round that
counter, so a tensor on the host loses its key when the user's code gets it as a plain tensor.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat

_MARK = "_provenance"  # the attribute that holds a tensor's key, and its version at the time
_KEY_BYTES = 16
_MOST_FACTS = 1024
_DETERMINISTIC = (
    "add sub mul neg abs floor_divide remainder div clamp minimum maximum where masked_fill "
    "eq ne lt le gt ge logical_and logical_or logical_xor logical_not "
    "bitwise_and bitwise_or bitwise_xor bitwise_not zeros_like ones_like full_like "
    "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __invert__ "
    "__rsub__ __floordiv__ __mod__ to long int bool clone detach contiguous "
    "view reshape flatten squeeze unsqueeze expand repeat t transpose permute "
    "__getitem__ select narrow unbind chunk split flip cat"
)
_FUNCTIONS = {f for name in _DETERMINISTIC.split() for f in _compat.functions_named(name)}
# No floats: torch compares them with integers in the default dtype, which can change.
_LITERALS = (int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_facts: dict[tuple, Any] = {}
_aliases = WeakIdKeyDictionary()


def key_of(x: Tensor) -> bytes | None:
    key, version = x.__dict__.get(_MARK, (None, 0))
    return key if key is not None and _compat.version(x) == version else None


def pass_on(x: Tensor, alias: Tensor) -> None:
    """Give `x`'s key to another Python object for the same tensor."""
    if (mark := x.__dict__.get(_MARK)) is not None:
        alias.__dict__[_MARK] = mark


def forget(x: Tensor) -> None:
    x.__dict__.pop(_MARK, None)


def constant(x: Tensor) -> Tensor:
    """`x` with a key, for a tensor that we keep and does not change."""
    if key_of(x) is None:
        with torch.inference_mode(False):  # inference tensors have no version counter
            x = x.clone() if x.is_inference() else x.detach()
        x.__dict__[_MARK] = os.urandom(_KEY_BYTES), _compat.version(x)
    return x


def recognisable(x: Tensor, is_ours: bool = False) -> Tensor:
    """`x`, and on a GPU with a key, in case it comes again as labels, masks and splits do.

    The user may copy a tensor with its attributes, so unless `x` is ours the key is on an alias.
    """
    if x.is_cpu or x.is_inference() or key_of(x) is not None:
        return x
    if is_ours:
        x.__dict__[_MARK] = os.urandom(_KEY_BYTES), _compat.version(x)
        return x
    alias = _aliases.get(x)
    if alias is None or key_of(alias) is None or alias.data_ptr() != x.data_ptr():
        alias = _aliases[x] = constant(x)
    return alias


def traced(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)` on local tensors, with a key for each result that can have one."""
    if func not in _FUNCTIONS or (type(args[0]) is Tensor and _MARK not in args[0].__dict__):
        return func(*args, **kwargs)
    if (call := _spelled((args, *kwargs.items()))) is None:
        return func(*args, **kwargs)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return traced(func, *args, **kwargs)
    results = func(*args, **kwargs)
    for place, y in enumerate(results if isinstance(results, tuple) else (results,)):
        exact = isinstance(y, Tensor) and not (y.is_floating_point() or y.is_complex())
        if exact and key_of(y) is None:  # else `func` has returned its argument
            text = f"{id(func)}{call}[{place}]".encode()
            y.__dict__[_MARK] = (
                hashlib.blake2b(text, digest_size=_KEY_BYTES).digest(),
                _compat.version(y),
            )
    return results


def _spelled(value: Any) -> str | None:
    """A text that only equal arguments have, or None."""
    if isinstance(value, Tensor):
        return None if (key := key_of(value)) is None else f"<{key.hex()}>"
    if isinstance(value, _LITERALS):
        return repr(value)
    items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    if not isinstance(items, tuple | list):
        return None
    texts = []
    for item in items:
        if (text := _spelled(item)) is None:
            return None
        texts.append(text)
    return f"{type(value).__name__}({','.join(texts)})"


def holds(test: Callable[..., Any], *args: Any) -> Any:
    """`test(*args)`, which reads the values of tensors, or its last answer for the same keys."""
    if (call := _spelled(args)) is None:
        return test(*args)
    if (answer := _facts.pop((test, call), None)) is None:
        answer = test(*args)
    _facts[test, call] = answer
    if len(_facts) > _MOST_FACTS:
        del _facts[next(iter(_facts))]  # the one that was asked for longest ago
    return answer
