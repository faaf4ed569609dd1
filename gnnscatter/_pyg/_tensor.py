"""A tensor that holds this rank's rows and behaves as the whole, and how its rules are found."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat import (
    aten_overloads,
    function_modes,
    functions_named,
    is_forward_grad_enabled,
    is_missing_memory,
    is_pointwise_operator,
    swap_contents,
    transforms_active,
    tree_leaves,
    tree_map_only,
    version,
    without_memory,
    without_torch_function,
)
from .._engine import Plan
from .._job import current_job
from .._parallel import ShardedParameter
from ..graph import DistGraph
from ..ops import dist_gather, recomputing
from ._layout import Layout
from ._provenance import pass_on

Rule = Callable[..., Any]
# Keyed on torch's functions themselves. Another function of the same name has no rule.
RULES: dict[Any, Rule] = {}
# Asked also when no argument is split. None declines; NotImplemented stands for a result of None.
ALWAYS: dict[Any, Rule] = {}
_OF_THE_PARAMETER = "device dtype requires_grad __hash__ is_leaf grad"
_SAME_ON_ALL_SHARDS = {f for name in _OF_THE_PARAMETER.split() for f in functions_named(name)}
_UNSEEN = (
    "rows in code that torch cannot see into, such as a C++ extension, DLPack or torch.Tensor(x)"
)
_thread = threading.local()


class Count(int):
    """The size of a split dimension. A tensor made with this size is split in the same way."""

    layout: Layout

    def __reduce__(self) -> tuple:
        return int, (int(self),)


class RowShardedTensor(Tensor):
    """To Python this is the tensor of all ranks' rows. The rules compute on `local`, this rank's.

    It has no memory itself, so code that gets past the rules raises, where it would have taken this
    rank's rows for all. A plain tensor that meets one is taken to be whole, and equal on all ranks.
    """

    local: Tensor
    rows: Layout
    axis: int
    graph: DistGraph | None = None  # if this is a graph's edge_index
    kept = False  # whether a forward hook has had it. Outside the model it then is just `local`.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_ruling():  # outside the model, since its mode comes first
            if not recomputing() and all(x.kept for x in splits_in(args, kwargs)):
                with without_torch_function():
                    if RULES.get(func) is not RULES[Tensor.dim]:
                        args, kwargs = locals_in((args, kwargs))
                    return func(*args, **kwargs)
            if not is_forward_grad_enabled():
                _check_autograd_function()
        return _dispatch(func, True, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        refuse(_UNSEEN)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:  # torch asks no subclass about it
        return _dispatch(Tensor.set_, True, (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("num_nodes", "num_edges", "shifts", "unit_shifts") and self.graph is not None:
            value = getattr(self.graph, name)
            return split(value, self.rows, 0) if isinstance(value, Tensor) else value
        hint = "; inside a parallelized model, a DistGraph is its edge_index" * bool(self.graph)
        raise AttributeError(f"a tensor has no attribute {name!r}{hint}")


class Splitting(TorchFunctionMode):
    """Lets the rules see calls such as `torch.zeros(x.size(0))`, which have no tensor argument.

    Attributes:
        may_train: whether the model may call `backward`.
        in_hooks: how many forward hooks are running.
        hooked: weak references to the split tensors that they have got or made.
        copies: for each slice that had to be copied, both tensors and their versions.
    """

    def __init__(self, as_rows: Callable[[Any], RowShardedTensor]) -> None:
        super().__init__()
        self.as_rows, self.may_train, self.in_hooks = as_rows, False, 0
        self.hooked: list[weakref.ref[RowShardedTensor]] = []
        self.copies: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `types` misses the arguments that torch reads as data, such as that of `torch.tensor`.
        kwargs = kwargs or {}
        values = (*args, *kwargs.values())
        splits = RowShardedTensor in types or _holds(values, RowShardedTensor)
        if _holds(values, ShardedParameter) and func not in _SAME_ON_ALL_SHARDS:
            args, kwargs = tree_map_only(ShardedParameter, self.as_rows, (args, kwargs))
            splits = True
        if transforms_active():
            _check_none_transformed(values)
        outer, _thread.mode = current_mode(), self
        try:
            results = _dispatch(func, splits, args, kwargs)
        finally:
            _thread.mode = outer
        if self.in_hooks:
            self.keep(results)
        return results

    def keep(self, values: Any) -> None:
        for x in splits_in(values):
            x.kept = True
            self.hooked.append(weakref.ref(x))

    def hand_over(self) -> None:
        """After the call: give what hooks have kept the memory and the history of its rows."""
        with without_torch_function(), torch.enable_grad():
            for x in {id(x): x for ref in self.hooked if (x := ref()) is not None}.values():
                swap_contents(x, x.local.as_subclass(Tensor))
        self.hooked.clear()


def _check_none_transformed(values: tuple) -> None:
    """`torch.func` wraps a split tensor in one that looks plain."""
    for x in tree_leaves(values):
        if type(x) is Tensor and isinstance(torch.func.debug_unwrap(x), RowShardedTensor):
            refuse("a transform of torch.func (autograd.grad is exact)")


@contextlib.contextmanager
def refusing_unseen_code() -> Iterator[None]:
    """Add the module's name and the fix to torch's error for reading a split tensor's memory."""
    try:
        yield
    except RuntimeError as error:
        if not is_missing_memory(error):
            raise
        inward = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        refuse(_UNSEEN, reversed(inward))


