"""Modules that torch.fx has generated, as e3nn's tensor products are."""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, fx

from .._compat import functions_named, with_torch_function
from .._level import in_model_code
from ..tensor import written_by
from ._dispatch import RowShardingMode
from ._generated import Generated, Watch, as_one_step

_quicker: weakref.WeakKeyDictionary[Callable, Callable | None] = weakref.WeakKeyDictionary()


def forward_of_graph(module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the module's `forward`, while a parallelized model runs."""
    forward: Any = type(module).forward
    if in_model_code() and not kwargs:
        if forward not in _quicker:
            _quicker[forward] = _with_slices_joined(module.graph)
        call = functools.partial(_quicker[forward] or forward, module)
        code = Generated(forward, module, call, functools.partial(_interpret, module))
        if (found := as_one_step(code, args)) is not None:
            return found
    return forward(module, *args, **kwargs)


def _with_slices_joined(graph: fx.Graph) -> Callable | None:
    """The graph's function, with a tensor's many slices `x[:, a:b]` taken in one split.

    The gradient of each slice is as large as the whole tensor, which costs e3nn a fifth of its
    backward. None if there is nothing to gain, or if a step works in place.
    """
    graph, spans = copy.deepcopy(graph), defaultdict[fx.Node, dict](dict)
    for node in graph.nodes:
        if node.op.startswith("call") and _written(node.target, node.args, node.kwargs) is not None:
            return None
        match node.target, node.args:
            case operator.getitem, (x, (slice(start=None, stop=None, step=None), slice() as span)):
                is_fixed = type(span.start) is type(span.stop) is int and span.step is None
                if is_fixed and _is_an_argument(x):
                    spans[x][node] = span.start, span.stop
    spans = {x: found for x, found in spans.items() if len(found) > 2 and _tile(found.values())}  # type: ignore[assignment]
    for x, found in spans.items():
        ordered = sorted(found, key=found.__getitem__)
        with graph.inserting_before(next(iter(found))):
            parts = graph.call_function(_columns, (x, [found[node][1] for node in ordered]))
        for place, node in enumerate(ordered):
            node.args = parts, place
    if not spans:
        return None
    code = graph.python_code("self")
    exec(code.src, code.globals)  # as fx makes a module's own forward
    return code.globals["forward"]


def _is_an_argument(x: fx.Node) -> bool:
    """Then no part is a result. torch would not let the caller change such a one in place."""
    while x.op == "call_method" and x.target in ("reshape", "expand"):
        x = x.args[0]  # type: ignore[assignment]
    return x.op == "placeholder"


def _tile(spans: Iterable[tuple[int, int]]) -> bool:
    """Whether they follow each other from 0 on."""
    starts, stops = zip(*sorted(spans), strict=True)
    return starts == (0, *stops[:-1]) and starts[-1] <= stops[-1]


def _columns(x: Tensor, stops: list[int]) -> Sequence[Tensor]:
    cuts = [0, *(min(stop, x.shape[1]) for stop in stops), x.shape[1]]
    return x.split([last - first for first, last in pairwise(cuts)], 1)


def _written(target: Any, args: Any, kwargs: Any) -> Any:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    # An operator such as `iadd` goes by the name of its method.
    method = getattr(Tensor, f"__{name}__", None) or getattr(Tensor, name, target)
    return written_by(method, args, kwargs)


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
        written = _written(target, args, kwargs)
        given = (*args, *kwargs.values())
        return self._watch.step(name, given, written, lambda: [target(*args, **kwargs)])[0]
