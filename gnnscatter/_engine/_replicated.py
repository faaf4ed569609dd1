"""Noticing a backward that counts a value once for each rank that holds it.

The gradient of a value that several ranks hold is the sum of what they give it. `mean_loss` gives
each its share, but a plain `.backward()` gives each the full amount. Dividing here would spoil the
programs that divide by themselves, so it is a warning.

Operations leave marks on autograd's nodes. Before each backward, the terms of the differentiated
scalar are followed down to those marks. Nothing here communicates or reads a tensor.

Compiled code is one node to autograd. So its terms are followed on the fake tensors of its trace,
and when it runs, its node is noted as one that holds a loss.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import GradientScaleWarning

_KEY, _ALSO = "gnnscatter", "gnnscatter.also"
_DIVIDED = "If you have divided by the number of ranks yourself, filter gs.GradientScaleWarning"
_SUMS = ("AddBackward0", "SubBackward0", "StackBackward0")


class Mark(enum.Flag):
    """What a tensor is, or what it is computed from."""

    NOTHING = 0
    ROWS = enum.auto()  # this rank's own
    WHOLE = enum.auto()  # equal on several ranks
    LOSS = enum.auto()  # from `mean_loss` or `count_once`, which need the full gradient
    PARAMETER = enum.auto()
    SUMMED = enum.auto()  # a parameter whose gradient DataParallel sums
    OUTPUT = enum.auto()  # of a model: rows, even if only its parameters need a gradient


_shares = threading.local()
# The latest nodes within whose forward a loss was computed: the number of each, and its `also`.
_with_loss: collections.deque[tuple[int, Callable]] = collections.deque(maxlen=256)


def mark(tensor: Tensor, kind: Mark, also: Callable[[Any], str | None] | None = None) -> Tensor:
    """Mark the tensor's node and return the tensor. `also` may find a problem below that node."""
    if torch.compiler.is_dynamo_compiling():
        _compat.while_tracing(_mark_traced, tensor, kind.name)
    elif not torch.compiler.is_compiling() and (node := _rows_of_batch(tensor).grad_fn) is not None:
        _compat.before_each_backward(_check)
        notes: Any = node.metadata
        if notes.setdefault(_KEY, kind) is kind and also is not None:
            notes[_ALSO] = also
    return tensor


def _rows_of_batch(tensor: Tensor) -> Tensor:
    """Under `vmap`, autograd knows only the whole batch."""
    if tensor.grad_fn is None and _compat.transforms_active():
        return torch.func.debug_unwrap(tensor, recurse=False)
    return tensor


def _mark_traced(fake: Tensor, kind: str) -> None:
    if fake.grad_fn is not None:
        notes: Any = fake.grad_fn.metadata
        notes.setdefault(_KEY, Mark[kind])
        _compat.when_traced(_check_traced)


def _check_traced(results: list[Tensor]) -> None:
    """Only a scalar that a loss is part of is sure to be differentiated as it is."""
    for y in results:
        below = _nodes_below(y.grad_fn) if y.grad_fn is not None and y.dim() == 0 else []
        if any(node.metadata.get(_KEY) is Mark.LOSS for node in below):
            _warn(_problem([y.grad_fn], False))


def mark_running_node(also: Callable[[Any], str | None]) -> None:
    """From an operator that computes a loss: note the node whose forward has called it."""
    _compat.before_each_backward(_check)
    _with_loss.append((_compat.next_autograd_node() - 1, also))


def mark_whole(tensor: Tensor, ranks: int) -> Tensor:
    """Mark and return a result that `ranks` ranks hold alike. A single rank counts it once."""
    return mark(tensor, Mark.WHOLE) if ranks > 1 else tensor


def mark_summed(accumulator: Any) -> None:
    """Mark the node that adds to a parameter's gradient."""
    _compat.before_each_backward(_check)
    accumulator.metadata[_KEY] = Mark.SUMMED


@contextlib.contextmanager
def counted_right() -> Iterator[None]:
    """For a backward whose gradients are shares already."""
    was, _shares.given = getattr(_shares, "given", False), True
    try:
        yield
    finally:
        _shares.given = was


def _check(outputs: tuple, accumulates: bool) -> None:
    if getattr(_shares, "given", False) or _compat.current_backward() != -1:
        return
    with _compat.without_torch_function():
        roots = [y.grad_fn for y in outputs if isinstance(y, Tensor) and y.grad_fn]
    if not torch.compiler.is_compiling():
        _warn(_problem(roots, accumulates))