def current_mode() -> Splitting | None:
    """In a rule: that of the model whose code has called it."""
    return getattr(_thread, "mode", None)


def _holds(values: tuple | list, kind: type) -> bool:
    for value in values:
        if _holds(value, kind) if isinstance(value, tuple | list) else isinstance(value, kind):
            return True
    return False


def in_model_code() -> Splitting | None:
    """The mode, if the caller is code of a parallelized model, and not ours."""
    modes = () if _is_ruling() else reversed(function_modes())
    return next((mode for mode in modes if isinstance(mode, Splitting)), None)


def splitting() -> bool:
    """Whether the caller is code of a parallelized model, or is called by it past the rules."""
    return any(isinstance(mode, Splitting) for mode in function_modes())


def _is_ruling() -> bool:
    return getattr(_thread, "ruling", False)


@contextlib.contextmanager
def ruling(ours: bool) -> Iterator[None]:
    """Whether the code of the block is the bridge's own."""
    was, _thread.ruling = _is_ruling(), ours
    outer, _thread.mode = current_mode(), current_mode() if ours else None
    try:
        yield
    finally:
        _thread.ruling, _thread.mode = was, outer


def _dispatch(func: Any, splits: bool, args: tuple, kwargs: dict) -> Any:
    if not splits and func not in ALWAYS:
        return func(*args, **kwargs)
    was, _thread.ruling = _is_ruling(), True
    try:
        if func in ALWAYS and (made := ALWAYS[func](func, *args, **kwargs)) is not None:
            return None if made is NotImplemented else made
        if not splits:
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:
            refuse(f"{name_of(func)} with out=")
        if (found := rule_for(func)) is None:
            refuse(str(func) if type(func).__module__ == "torch._ops" else name_of(func))
        if "axis" in kwargs:  # torch also takes NumPy's names
            kwargs["dim"] = kwargs.pop("axis")
        if "keepdims" in kwargs:
            kwargs["keepdim"] = kwargs.pop("keepdims")
        if not args and (first := next((k for k in ("condition", "input") if k in kwargs), None)):
            args = (kwargs.pop(first),)
        return _apply(found, func, args, kwargs)
    finally:
        _thread.ruling = was


def _apply(found: Rule, func: Any, args: tuple, kwargs: dict) -> Any:
    try:
        return found(func, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(found).bind(func, *args, **kwargs)
        except TypeError:
            refuse(f"{name_of(func)} with these arguments (try passing its tensors by position)")
        raise


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return ("set " if name == "__set__" else "") + func.__self__.__name__
    return "autograd.grad" if func is torch.autograd.grad else name.removeprefix("special_")


def rule_for(func: Any) -> Rule | None:
    return (
        RULES.get(func) or ALWAYS.get(func) or (RULES[torch.add] if _is_pointwise(func) else None)
    )


@functools.lru_cache(maxsize=4096)
def _is_pointwise(func: Any) -> bool:
    if func not in functions_named(name := name_of(func)):
        return is_pointwise_operator(func)
    if name.removesuffix("_") == "leaky_relu":  # torch 2.11 doesn't tag it
        return True
    return any(map(is_pointwise_operator, aten_overloads(name.removesuffix("_"))))


def rule(names: str, table: dict[Any, Rule] = RULES) -> Callable[[Rule], Rule]:
    """Register `function(func, *args, **kwargs)` for torch's functions of these names."""

    def register(function: Rule) -> Rule:
        for name in [names] if names.startswith("set ") else names.split():
            found = functions_named(name)
            assert found, f"torch has no function {name}"
            table.update(dict.fromkeys(found, function))
        return function

    return register


def _frames() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _check_autograd_function() -> None:
    """Outside the model it would get a tensor with no history, and drop its gradient."""
    for frame in _frames():
        if frame.f_code is torch.autograd.Function.apply.__func__.__code__:  # type: ignore[attr-defined]
            if splits_in(frame.f_locals["args"]):
                refuse(f"the autograd.Function {frame.f_locals['cls'].__name__}")
            return


def refuse(what: str, left: Iterable[Any] = ()) -> NoReturn:
    """All ranks run the same code on the same shapes, so all of them arrive here.

    `left` are the frames that an exception has left on its way here, the innermost first.
    """
    owners = (frame.f_locals.get("self") for frame in (*left, *_frames()))
    names = dict.fromkeys(type(owner).__name__ for owner in owners if isinstance(owner, nn.Module))
    raise NotImplementedError(
        f"{' in '.join(names) or 'this code'} uses {what}, which gs.parallelize cannot compute "
        "exactly on rows that are spread over ranks; if its module treats each row alone, name "
        "that in gs.parallelize(model, row_wise=[...]), or else move the step out of the "
        "parallelized module, where it can be written with gs.dist_gather and gs.dist_scatter"
    )


def split(local: Tensor, rows: Layout, axis: int) -> RowShardedTensor:
    """On a view of `local`, so that `requires_grad_` and the like leave the caller's tensor be."""
    with without_torch_function():
        view = local.as_subclass(Tensor)
    pass_on(local, view)
    return standing_for(view, rows, axis)


def standing_for(local: Tensor, rows: Layout, axis: int) -> RowShardedTensor:
    """On `local` itself."""
    with without_torch_function():
        result = without_memory(RowShardedTensor, replaced(local.shape, axis, rows.total), local)
    result.local, result.rows, result.axis = local, rows, axis
    return result


def locals_in(values: Any) -> Any:
    """The same structure, with this rank's rows for each split tensor."""
    return tree_map_only(RowShardedTensor, lambda x: x.local, values)


def split_all(results: Any, rows: Layout, axis: int) -> Any:
    return tree_map_only(Tensor, lambda local: split(local, rows, axis), results)


def splits_in(*values: Any) -> list[RowShardedTensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, RowShardedTensor)]


