"""Two rewrites of a row-wise fx graph. Each saves e3nn's tensor products about a tenth."""

from __future__ import annotations

import copy
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from ..ops import linear
from ..tensor import written_by

_by_forward: weakref.WeakKeyDictionary[Callable, Callable] = weakref.WeakKeyDictionary()


def quicker_forward(module: fx.GraphModule) -> Callable:
    """It takes the module too, and gives the same results to rounding."""
    if (forward := type(module).forward) not in _by_forward:
        graph = copy.deepcopy(module.graph)
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        if all(written_in_a_graph(node.target, node.args, node.kwargs) is None for node in calls):
            _join_slices(graph)
        for node in calls:
            if node.target is torch.tensordot:
                node.target = _tensordot
        code = graph.python_code("self")
        exec(code.src, code.globals)  # as fx makes a module's own forward
        _by_forward[forward] = code.globals["forward"]
    return _by_forward[forward]


def written_in_a_graph(target: Any, args: Any, kwargs: Any) -> Any:
    """What a node's call changes in place. An operator such as `iadd` goes by its method's name."""
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    method = getattr(Tensor, f"__{name}__", None) or getattr(Tensor, name, target)
    return written_by(method, args, kwargs)


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Tensor:
    """By `linear`, since BLAS is slow for many rows of a few numbers each."""
    if not (isinstance(dims, tuple | list) and a.is_cpu and b.numel() and a.dtype == b.dtype):
        return torch.tensordot(a, b, dims)
    last, first = range(-len(dims[0]), 0), range(len(dims[1]))
    rows, weight = a.movedim(list(dims[0]), list(last)), b.movedim(list(dims[1]), list(first))
    summed, kept = weight.shape[: len(first)], weight.shape[len(first) :]
    if not summed or rows.shape[-len(summed) :] != summed:
        return torch.tensordot(a, b, dims)
    depth = math.prod(summed)
    y = linear(rows.reshape(-1, depth), weight.reshape(depth, -1).T)
    return y.view(*rows.shape[: -len(summed)], *kept)


def _join_slices(graph: fx.Graph) -> None:
    """Take an argument's slices `x[:, a:b]` in one split, if they follow each other from 0 on.

    The gradient of each slice alone is as large as the whole argument.
    """
    spans = defaultdict[fx.Node, dict[fx.Node, tuple[int, int]]](dict)
    for node in graph.nodes:
        match node.target, node.args:
            case operator.getitem, (x, (slice(start=None, stop=None, step=None), slice() as span)):
                is_fixed = type(span.start) is type(span.stop) is int and span.step is None
                if is_fixed and span.start <= span.stop and _is_an_argument(x):
                    spans[x][node] = span.start, span.stop
    for x, found in spans.items():
        starts, stops = zip(*sorted(found.values()), strict=True)
        if len(found) > 1 and starts == (0, *stops[:-1]):
            with graph.inserting_before(next(iter(found))):
                parts = graph.call_function(_columns, (x, stops))
            for place, node in enumerate(sorted(found, key=found.__getitem__)):
                node.args = parts, place


def _is_an_argument(x: fx.Node) -> bool:
    """Then no part is a result. torch would not let the caller change such a one in place."""
    while x.op == "call_method" and x.target in ("reshape", "expand"):
        x = x.args[0]  # type: ignore[assignment]
    return x.op == "placeholder"


def _columns(x: Tensor, stops: Sequence[int]) -> Sequence[Tensor]:
    cuts = [0, *(min(stop, x.shape[1]) for stop in stops), x.shape[1]]
    return x.split([last - first for first, last in pairwise(cuts)], 1)
