"""Turning a row-wise tape into work on the nodes, and what is left for the edges.

- A step that depends on one end of the edge alone runs once for each node.
- `linear(cat([u, v, e]))` is split into a product for each of the three.
- A last `linear` moves behind the sum, and a last product with the source's row into the sum.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._linear import linear
from ._tape import Step, Tape, Value, mapped, name_of

SOURCE, TARGET, EDGE = range(3)
_FUSED_TYPES = torch.float32, torch.float64


@dataclasses.dataclass
class Program:
    """`finish(reduce(factor * tape))`.

    Attributes:
        places: whether a Value has a row for each SOURCE, TARGET or EDGE.
        constants: the tensors behind the Values that have no rows.
        steps: for each of the three places.
        reads: Values of the edges that are a row of one node, or the sum of both nodes' rows.
        factor: a Value of the sources.
        finish: the weight and the bias of a linear map.
    """

    places: dict[Value, int]
    constants: dict[Value, Tensor]
    result: Value
    steps: tuple[list[Step], ...] = dataclasses.field(default_factory=lambda: ([], [], []))
    reads: dict[Value, tuple[Value, ...]] = dataclasses.field(default_factory=dict)
    factor: Value | None = None
    finish: tuple[Tensor, Tensor | None] | None = None

    def tables(self, place: int) -> list[Value]:
        """The Values of one end's nodes that the edges need."""
        needed = itertools.chain(*self.reads.values(), [self.factor] if self.factor else [])
        return [value for value in dict.fromkeys(needed) if self.places[value] == place]


def needed_steps(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    needed, kept = set(results), []
    for step in reversed(steps):
        if needed.intersection(step.results):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def optimised(
    tape: Tape, places: dict[Value, int], constants: dict[Value, Tensor], only_summed: bool
) -> Program:
    """`only_summed`: nothing but the sum of the messages is needed."""
    builder = _Builder(Program(dict(places), dict(constants), tape.result))
    for step in tape.steps:
        builder.add(step)
    if only_summed:
        builder.shorten_the_end()
    return builder.finished()


def _add_linear(start: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(start, x, weight.T) if x.dim() == 2 else start + F.linear(x, weight)


class _Builder:
    def __init__(self, program: Program) -> None:
        self.program, self.places = program, program.places
        self._steps: list[Step] = []
        self._maker: dict[Value, Step] = {}
        self._names: dict[Value, Any] = {}  # of the results of steps that were split

    def add(self, step: Step) -> None:
        args, kwargs = mapped((step.args, step.kwargs), Value, self._renamed)
        step = step._replace(args=args, kwargs=kwargs)
        inputs = [value for value in step.inputs if value.per_edge]
        place = places.pop() if len(places := {self.places[v] for v in inputs}) == 1 else EDGE
        step = self._as_linear(step)
        if place == EDGE and step.function is F.linear and self._split(step):
            return
        self.places.update(dict.fromkeys(step.results, place))
        if (pair := self._pair(step, "add")) and {self.places[v] for v in pair} == {SOURCE, TARGET}:
            self.program.reads[step.results[0]] = tuple(sorted(pair, key=self.places.__getitem__))
            return
        self._steps.append(step)
        self._maker.update(dict.fromkeys(step.results, step))

    def shorten_the_end(self) -> None:
        program = self.program
        last = self._maker.get(program.result)
        if last and last.function is F.linear and self.places[program.result] == EDGE:
            x, weight, bias = last.args
            if x.dtype.is_floating_point:
                program.result = x
                program.finish = program.constants[weight], program.constants.get(bias)
        if (last := self._maker.get(program.result)) and (pair := self._pair(last, "mul")):
            source, other = sorted(pair, key=self.places.__getitem__)
            if self.places[source] == SOURCE != self.places[other]:
                program.factor, program.result = source, other

    def finished(self) -> Program:
        program = self.program
        on_edges = [step for step in self._steps if self.places[step.results[0]] == EDGE]
        program.steps[EDGE].extend(needed_steps(on_edges, [program.result]))
        used = [*(value for step in program.steps[EDGE] for value in step.inputs), program.result]
        program.reads = {
            value: program.reads.get(value, (value,))
            for value in used
            if value in program.reads or self.places.get(value, EDGE) != EDGE
        }
        for place in SOURCE, TARGET:
            program.steps[place].extend(needed_steps(self._steps, program.tables(place)))
        return program

    def _pair(self, step: Step, name: str) -> tuple[Value, Value] | None:
        """The operands of a sum or a product that the kernels can take over."""
        if name_of(step.function).strip("_") != name or len(step.args) != 2 or step.kwargs:
            return None
        kind = step.results[0].shape, step.results[0].dtype
        alike = all(
            isinstance(value, Value) and value.per_edge and (value.shape, value.dtype) == kind
            for value in step.args
        )
        return step.args if alike and kind[1] in _FUSED_TYPES else None  # type: ignore[return-value]

    def _as_linear(self, step: Step) -> Step:
        if name_of(step.function).strip("_") not in ("matmul", "mm"):
            return step
        x, matrix = step.inputs
        if matrix.per_edge or len(matrix.shape) != 2:
            return step
        weight = self._constant(self.program.constants[matrix].T)
        return step._replace(function=F.linear, args=(x, weight, None), kwargs={})

    def _split(self, step: Step) -> bool:
        """If the step is `linear(cat(parts))` with parts of nodes, add its products one by one."""
        (x, weight, bias), (result,) = step.args, step.results
        joining, last = self._maker.get(x), len(x.shape) - 1
        if not joining or joining.function is not torch.cat or joining.args[1] != last:
            return False
        parts = joining.args[0]
        if all(self.places[part] == EDGE for part in parts) or not x.dtype.is_floating_point:
            return False
        columns = self.program.constants[weight].split([part.shape[-1] for part in parts], 1)

        def new(function: Any, *args: Any, like: Value = result) -> Value:
            value = Value(like.shape, like.dtype)
            self.add(step._replace(function=function, args=args, results=[value]))
            return value

        total = None
        for place in TARGET, SOURCE, EDGE:
            if not (mine := [i for i, part in enumerate(parts) if self.places[part] == place]):
                continue
            block = self._constant(torch.cat([columns[i] for i in mine], 1))
            like = Value((*x.shape[:-1], block.shape[1]), x.dtype)
            rows = [parts[i] for i in mine]
            joined = rows[0] if len(rows) == 1 else new(torch.cat, rows, last, like=like)
            if any(part.dtype != x.dtype for part in rows):
                joined = new(Tensor.to, joined, x.dtype, like=like)
            if place == EDGE:
                total = new(_add_linear, total, joined, block)
            else:
                product = new(linear, joined, block, bias)
                total, bias = product if total is None else new(torch.add, total, product), None
        self._names[result] = total
        self.program.result = self._renamed(self.program.result)
        return True

    def _renamed(self, value: Value) -> Value:
        return self._names.get(value, value)

    def _constant(self, tensor: Tensor) -> Value:
        value = Value(tensor.shape, tensor.dtype, per_edge=False)
        self.program.constants[value] = tensor
        return value
