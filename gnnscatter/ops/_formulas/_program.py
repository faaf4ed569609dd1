"""Turning a tape into work on the nodes, and what is left for the edges.

- A step that depends on one end of the edge alone runs once for each node.
- `linear(cat([u, v, e]))` is split into a product for each of the three.
- A last `linear` moves behind the sum, and a last product with a node's row into the sum.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._linear import linear
from ._ends import End
from ._tape import Step, Tape, Value, mapped, needed_steps

# Halves are left as they are written: each further result would be rounded, and might overflow.
_WIDE_TYPES = torch.float32, torch.float64
_ADD = torch.add, Tensor.add, Tensor.__add__
_MULTIPLY = torch.mul, Tensor.mul, Tensor.__mul__
_MATMUL = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__


def _add_linear(start: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(start, x, weight.T) if x.dim() == 2 else start + F.linear(x, weight)


def _columns(weight: Tensor, spans: list[tuple[int, int]]) -> Tensor:
    return torch.cat([weight[:, first:last] for first, last in spans], 1)


class Program:
    """`finish(reduce(factor * result))`. With `only_summed`, nothing but that sum is needed.

    Attributes:
        before: the steps of nodes and of weights.
        steps: those of a tile's edges.
        ends: for each Value of nodes, the end that they are at.
        pairs: Values of the edges that are the sum of two nodes' rows.
        factor: a Value of nodes.
        finish: the weight and the bias of a linear map.
    """

    def __init__(self, tape: Tape, leaves: list[Value], only_summed: bool) -> None:
        self.ends: dict[Value, End] = {leaf: leaf.end for leaf in leaves if leaf.end}
        self.pairs: dict[Value, tuple[Value, Value]] = {}
        self.factor: Value | None = None
        self.finish: tuple[Value, Value | None] | None = None
        self._given, self._steps = set(leaves), list[Step]()
        self._maker: dict[Value, Step] = {}
        self._names: dict[Value, Value] = {}  # of the results of steps that were split
        for step in tape.steps:
            self._add(step)
        self.result = self._names.get(tape.result, tape.result)
        if only_summed:
            self._shorten_the_end()
        on_edges = [step for step in self._steps if self._is_of_edges(step)]
        self.steps = [  # on a tile, torch's own product is the quicker
            step._replace(function=F.linear) if step.function is linear else step
            for step in needed_steps(on_edges, [self.result])
        ]
        made = {value for step in self.steps for value in step.results} - self._given
        used = [*(value for step in self.steps for value in step.inputs), self.result]
        self.reads = [value for value in dict.fromkeys(used) if value not in made]
        needed = [part for value in self.reads for part in self.pairs.get(value, [value])]
        needed += filter(None, [self.factor, *(self.finish or ())])
        self.before = needed_steps(self._steps, needed, self._given)

    def _is_of_edges(self, step: Step) -> bool:
        last = next(value for value in step.results if value not in self._given)
        return last.axis is not None and last not in self.ends

    def _add(self, step: Step) -> None:
        if not self._names.keys().isdisjoint(step.inputs):
            parts = mapped(step[1:4], Value, lambda value: self._names.get(value, value))
            step = Step(step.function, *parts, *step[4:])  # type: ignore[call-arg]
        step = self._as_linear(step)
        ends = {self.ends.get(value) for value in step.inputs if value.axis is not None}
        # A function with a width of its own is a script, which needs at least one row.
        if len(ends) == 1 and None not in ends and not hasattr(step.function, "row_bytes"):
            new = [value for value in step.results if value not in self._given]
            self.ends.update(dict.fromkeys(new, *ends))  # type: ignore[arg-type]
        elif step.function is linear and self._split(step):
            return
        elif (pair := self._pair(step, _ADD)) and all(value in self.ends for value in pair):
            self.pairs[step.results[0]] = pair
            return
        self._steps.append(step)
        self._maker.update((value, step) for value in step.results if value not in self._given)

    def _new(self, like: Step, result: Value, function: Any, *args: Any) -> Value:
        inputs: list[Value] = []
        mapped(args, Value, inputs.append)
        result = Value(result.shape, result.dtype, result.axis)
        self._add(Step(function, args, {}, inputs, [result], like.grad))
        return result

    def _shorten_the_end(self) -> None:
        last = self._maker.get(self.result)
        if last and last.function is linear and last.grad and self.result not in self.ends:
            x, weight, bias = last.args
            # The sums are kept until the backward, so they should not grow much.
            if x.dtype.is_floating_point and x.shape[-1] <= 4 * weight.shape[0]:
                self.result, self.finish = x, (weight, bias)
        if (last := self._maker.get(self.result)) and (pair := self._pair(last, _MULTIPLY)):
            of_nodes, other = sorted(pair, key=lambda value: value not in self.ends)
            if of_nodes in self.ends and self.result not in self.ends:
                self.factor, self.result = of_nodes, other

    def _pair(self, step: Step, functions: tuple) -> Any:
        """The operands of a sum or a product that the kernels can take over."""
        if step.function not in functions or len(step.args) != 2 or step.kwargs or not step.grad:
            return None
        kinds = {
            isinstance(value, Value) and (value.shape, value.dtype, value.axis)
            for value in (*step.args, *step.results)
        }
        return step.args if len(kinds) == 1 and step.results[0].dtype in _WIDE_TYPES else None

    def _as_linear(self, step: Step) -> Step:
        if step.function not in _MATMUL or step.autocast:
            return step
        x, matrix = step.args
        if matrix.axis is not None or len(matrix.shape) != 2 or len(x.shape) < 2:
            return step
        weight = self._new(step, Value(matrix.shape[::-1], matrix.dtype, None), torch.t, matrix)
        return step._replace(function=linear, args=(x, weight, None), inputs=[x, weight])

    def _split(self, step: Step) -> bool:
        """If the step is `linear(cat(parts))` with parts of nodes, add its products one by one."""
        (x, weight, bias), (result,) = step.args, step.results
        joining, last = self._maker.get(x), len(x.shape) - 1
        if not joining or joining.function is not torch.cat or joining.args[1] != last:
            return False
        parts = joining.args[0]
        if step.autocast or not joining.grad or {part.dtype for part in parts} != {x.dtype}:
            return False
        if x.dtype not in _WIDE_TYPES or self.ends.keys().isdisjoint(parts):
            return False
        groups: dict[End | None, list[tuple[Value, tuple[int, int]]]] = {}
        first = 0
        for part in parts:
            groups.setdefault(self.ends.get(part), []).append(
                (part, (first, first + part.shape[-1]))
            )
            first += part.shape[-1]
        total = None
        for end in sorted(groups, key=lambda end: end is None):
            rows, spans = map(list, zip(*groups[end], strict=True))
            width = sum(part.shape[-1] for part in rows)
            like = Value((weight.shape[0], width), x.dtype, None)
            block = self._new(step, like, _columns, weight, spans)
            like = Value((*x.shape[:-1], width), x.dtype, x.axis)
            joined = rows[0] if len(rows) == 1 else self._new(step, like, torch.cat, rows, last)
            if end is None:
                total = self._new(step, result, _add_linear, total, joined, block)
            else:
                product, bias = self._new(step, result, linear, joined, block, bias), None
                total = (
                    product if total is None else self._new(step, result, torch.add, total, product)
                )
        self._names[result] = total  # type: ignore[assignment]
        return True
