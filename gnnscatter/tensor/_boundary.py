"""The way from the user's code into a rule, and back.

A rule computes on this rank's rows with the true adjoint of each communication, so in it a value
that all ranks hold gets a share of its gradient from each. Here such operands and results pass the
steps that make the gradient whole. Rules that call each other cross only once.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat import (
    in_a_functions_backward,
    in_a_functions_forward,
    next_autograd_node,
    replacing_parameters,
    transforms_active,
    version,
    with_torch_function,
    without_modes,
    without_torch_function,
)
from .._gradients import PLAIN, SHARE, WHOLE, Gradient, convert, note_local_code, stop_searches_at
from .._level import gives_shares, level
from ..comm import CLAIMS
from ._arrays import EXPORTED, refill_arrays
from ._rank_local import RankLocalWhole, as_shares, rank_local_whole
from ._rows import locals_in, raise_unsupported, running_modules
from ._tensor import DistTensor, RowShardedTensor, WholeTensor
from ._trees import map_tensors, tensors_in

# By its memory, each copy that stands for a view: the rows it was taken from, and their version.
_copies: weakref.WeakKeyDictionary[Any, tuple[Tensor, int]] = weakref.WeakKeyDictionary()
#: By their memory, the aliases through which formulas read rows. Each value holds them weakly.
READERS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def run_rule(rule: Callable, args: tuple, kwargs: dict[str, Any], written: Any = None) -> Any:
    """`rule(*args, **kwargs)`, which may change the tensors in `written`. Collective as it is."""
    if level.inside_rule:
        return rule(*args, **kwargs)
    if transforms_active():
        raise_unsupported("a transform of torch.func (autograd.grad is exact)")
    return _across(rule, args, kwargs, written, SHARE)


def run_on_whole(function: Callable, args: tuple, kwargs: dict, written: Any = None) -> Any:
    """The same for a function of whole tensors alone, which all ranks compute alike."""

    def plainly(*args: Any, **kwargs: Any) -> Any:
        with without_torch_function():
            return function(*args, **kwargs)

    if level.inside_rule:
        return plainly(*args, **kwargs)
    return _across(plainly, args, kwargs, written, WHOLE)


def run_with_parameters(
    module: nn.Module, rule: Callable, args: tuple, run: Callable = run_rule
) -> Any:
    """`run(rule, args)`, in which the module's parameters are operands too."""
    if level.inside_rule:
        return rule(*args)
    parameters = list(module.parameters())
    shaped = [p for p in parameters if not nn.parameter.is_lazy(p)]
    theirs = [p for p in shaped if isinstance(p, DistTensor) or not hasattr(p, "row_ids")]

    def replacing(args: tuple, ours: list[Tensor]) -> Any:
        with replacing_parameters(module, dict(zip(map(id, theirs), locals_in(ours), strict=True))):
            if run is run_rule and len(shaped) < len(parameters):  # the others are no operands
                return with_unseen_parameters(rule, args, {})
            return rule(*args)

    return run(replacing, (args, theirs), {})


