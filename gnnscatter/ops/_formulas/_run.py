"""From a tape to its rows or their sums, with derivatives. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import version, wanted_gradients, without_transforms
from ..._kernels import Like, plain
from ..._plan import per_row
from .._linear import linear, outer_sum
from .._rows import accumulator
from . import _ends
from ._ends import End, Tiling
from ._program import Program
from ._sweep import Port, Sweep, unseen
from ._tape import Tape, Value, replay

#: The tensor behind each Value that no step computes. A table of nodes has its rows first.
Leaves = dict[Value, Tensor]


class Reduction(NamedTuple):
    """Into the table of an end, in the accumulator's type. Without `extreme` it is the sum."""

    end: End
    extreme: str | None = None


def hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In place of a tensor whose values nobody reads."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class _Run:
    """One program on one set of tensors. Building it does the work on the nodes."""

    def __init__(self, tape: Tape, leaves: Leaves, into: Reduction | None) -> None:
        self._tape, self._into = tape, into
        self._program = program = Program(tape, list(leaves), bool(into and not into.extreme))
        self._known = {
            v: t.movedim(0, v.axis) if v.end and v.axis else t for v, t in leaves.items()
        }
        replay(program.before, self._known, tape.device)
        self._inputs: Leaves = {}
        reads, result = list(map(self._port, program.reads)), program.result
        if into is None:
            write, like = Port(0, result.axis), Like(result.shape_for(tape.edges), result.dtype)
        else:
            factor = None if program.factor is None else self._table(program.factor)
            write = Port(0, result.axis, into.end, factor, factor is not None)
            like = Like((into.end.nodes, *result.row), accumulator(result.dtype))

        def function(_: int, tensors: list[Tensor]) -> list[Tensor]:
            known = dict(zip(program.reads, tensors, strict=True))
            replay(program.steps, known, tape.device)
            return [known[result]]

        extreme = into and into.extreme
        self.sweep = Sweep(
            function, reads, [(0, write)], [like], self._tiling(), tape.device, extreme
        )
        self.inputs = list(self._inputs.values())

    def _input(self, value: Value) -> int:
        if value not in self._inputs:
            tensor = self._known[value]
            assert tensor.dtype == value.dtype  # kernels trust it
            if value in self._program.ends:
                tensor = plain(tensor.movedim(value.axis, 0) if value.axis else tensor)
            self._inputs[value] = tensor
        return list(self._inputs).index(value)

    def _table(self, value: Value) -> tuple[int, End]:
        return self._input(value), self._program.ends[value]

    def _port(self, value: Value) -> Port:
        first, *second = self._program.pairs.get(value, [value])
        end = self._program.ends.get(first)
        return Port(self._input(first), value.axis, end, self._table(*second) if second else None)

    def _tiling(self) -> Tiling:
        program, into = self._program, self._into
        widths = [value.row_bytes for value in program.reads]
        for step in program.steps:
            widths += [getattr(step.function, "row_bytes", 0), *(v.row_bytes for v in step.results)]
        size = _ends.tile_edges(max(widths), self._tape.device)
        if into is not None:
            return into.end.tiling(size, into.extreme is not None)
        end = next(iter(program.ends.values()), None)
        return Tiling.even(self._tape.edges, size) if end is None else end.tiling(size)

    @property
    def needs_sums(self) -> bool:
        """Whether the derivative reads the sweep's result."""
        return self._program.finish is not None

    @torch.enable_grad()
    def _last_linear(self, dtype: torch.dtype) -> list[Any]:
        return [value and self._known[value].to(dtype) for value in self._program.finish or ()]

    def finished(self, sums: Tensor) -> Tensor:
        """The formula's last linear map. Its bias counts once for each edge."""
        if self._program.finish is None or self._into is None:
            return sums
        weight, bias = self._last_linear(sums.dtype)
        y = linear(sums, weight)
        if bias is None:
            return y
        return y.addcmul_(per_row(self._into.end.degree.to(y.dtype), y), bias)

    def pulled_back(self, sums: Tensor, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The operands of `finished` with their gradients. Its product is not needed for those."""
        if self._program.finish is None or self._into is None:
            return [(sums, grad)]
        weight, bias = self._last_linear(sums.dtype)
        found, rows = [], grad.flatten(0, -2)
        if sums.requires_grad:
            found.append((sums, linear(grad, weight.T)))
        if weight.requires_grad:
            found.append((weight, outer_sum(rows, sums.flatten(0, -2))))
        if bias is not None and bias.requires_grad:
            per_column = self._into.end.degree.to(grad.dtype) @ grad.flatten(1)
            found.append((bias, per_column.view(-1, len(bias)).sum(0)))
        return found


def _begin_sweep(tape: Tape, leaves: Leaves) -> None:
    for value, tensor in leaves.items():
        if value.check is not None:
            value.check(tensor)
    for step in tape.steps:
        for value in step.inputs:
            value.is_swept = True
    tape.result.is_swept = True


def values_of(tape: Tape, leaves: Leaves) -> Tensor:
    """A row for each edge, with no history."""
    _begin_sweep(tape, leaves)
    with unseen(tape.device), torch.no_grad():
        run = _Run(tape, leaves, None)
        return run.sweep(run.inputs)[0]


def ties_of(tape: Tape, leaves: Leaves, into: Reduction) -> Tensor:
    """How many of this rank's edges attain each extreme."""
    with unseen(tape.device), torch.no_grad():
        run = _Run(tape, leaves, into)
        return run.sweep.ties()(run.inputs)[0]


def with_history(
    tape: Tape, leaves: Leaves, learned: Collection[Value], into: Reduction | None = None
) -> Tensor:
    """The reduction; or without one a hollow tensor, for rows that are to be filled in later.

    Gradients reach the `learned` leaves. They also reach such a result on the way if the user
    still has it, since its gradient may yet be asked for.
    """
    given = {
        v: t.detach() if t.requires_grad and v not in learned else t for v, t in leaves.items()
    }
    held: Leaves = {}
    for step in tape.steps if learned else ():
        reached = (value for value in step.results if value in learned)
        held.update((v, rows) for v in reached if (rows := _unchanged_rows(v)) is not None)
    return _Recomputed.apply((tape, list(given), list(held), into), *given.values(), *held.values())


def _unchanged_rows(value: Value) -> Tensor | None:
    rows = value.rows()
    return rows if rows is not None and rows.requires_grad and not version(rows) else None


class _Recomputed(torch.autograd.Function):
    """It saves the leaves alone. Its backward builds the work on the nodes and the sweep again."""

    @staticmethod
    def forward(ctx: Any, work: tuple, *tensors: Tensor) -> Tensor:
        tape, values, _, into = ctx.work = work
        leaves, sums = dict(zip(values, tensors, strict=False)), None
        if into is None:
            y = hollow(tape.result.shape_for(tape.edges), tape.result.dtype, tape.device)
        else:
            _begin_sweep(tape, leaves)
            with unseen(tape.device):
                run = _Run(tape, leaves, into)
                (sums,) = run.sweep(run.inputs)
                y, sums = run.finished(sums), sums if run.needs_sums else None
        ctx.save_for_backward(sums, *leaves.values())
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (tape, values, held, into), needs = ctx.work, wanted_gradients(ctx)
        if grad is None:
            return (None,) * (1 + len(needs))
        sums, *saved = ctx.saved_tensors
        is_differentiated, leaves = torch.is_grad_enabled(), dict(zip(values, saved, strict=True))
        _begin_sweep(tape, leaves)
        with unseen(tape.device), without_transforms(), torch.enable_grad():
            learned = [value for value, x in leaves.items() if x.requires_grad]
            wanted = [value for value, need in zip(values, needs, strict=False) if need]
            watched = [value for value in held if value.is_watched]
            leaves |= {value: _watched_rows(tape, leaves, learned, value) for value in watched}
            wanted += watched
            if not wanted:
                return (None,) * (1 + len(needs))
            for value in *learned, *watched:
                # A view, so that a gradient stops here even if one leaf was made from another.
                x, needed = leaves[value], value in wanted
                leaves[value] = (
                    x.view_as(x) if is_differentiated else x.detach().requires_grad_(needed)
                )
            run = _Run(tape.up_to(tape.result, leaves), leaves, into)
            done = [sums] if sums is not None and not watched else None
            if not run.needs_sums:
                done = [hollow(*run.sweep.outputs[0], tape.device)]
            (sums,) = run.sweep(run.inputs, done)
        with unseen(tape.device):
            roots, seeds = zip(*run.pulled_back(sums, grad), strict=True)
            inputs = [leaves[value] for value in wanted]
            grads = torch.autograd.grad(
                roots, inputs, seeds, create_graph=is_differentiated, allow_unused=True
            )
        found = dict(zip(wanted, grads, strict=True))
        return None, *map(found.get, (*values, *held))


def _watched_rows(tape: Tape, leaves: Leaves, learned: list[Value], value: Value) -> Tensor:
    """In a backward: the rows whose gradient the user wants, which takes as much memory again."""
    tape = tape.up_to(value, leaves)
    history = _unchanged_rows(value)
    history = with_history(tape, leaves, learned) if history is None else history
    return with_values(history, values_of(tape, leaves))


def with_values(history: Tensor, values: Tensor) -> Tensor:
    """`values`, whose gradient goes to `history`."""
    return _WithValues.apply(history, [values])


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