def shape_of(x: Tensor) -> torch.Size:
    if not isinstance(x, RowShardedTensor):
        return x.shape
    count = Count(x.rows.total)
    count.layout = x.rows
    with without_torch_function():
        return torch.Size(replaced(x.local.shape, x.axis, count))


def replaced(values: Any, place: int, value: Any) -> list:
    return [*values[:place], value, *values[place + 1 :]]


def graph_of(edge_index: object) -> DistGraph | None:
    """The graph, if this is its edge_index and has not been changed."""
    if not isinstance(edge_index, RowShardedTensor) or edge_index.graph is None:
        return None
    return None if version(edge_index.local) else edge_index.graph


def on_mesh(collective: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Collectives need the mesh's device, but a model on a GPU may also make host tensors."""
    return collective(x.to(current_job().device), *args, **kwargs).to(x.device)


def whole(x: Any) -> Any:
    """Collective, if `x` is split. All rows on every rank."""
    if not isinstance(x, RowShardedTensor):
        return x
    return rows_at(x, torch.arange(x.rows.total, device=x.rows.ids.device))


def rows_at(x: RowShardedTensor, positions: Tensor) -> Tensor:
    """Collective."""
    numbers = x.rows.numbers(positions.to(x.rows.ids.device).long())
    return on_mesh(dist_gather, x.local, Plan(numbers, x.rows.partition), dim=x.axis)


def rows_of(x: Tensor, rows: Layout, axis: int) -> Tensor:
    """Collective. The part of `x`, whole or split in any way, that `rows` gives this rank."""
    if (size := shape_of(x)[axis]) != rows.total:
        raise RuntimeError(
            f"a tensor of the shape {list(shape_of(x))} meets one with {rows.total} rows in all, "
            f"but has {size} in dimension {axis}; inside a parallelized model sizes are global"
        )
    if not isinstance(x, RowShardedTensor):
        if x.layout is not torch.strided:
            refuse("a sparse tensor")
        if x.stride(axis) == 0:
            return x.narrow(axis, 0, len(rows.ids))
        return x.index_select(axis, rows.ids.to(x.device))
    if x.axis != axis:
        refuse("a result for every pair of rows")
    if rows.same(x.rows):
        return x.local
    return on_mesh(dist_gather, x.local, rows.plan(rows.ids, x.rows), dim=axis)


def broadcast_to_rows(x: Tensor, rows: Layout, from_end: int) -> Tensor:
    """Collective. `rows_of` for an operand that may be broadcast along the rows."""
    shape = shape_of(x)
    if isinstance(x, RowShardedTensor) and x.rows.total == 1 and x.axis != len(shape) + from_end:
        x = whole(x)
    if len(shape) < -from_end or (shape[from_end] == 1 and rows.total != 1):
        if isinstance(x, RowShardedTensor) and x.rows.total != 1:
            refuse("a result for every pair of rows")
        return whole(x)
    return rows_of(x, rows, len(shape) + from_end)


@contextlib.contextmanager
def outside_the_model() -> Iterator[None]:
    """For code that works on local rows, and is not called through a rule."""
    with ruling(True), without_torch_function():
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw random numbers from this seed, and leave torch's generators as they were."""
    device = current_job().device
    cards = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[c] for c in cards),
        ):
            generator.manual_seed(seed)
        yield
