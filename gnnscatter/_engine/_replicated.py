"""Noticing a backward that counts a value once for each rank that holds it.

The gradient of a value that several ranks hold is the sum of what they give it. `mean_loss` gives
each its share, but a plain `.backward()` gives each the full amount. Dividing here would spoil the
programs that divide by themselves, so it is a warning. There are two ways to notice:

- Before each backward, the terms of what is differentiated are followed down to the marks that
  operations have left. Compiled code is one node to autograd, so its terms are followed on the fake
  tensors of its trace, and each of its real results gets the mark that was found.
- If there is no loss among them and one is of unknown kind, the ranks compare a digest of what they
  differentiate, in the header of the first backward of a whole value.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._control import Group, Header
from ..errors import GradientScaleWarning
from ._marks import Mark, Value, loss_just_below, sources, terms, values_below, values_of

_DIVIDED = "If you have divided by the number of ranks yourself, filter gs.GradientScaleWarning"
_WHOLE = (
    "a value that all ranks hold, such as a pooled result, is differentiated on each of them, so "
    "its gradient counts once per rank; pass it through gs.mean_loss, or gs.count_once as in "
    "autograd.grad(gs.count_once(energy.sum()), pos)"
)
_NESTED = (
    "the result of gs.mean_loss or gs.count_once goes through one of them again, which divides its "
    "gradient by the number of ranks; add such terms afterwards, as in "
    "gs.mean_loss(losses) + gs.mean_loss(penalty)"
)
_PENALTY = (
    "a term of the loss depends on parameters alone, so each rank adds its whole gradient and it "
    "counts once per rank; write gs.mean_loss(losses) + gs.mean_loss(penalty)"
)
_UNKNOWN = (
    "a term of the loss has not passed through gs.mean_loss, so it counts once per rank if all "
    "ranks hold it; write gs.mean_loss(losses) + gs.mean_loss(penalty), or for a sum over this "
    "rank's own rows, gs.count_once(gs.comm.all_reduce(term))"
)
_BITS, _ENTRIES = 31, 1024  # of a digest; and how many entries of a tensor it covers
_ONES = (1 << _BITS) - 1

_shares = threading.local()
_mean_checks: list[Callable[[Any], str | None]] = []
# What the running backward differentiates, if its kind is in doubt. It is not per thread, since
# autograd has threads of its own for GPUs.
_suspects: list[weakref.ref[Tensor]] = []


def mark(tensor: Tensor, kind: Mark) -> Tensor:
    """Mark the tensor in autograd's graph, and return it."""
    if torch.compiler.is_dynamo_compiling():
        _compat.while_tracing(_mark_traced, tensor, kind.value)
    elif not torch.compiler.is_compiling():
        _mark(_rows_of_batch(tensor), kind)
    return tensor


def mark_whole(tensor: Tensor, ranks: int) -> Tensor:
    """Mark and return a result that `ranks` ranks hold alike. A single rank counts it once."""
    return mark(tensor, Mark.WHOLE) if ranks > 1 else tensor


def mark_summed(accumulator: Any) -> None:
    """Mark the node that adds to a parameter's gradient."""
    _compat.before_each_backward(_check)
    Value(accumulator).set_mark(Mark.SUMMED)


def check_each_mean(check: Callable[[Any], str | None]) -> None:
    """Before a backward into `.grad`, it gets each `mean_loss`'s node, and may name a problem."""
    _mean_checks.append(check)


@contextlib.contextmanager
def counted_right() -> Iterator[None]:
    """For a backward whose gradients are shares already."""
    was, _shares.given = getattr(_shares, "given", False), True
    try:
        yield
    finally:
        _shares.given = was


def compare_header(group: Group, call: Header, origin: int) -> None:
    """Collective. `check_collective`, for a call that may be the backward of a whole value.

    The ranks' flags are ORed. Each sends a digest beside its complement, so the result is a rank's
    own only if all have sent the same. All ones stand for no digest.
    """
    digest = _take_digest() if origin and group.size > 1 else None
    flags = _ONES << _BITS | _ONES if digest is None else digest << _BITS | digest ^ _ONES
    group.check_collective(call, origin, flags)
    if digest is not None and group.flags == flags:
        _warn(_WHOLE)