def on_own_rows(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """In a rule: run the user's code on plain rows. The parameters that it uses become operands."""
    with with_torch_function(), WholeClosure():
        return with_unseen_parameters(function, args, kwargs)


def with_unseen_parameters(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call it, and note those that it has used as they are, such as in an autograd.Function."""
    for x in (inputs := locals_in(tensors_in((args, kwargs)))):
        if x.grad_fn is not None:
            stop_searches_at(x.grad_fn)
    results = function(*args, **kwargs)
    for y in () if gives_shares() else locals_in(tensors_in(results)):
        note_local_code(y, inputs)
    return results


class WholeClosure(TorchFunctionMode):
    """Gives each torch function, in place of whole tensors, the ones that rules compute with.

    These are `tensors`; or without any, each parameter and whole DistTensor that turns up.
    """

    def __init__(self, tensors: list[Tensor] | None = None) -> None:
        super().__init__()
        self._is_open, self._given = tensors is None, list(tensors or ())
        with without_torch_function():
            self._ours = _entered(self._given, [], SHARE)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._operand, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _operand(self, x: Tensor) -> Tensor:
        is_whole = type(x) is nn.Parameter or isinstance(x, WholeTensor)
        if self._is_open and is_whole and id(x) not in self._ours and torch.is_grad_enabled():
            self._given.append(x)  # so that no other tensor takes its id
            with without_torch_function():
                self._ours |= _entered([x], [], SHARE)
        return self._ours.get(id(x), x)


def for_rank_local_code(x: Tensor) -> Tensor:
    """Not collective. A whole DistTensor as rank-local code has it. Others stay as they are."""
    if not isinstance(x, WholeTensor):
        return x
    with without_torch_function():
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x.plain()
        (shares,) = convert([x], _gradient_of(x), SHARE, "to rank-local code")
        return rank_local_whole(shares, "graph", False)


def as_whole(x: Tensor) -> Tensor:
    """Make a new plain tensor, which gets its whole gradient, say so."""
    x.__class__ = WholeTensor
    return x


def _across(rule: Callable, args: tuple, kwargs: dict, written: Any, inner: Gradient) -> Any:
    operands, targets = tensors_in((args, kwargs)), tensors_in(written)
    with without_torch_function():
        if _copies:
            _check_copies(operands, targets)
        if READERS and targets:
            for x in targets:
                spare_readers(x)
        ours = _entered(operands, targets, inner)
    if ours:
        args, kwargs = map_tensors(lambda x: ours.get(id(x), x), (args, kwargs))
    level.inside_rule, level.first_node = True, next_autograd_node()
    try:
        if level.call is None:
            results = rule(*args, **kwargs)
        else:
            with without_modes(level.call):
                results = rule(*args, **kwargs)
    except Exception as error:
        if getattr(error, "is_on_all_ranks", False):
            CLAIMS.clear()  # the rank with the bad input has made fewer
        raise
    finally:
        level.inside_rule, level.first_node = False, math.inf
    with without_torch_function():
        for x in targets:
            _write_back(x, ours.get(id(x), x), inner)
        theirs = {id(ours.get(id(x), x)): x for x in operands}
        return map_tensors(lambda y: theirs[id(y)] if id(y) in theirs else _left(y, inner), results)


def _entered(operands: list[Tensor], targets: list[Tensor], inner: Gradient) -> dict[int, Tensor]:
    """By their ids, what the rule gets in place of operands."""
    learning, call = torch.is_grad_enabled(), level.call
    ours: dict[int, Tensor] = {}
    crossing: dict[Gradient, dict[int, Tensor]] = {}
    for x in operands:
        if isinstance(x, RowShardedTensor):
            if (settled := x.settled()) is not x:
                ours[id(x)] = settled
            if x.gives_shares and learning and not gives_shares():
                x.gives_shares = False
                note_local_code(x.own)
        elif not (learning and x.requires_grad):
            if inner is SHARE and isinstance(x, DistTensor):
                ours[id(x)] = x.as_subclass(Tensor)
        elif isinstance(x, RankLocalWhole):
            ours[id(x)] = as_shares(x)
            if inner is WHOLE:
                ours[id(x)] = convert([ours[id(x)]], SHARE, WHOLE, "from rank-local code")[0]
        elif inner is SHARE and call is not None and (shared := call.for_rows(x)) is not None:
            ours[id(x)] = shared
        elif (outer := _gradient_of(x)) is not inner:
            crossing.setdefault(outer, {})[id(x)] = x
    for outer, found in crossing.items():
        ours.update(zip(found, convert(list(found.values()), outer, inner), strict=True))
    if learning and targets and any(_needs_gradient(x) for x in operands):
        for x in targets:
            if x.requires_grad and x.is_leaf and id(x) in ours:
                raise RuntimeError(
                    "a leaf Variable that requires grad is being used in an in-place operation."
                )
            if not isinstance(x, RowShardedTensor) and _gradient_of(x) is not inner:
                ours[id(x)] = ours.get(id(x), x).clone()
    return ours


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad or (isinstance(x, RowShardedTensor) and x.outline.requires_grad)


def _gradient_of(x: Tensor) -> Gradient:
    if isinstance(x, RankLocalWhole):
        return SHARE
    if gives_shares() and not isinstance(x, WholeTensor):
        return SHARE
    if isinstance(x, nn.Parameter):
        return PLAIN
    if isinstance(x, WholeTensor):
        return WHOLE
    # The gradient of a whole value reaches such code as a plain tensor.
    return WHOLE if x.grad_fn is not None and in_a_functions_backward() else PLAIN


def _write_back(x: Tensor, ours: Tensor, inner: Gradient) -> None:
    """The rule has changed `ours`, which is `x`, a view of it, or a copy."""
    if isinstance(x, RowShardedTensor):
        torch.autograd.graph.increment_version(x)
        x.settled() if torch.is_grad_enabled() else x.note_version()
        if EXPORTED:
            refill_arrays(x)
    elif ours is not x and ours.requires_grad and ours.untyped_storage() is not x.untyped_storage():
        x.copy_(convert([ours], inner, _gradient_of(x))[0])


def _left(y: Tensor, inner: Gradient) -> Tensor:
    if isinstance(y, RowShardedTensor):
        if not y.outline.requires_grad:
            return y
        y.gives_shares = level.call is not None and level.call.gives_shares
        return y.settled()
    if type(y) is not Tensor:
        return y
    if inner is SHARE and gives_shares():
        if in_a_functions_forward():
            raise_unsupported("an autograd.Function that combines the rows of several edges")
        return y if level.call is None else rank_local_whole(y, "graph", False)
    outer = WHOLE if y.layout is torch.strided else PLAIN
    if outer is not inner and y.requires_grad and torch.is_grad_enabled():
        (y,) = convert([y], inner, outer)
    return as_whole(y) if outer is WHOLE else y


def spare_readers(x: Tensor) -> None:
    """With torch functions off, before `x` is changed. Formulas keep the values it has now."""
    if isinstance(memory := _memory_of(x), torch.UntypedStorage):
        for alias in list(READERS.pop(memory, {}).values()):
            with torch.inference_mode(alias.is_inference()):
                alias.data = alias.data.clone()


def note_copy(copy: Tensor, source: RowShardedTensor) -> None:
    """One process would have got a view. The two differ only once either is changed in place."""
    with without_torch_function():
        seen = 0 if source.own.is_inference() else version(source.own)
        _copies[locals_in(copy).untyped_storage()] = source.own.detach(), seen


def is_copy(x: Tensor) -> bool:
    with without_torch_function():
        return _memory_of(x) in _copies


def _memory_of(x: Tensor) -> Any:
    x = x.outline if isinstance(x, RowShardedTensor) else x
    return x.untyped_storage() if x.layout is torch.strided and not transforms_active() else x.shape


def _check_copies(operands: list[Tensor], targets: list[Tensor]) -> None:
    for x in operands:
        if _memory_of(x) in _copies:
            source, seen = _copies[_memory_of(x)]
            is_stale = seen != (0 if source.is_inference() else version(source))
            if is_stale or any(x is target for target in targets):
                raise NotImplementedError(
                    "a slice or a single row of rows that lie apart is a copy, where one process "
                    "has a view, so a change in place of one does not reach the other; in "
                    f"{running_modules()}, assign to it, as in x[a:b] = x[a:b] + 1, or take "
                    "x[a:b].clone()"
                )
    for x in targets:  # inference tensors have no version
        for memory, (source, _) in list(_copies.items()):
            if source.is_inference() and source.untyped_storage() is _memory_of(x):
                _copies[memory] = source, -1
