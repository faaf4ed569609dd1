"""Whose code this thread is running: the user's, a parallelized model's, or a rule's."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from ._compat import running_node

GIVES_SHARES = "gnnscatter: gives shares"  # the key in such a Function's node


class ModelCall(Protocol):
    """One call of a parallelized model."""

    #: Whether it was given this rank's plain rows, and so returns such rows.
    is_rank_local: bool
    #: Whether plain tensors get shares of their gradients, as from a message on plain rows.
    gives_shares: bool
    #: By their number of rows, the layouts that its code has been given or has counted.
    layouts: dict[int, Any]

    def for_rows(self, parameter: Tensor) -> Tensor | None:
        """The parameter as rules use it, if it shares the model's one step of the backward."""


class _Level(threading.local):
    call: ModelCall | None = None
    inside_rule = False
    first_node = math.inf  # the number of the first node that the running rule gives autograd


level = _Level()
#: On any thread. While it is empty, compiled code and hot paths need not look at `level`.
MODEL_CALLS: list[ModelCall] = []


def gives_shares() -> bool:
    """Whether this is a message function on plain rows, or the backward of a Function in one."""
    if level.call is not None:
        return level.call.gives_shares
    return (node := running_node()) is not None and GIVES_SHARES in node.metadata


def in_model_code() -> bool:
    """Whether the caller is code of a parallelized model, where every plain tensor is whole."""
    return bool(MODEL_CALLS) and level.call is not None and not level.inside_rule


@contextlib.contextmanager
def running(call: ModelCall | None) -> Iterator[None]:
    """The block is that call's code, or with None the user's own."""
    before = level.call, level.inside_rule
    level.call, level.inside_rule = call, False
    if call is not None:
        MODEL_CALLS.append(call)
    try:
        yield
    finally:
        level.call, level.inside_rule = before
        if call is not None:
            MODEL_CALLS.remove(call)


@contextlib.contextmanager
def inside_rule() -> Iterator[None]:
    """For our code on plain rows that uses a rule's helpers, and sees to gradients itself."""
    before, level.inside_rule = level.inside_rule, True
    try:
        yield
    finally:
        level.inside_rule = before
