"""From a torch function that meets a DistTensor to its rule, or else to the whole tensors."""

from __future__ import annotations

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat import (
    is_missing_memory,
    is_script_method,
    transforms_active,
    version,
    weighted_l1_loss,
)
from .._job import current_job
from .._level import level
from ..comm import CLAIMS, check_claims
from ..tensor import (
    Count,
    DistTensor,
    Layout,
    RankLocalWhole,
    RowShardedTensor,
    Unsupported,
    WholeTensor,
    for_rank_local_code,
    map_tensors,
    note_array,
    note_copy,
    raise_unsupported,
    rows_of,
    run_on_whole,
    run_rule,
    splits_in,
    tensors_in,
    whole,
    written_by,
)
from ._counted import FILLED, UNUSED, has_unused, make_plain, settle, sized_by_a_count
from ._operands import check_plain_operands
from ._script import interpret
from ._table import DIRECT, FACTORIES, Rule, name_of, rule_for

UNSEEN = "rows in code that torch cannot see into, such as a C++ extension, DLPack or TorchScript"
_MANY_ELEMENTS = 1 << 22
# These do not ask their arguments whether they have a rule.
_SPARSE = {getattr(torch, f"sparse_{kind}_tensor") for kind in ("coo", "csr", "csc", "compressed")}
_READING = ("numpy", "tolist", "__array__")  # which users call in order to have the whole