def _take_digest() -> int | None:
    """Of what the running backward differentiates, unless a loss is in it. Once per backward."""
    if not _suspects or _compat.current_backward() == -1:
        return None
    roots = [y for suspect in _suspects if (y := suspect()) is not None]
    _suspects.clear()
    if not roots or any(Mark.LOSS in value.mark for value in values_below(values_of(roots))):
        return None
    with _compat.without_torch_function(), _compat.without_transforms():
        plain = [torch.func.debug_unwrap(y).detach() for y in roots]
        text = repr([(y.shape, y.reshape(-1)[:_ENTRIES].tolist()) for y in plain])
    return zlib.crc32(text.encode()) & _ONES


def _mark(tensor: Tensor, kind: Mark) -> None:
    for value in values_of([tensor]):
        _compat.before_each_backward(_check)
        value.set_mark(kind)


def _rows_of_batch(tensor: Tensor) -> Tensor:
    """Under `vmap`, autograd knows only the whole batch."""
    if tensor.grad_fn is None and _compat.transforms_active():
        return torch.func.debug_unwrap(tensor, recurse=False)
    return tensor


def _mark_traced(fake: Tensor, kind: int) -> None:
    for value in values_of([fake]):
        value.set_mark(Mark(kind))
        _compat.when_traced(_check_traced)


def _check_traced(results: list, inputs: list) -> Callable[[Sequence], None]:
    """Returns the function that marks the real results."""
    values = {place: value for place, y in enumerate(results) for value in values_of([y])}
    kinds = {place: kind for place, value in values.items() if (kind := _summary(value))}
    # Later calls may pass other kinds of input, so these marks only serve the warning.
    for fake, real in inputs:
        for theirs, ours in zip(values_of([real]), values_of([fake]), strict=False):
            ours.set_mark(_summary(theirs) or sources(theirs))
    for place, kind in kinds.items():
        # Only a scalar that a loss is part of is sure to be differentiated as it is.
        if Mark.LOSS in kind and values[place].is_scalar:
            _warn(_examine([values[place]], False)[0])

    def mark_results(real: Sequence) -> None:
        for place, kind in kinds.items():
            _mark(real[place], kind)

    return mark_results


def _summary(value: Value) -> Mark:
    """The one mark that stands for all terms of a value."""
    kinds = [made_of for _, made_of in terms([value])]
    if losses := [kind for kind in kinds if Mark.LOSS in kind]:
        return max(losses, key=lambda kind: Mark.MEAN in kind)
    if any(map(_is_whole, kinds)):
        return Mark.WHOLE
    return Mark.ROWS if Mark.ROWS in kinds else Mark.NOTHING


def _is_whole(made_of: Mark) -> bool:
    return Mark.WHOLE in made_of and not made_of & (Mark.UNKNOWN | Mark.ROWS)


def _check(outputs: tuple, accumulates: bool) -> None:
    if _compat.current_backward() != -1 or torch.compiler.is_compiling():
        return
    _suspects.clear()
    if getattr(_shares, "given", False):
        return
    problem, in_doubt = _examine(values_of(outputs), accumulates)
    if in_doubt:
        _suspects.extend(weakref.ref(y) for y in outputs if type(y) is Tensor)
    _warn(problem)


def _warn(problem: str | None) -> None:
    if problem:
        warnings.warn(f"{problem}. {_DIVIDED}", GradientScaleWarning, stacklevel=5)


def _examine(roots: list[Value], accumulates: bool) -> tuple[str | None, bool]:
    """What is wrong with differentiating these, if anything; and whether only a digest can tell."""
    found, beside_a_loss = Mark.NOTHING, None
    for value, made_of in terms(roots):
        found |= made_of
        if Mark.LOSS in made_of:
            if problem := _problem_of_loss(value, accumulates):
                return problem, False
        elif _is_whole(made_of):
            return _WHOLE, False
        elif made_of and Mark.ROWS not in made_of and (value.is_scalar or value not in roots):
            if accumulates and Mark.SUMMED in made_of and Mark.UNKNOWN not in made_of:
                return _PENALTY, False
            beside_a_loss = _UNKNOWN if Mark.UNKNOWN in made_of else _PENALTY
    if Mark.LOSS in found:
        return beside_a_loss, False
    return None, Mark.UNKNOWN in found


def _problem_of_loss(value: Value, accumulates: bool) -> str | None:
    for check in _mean_checks if accumulates and Mark.MEAN in value.mark else ():
        if problem := check(value.node):
            return problem
    # Compiled code may just add to an earlier loss. Its own terms were examined in its trace.
    return _NESTED if value.is_ours and loss_just_below(value) else None