def _warn(problem: str | None) -> None:
    if problem:
        warnings.warn(f"{problem}. {_DIVIDED}", GradientScaleWarning, stacklevel=5)


def _nodes_below(top: Any) -> list[Any]:
    nodes, seen = [top], {top}
    for node in nodes:
        new = [child for child in dict.fromkeys(_inputs(node)) if child not in seen]
        nodes += new
        seen.update(new)
    return nodes


def leaves_below(top: Any) -> list[Tensor]:
    return [node.variable for node in _nodes_below(top) if hasattr(node, "variable")]


def _inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _problem(roots: list[Any], accumulates: bool) -> str | None:
    pending, seen = list(roots), set(roots)
    has_loss = penalty = False
    while pending:
        node = pending.pop()
        if node.metadata.get(_KEY) is Mark.LOSS:
            has_loss = True
            if (also := node.metadata.get(_ALSO)) and accumulates and (problem := also(node)):
                return problem
            if _has_loss_below(node):
                return (
                    "the result of gs.mean_loss or gs.count_once goes through one of them again, "
                    "which divides its gradient by the number of ranks; add such terms afterwards, "
                    "as in gs.mean_loss(losses) + gs.mean_loss(penalty)"
                )
            continue
        if also := _loss_within(node):
            has_loss = True
            if accumulates and (problem := also(node)):
                return problem
        made_of, scalar = _sources(node), _compat.makes_scalar(node)
        if made_of and not made_of & (Mark.ROWS | Mark.LOSS):
            if Mark.WHOLE in made_of:
                return (
                    "a value that all ranks hold, such as a pooled result, is differentiated on "
                    "each of them, so its gradient counts once per rank; pass it through "
                    "gs.mean_loss, or gs.count_once as in "
                    "autograd.grad(gs.count_once(energy.sum()), pos)"
                )
            if scalar or node not in roots:
                penalty, has_loss = True, has_loss or (accumulates and Mark.SUMMED in made_of)
            continue
        below = _inputs(node)
        if Mark.ROWS in made_of:
            if not scalar or _KEY in node.metadata or _compat.is_custom_node(node):
                continue
            if len(below) > 1 and node.name() not in _SUMS:  # a factor of this rank's own term
                below = [child for child in below if _sources(child) & (Mark.ROWS | Mark.LOSS)]
        pending += [child for child in below if child not in seen]
        seen.update(below)
    if has_loss and penalty:
        return (
            "a term of the loss depends on parameters alone, so each rank adds its whole gradient "
            "and it counts once per rank; write gs.mean_loss(losses) + gs.mean_loss(penalty)"
        )
    return None


def _loss_within(node: Any) -> Callable | None:
    if _with_loss and _compat.is_custom_node(node):
        return dict(_with_loss).get(_compat.number_of_node(node))
    return None


def _sources(top: Any) -> Mark:
    """The marks and leaves that a node is computed from. The search ends at the first rows."""
    found, pending, seen = Mark.NOTHING, [(top, False)], {top}
    while pending and Mark.ROWS not in found:
        node, in_model = pending.pop()
        kind = node.metadata.get(_KEY)
        if kind is not None and kind is not Mark.OUTPUT:
            found |= Mark.ROWS if in_model and kind is Mark.SUMMED else kind
        elif isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaf = torch.func.debug_unwrap(leaf)  # under `torch.func`, what the caller passed
            replicated = isinstance(leaf, nn.Parameter) and not hasattr(leaf, "row_ids")
            found |= Mark.PARAMETER if replicated and not in_model else Mark.ROWS
        elif _compat.is_custom_node(node):  # our operators, and compiled code
            found |= Mark.ROWS
        else:
            below = [child for child in _inputs(node) if child not in seen]
            seen.update(below)
            pending += [(child, in_model or kind is not None) for child in below]
    return found


def _has_loss_below(top: Any) -> bool:
    pending = [(child, 0) for child in _inputs(top)]
    for node, depth in pending:
        if (kind := node.metadata.get(_KEY)) is Mark.LOSS:
            return True
        if kind is None and len(pending) < 64 and (depth < 2 or _compat.makes_scalar(node)):
            pending += [(child, depth + 1) for child in _inputs(node)]
    return False