def dispatch(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if UNUSED and not level.inside_rule:
        if isinstance(settled := settle(func, args, kwargs), Tensor):
            return settled
        args, kwargs = settled
        if callable(func) and not any(isinstance(x, DistTensor) for x in tensors_in(settled)):
            return func(*args, **kwargs)
    if (direct := DIRECT.get(func)) is not None:
        return direct(func, *args, **kwargs)
    if (loss := weighted_l1_loss(func, args, kwargs)) is not None:
        return loss
    if is_script_method(func):
        return interpret(func, args, kwargs)
    operands, written = tensors_in((args, kwargs)), written_by(func, args, kwargs)
    if any(isinstance(x, RowShardedTensor) for x in operands):
        check_plain_operands(func, operands, written)
        if not CLAIMS or level.inside_rule:
            return run_rule(_on_rows, (func, *args), kwargs, written)
        calls = current_job().graph.calls
        result = run_rule(_on_rows, (func, *args), kwargs, written)
        if current_job().graph.calls != calls and not splits_in(result):  # rows have become whole
            check_claims(wait=name_of(func) in _READING)
        return result
    if any(isinstance(x, RankLocalWhole) for x in operands) and type(written) is not WholeTensor:
        args, kwargs = map_tensors(for_rank_local_code, (args, kwargs))
        return func(*args, **kwargs)
    return run_on_whole(func, args, kwargs, written)


DistTensor.dispatch = dispatch


def _on_rows(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _by_its_rule(func, args, dict(kwargs))
    except Unsupported:
        # In a call on plain rows, a result that was made whole could be taken for such rows.
        if level.call is not None and level.call.is_rank_local:
            raise
    return _on_whole_tensors(func, args, kwargs)


def _by_its_rule(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None:
        raise_unsupported(f"{name_of(func)} with out=")
    if (found := rule_for(func)) is None:
        raise_unsupported(str(func) if type(func).__module__ == "torch._ops" else name_of(func))
    if "axis" in kwargs:  # torch also takes NumPy's names
        kwargs["dim"] = kwargs.pop("axis")
    if "keepdims" in kwargs:
        kwargs["keepdim"] = kwargs.pop("keepdims")
    if not args and (first := next((k for k in ("condition", "input") if k in kwargs), None)):
        args = (kwargs.pop(first),)
    return _apply(found, func, args, kwargs)


def _apply(found: Rule, func: Any, args: tuple, kwargs: dict) -> Any:
    try:
        return found(func, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(found).bind(func, *args, **kwargs)
        except TypeError:
            raise_unsupported(
                f"{name_of(func)} with these arguments (try passing its tensors by position)"
            )
        raise


def _on_whole_tensors(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Collective. Every rank gets all rows, and does what one process would."""
    spread = {id(x): x for x in splits_in(args, kwargs)}
    if name_of(func) not in _READING and any(x.numel() > _MANY_ELEMENTS for x in spread.values()):
        warnings.warn(
            f"{name_of(func)} needs all rows of a large DistTensor on every rank, which takes as "
            "much memory as in one process",
            stacklevel=1,
        )
    # A clone, since the result of a gather may be a view that cannot be changed in place.
    with (
        torch.inference_mode(False)
        if torch.is_inference_mode_enabled()
        else contextlib.nullcontext()
    ):
        wholes = {key: whole(x).clone() for key, x in spread.items()}
    written = [id(x) for x in splits_in(written_by(func, args, kwargs))]
    args, kwargs = map_tensors(lambda x: wholes.get(id(x), x), (args, kwargs))
    results = func(*args, **kwargs)
    for key, x in spread.items():
        if wholes[key].shape != x.shape:
            raise NotImplementedError(
                f"the shape of rows cannot change in place, but {name_of(func)} changes it; "
                "use the function without the underscore, and assign its result"
            )
        if key in written or version(wholes[key]):
            x.own.copy_(rows_of(wholes[key], x.rows, x.axis))

    if isinstance(results, np.ndarray) and isinstance(results.base, Tensor):
        note_array(results, args[0], *spread.values())

    def result(y: Tensor) -> Tensor:
        for key, copy in wholes.items():
            if y is copy:
                return spread[key]
            if y.layout is torch.strided and y.untyped_storage() is copy.untyped_storage():
                note_copy(y, spread[key])
        return y

    return map_tensors(result, results)


class RowShardingMode(TorchFunctionMode):
    """Lets the rules see calls such as `torch.zeros(x.size(0))`, which have no tensor argument."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[int, Layout] = {}

    def settle_new_tensors(self) -> None:
        """When the model's code ends: those that it has made, and not used, are plain."""
        for x in list(UNUSED.values()) if UNUSED else ():
            make_plain(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (loss := weighted_l1_loss(func, args, kwargs)) is not None:
            return loss
        is_filling = func in FILLED and not level.inside_rule
        if is_filling and (made := sized_by_a_count(func, args, kwargs, self.layouts)) is not None:
            return made
        if not level.inside_rule and has_unused((args, kwargs)):  # `types` may not show it
            return dispatch(func, args, kwargs)
        if RowShardedTensor in types or WholeTensor in types:
            if func not in FACTORIES or RowShardedTensor in types or not _has_count(args, kwargs):
                return dispatch(func, args, kwargs)
        elif func in _SPARSE and any(isinstance(x, DistTensor) for x in tensors_in((args, kwargs))):
            return dispatch(func, args, kwargs)
        elif transforms_active():
            _check_none_transformed(args, kwargs)
        if func in FACTORIES and _has_count(args, kwargs):
            made = run_rule(FACTORIES[func], (func, *args), dict(kwargs))
            if made is not None:
                return made
        return func(*args, **kwargs)


def _has_count(args: tuple, kwargs: dict[str, Any]) -> bool:
    given = (*args, *kwargs.values())
    sizes = (n for value in given for n in (value if isinstance(value, tuple | list) else [value]))
    return any(isinstance(n, Count) for n in sizes)


def _check_none_transformed(*values: Any) -> None:
    """`torch.func` wraps a split tensor in one that looks plain."""
    for x in tensors_in(values):
        if type(x) is Tensor and isinstance(torch.func.debug_unwrap(x), RowShardedTensor):
            raise_unsupported("a transform of torch.func (autograd.grad is exact)")


@contextlib.contextmanager
def naming_unseen_code() -> Iterator[None]:
    """Add the module's name and the fix to torch's error for reading a split tensor's memory."""
    try:
        yield
    except RuntimeError as error:
        if not is_missing_memory(error):
            raise
        inward = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        raise_unsupported(UNSEEN, reversed(inward))
