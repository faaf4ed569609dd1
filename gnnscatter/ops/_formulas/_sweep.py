"""A function of one tile of edges, run over all of a rank's tiles. Nothing here communicates.

Reading a node's row for each edge and summing into nodes are each other's transposes. So the
derivative of a sweep is another sweep, and no derivative of any order holds a row per edge.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import (
    saved_tensors_hook,
    wanted_gradients,
    without_torch_function,
    without_transforms,
)
from ..._kernels import ACCUMULATOR, Like, Lookup, kernels_for, plain
from ..._torchlib import is_direct
from .._rows import accumulator
from ._ends import End, Tiling, rows_in

_RECYCLED_BY_MALLOC = 1 << 22  # a tile's tensors; larger ones come from the kernels' pool
#: Takes the tile's number, and a tensor for each read.
TileFunction = Callable[[int, list[Tensor]], Sequence[Tensor | None]]


class Port(NamedTuple):
    """How a tile reads one of a sweep's inputs, or writes to one of its outputs.

    Attributes:
        tensor: the number of that input or output.
        axis: the dimension of the tile's rows. With None it is read whole, or written as a sum.
        end: if the tensor is a table of the nodes there, rows first; else it has a row per edge.
        second: an input that is a table, and its end. Each row is combined with that one's.
        product: whether they are multiplied, or else added. Writes only multiply.
    """

    tensor: int
    axis: int | None
    end: End | None = None
    second: tuple[int, End] | None = None
    product: bool = False


@dataclasses.dataclass
class Sweep:
    """`writes` says where each of the function's results goes, by that result's number.

    With `extreme`, "max" or "min", the one write takes that in place of a sum.
    """

    function: TileFunction
    reads: list[Port]
    writes: list[tuple[int, Port]]
    outputs: list[Like]
    tiling: Tiling
    device: torch.device
    extreme: str | None = None

    def __call__(self, inputs: Sequence[Tensor], done: Any = None) -> Sequence[Tensor]:
        """The outputs, with their derivatives. `done` has their values, if those are known."""
        return _Swept.apply((self, done), *inputs)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Call it with autograd and autocast off."""
        self._kernels, outputs = kernels_for(self.device), [None] * len(self.outputs)
        for number in range(len(self.tiling.tiles)):
            results = self.function(number, [self._read(p, number, inputs) for p in self.reads])
            for place, port in self.writes:
                if (rows := results[place]) is not None:
                    if outputs[port.tensor] is None:
                        outputs[port.tensor] = self._output(port, rows)  # type: ignore[call-overload]
                    self._write(port, number, rows, outputs[port.tensor], inputs)  # type: ignore[arg-type]
            del results, rows
        return [
            torch.zeros(like.shape, dtype=like.dtype, device=self.device) if out is None else out
            for out, like in zip(outputs, self.outputs, strict=True)
        ]

    def _output(self, port: Port, rows: Tensor) -> Tensor:
        (shape, dtype), empty = self.outputs[port.tensor], self._kernels.empty
        if port.end is not None or port.axis is None:
            return empty(shape, dtype, self.device).zero_()
        if rows.is_contiguous() or 0 in rows.stride():
            return empty(shape, dtype, self.device)
        # The user's code may take a view that relies on how torch lays such a result out.
        order = sorted(range(rows.dim()), key=lambda dim: -rows.stride()[dim])
        out = empty(tuple(shape[dim] for dim in order), dtype, self.device)
        return out.movedim(tuple(range(len(order))), tuple(order)).detach()

    def _lookup(self, tensor: int, end: End, number: int, inputs: Sequence[Tensor]) -> Lookup:
        return Lookup(self.tiling.ends(end)[number].slots, inputs[tensor])

    def _read(self, port: Port, number: int, inputs: Sequence[Tensor]) -> Tensor:
        tensor, axis, end, second, product = port
        if axis is None:
            return inputs[tensor]
        if end is None:
            return rows_in(self.tiling.tiles[number], inputs[tensor], axis)
        first = self._lookup(tensor, end, number, inputs)
        shape, dtype = (len(first.slots), *first.rows.shape[1:]), first.rows.dtype
        if math.prod(shape) * dtype.itemsize <= _RECYCLED_BY_MALLOC:
            rows = torch.empty(shape, dtype=dtype, device=self.device)
        else:
            rows = self._kernels.empty(shape, dtype, self.device)
        if second is None:
            self._kernels.gather(rows, *first)
        else:
            self._kernels.read_pairs(rows, first, self._lookup(*second, number, inputs), product)
        return rows.movedim(0, axis).contiguous() if axis else rows

    def _write(
        self, port: Port, number: int, rows: Tensor, out: Tensor, inputs: Sequence[Tensor]
    ) -> None:
        _, axis, end, second, _ = port
        if axis is None:
            out += rows
        elif end is None:
            out[(*[slice(None)] * axis, self.tiling.tiles[number])] = rows
        else:
            rows = plain((rows.movedim(axis, 0) if axis else rows).to(out.dtype))
            ends = self.tiling.ends(end)[number]
            if self.extreme:
                _extremes(out, ends.slots, rows, self.extreme)
            else:
                factors = second and self._lookup(*second, number, inputs)
                self._kernels.add_rows(out, ends, rows, factors)

    def plainly(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Outputs with the same derivatives, by torch's own steps, which hold all tiles' rows."""
        if self.extreme:
            return self._as_a_sum().plainly(inputs)
        # It keeps every rank in the next derivative, also one without edges.
        nothing = sum(x.reshape(-1)[:0].sum() for x in inputs if x.requires_grad)
        outputs = [
            torch.zeros(shape, dtype=dtype, device=self.device) + nothing
            for shape, dtype in self.outputs
        ]
        for number, tile in enumerate(self.tiling.tiles):

            def at(tensor: int, end: End, number: int = number) -> Tensor:
                return inputs[tensor].index_select(0, self.tiling.ends(end)[number].slots)

            given = []
            for tensor, axis, end, second, product in self.reads:
                if end is None or axis is None:
                    given.append(self._read(Port(tensor, axis), number, inputs))
                    continue
                rows = at(tensor, end)
                if second is not None:
                    rows = rows * at(*second) if product else rows + at(*second)
                given.append(rows.movedim(0, axis))
            results = self.function(number, given)
            for place, (tensor, axis, end, second, _) in self.writes:
                if (result := results[place]) is None:
                    continue
                out = outputs[tensor]
                if axis is None:
                    out += result
                elif end is None:
                    out[(*[slice(None)] * axis, tile)] = result
                else:
                    rows = result.movedim(axis, 0).to(out.dtype)
                    slots = self.tiling.ends(end)[number].slots
                    out.index_add_(0, slots, rows if second is None else rows * at(*second))
        return outputs

    def ties(self) -> Sweep:
        """For an extreme: the sweep that counts the edges that attain it."""

        def tied(number: int, given: list[Tensor]) -> list[Tensor]:
            return [self._tied(number, self.function(number, given)[0])[0]]  # type: ignore[arg-type]

        return dataclasses.replace(self, function=tied, extreme=None)

    def _as_a_sum(self) -> Sweep:
        """For an extreme: a sum with the same derivative, in which ties share equally."""

        def shared(number: int, given: list[Tensor]) -> list[Tensor]:
            rows: Any = self.function(number, given)[0]
            tied, counts = self._tied(number, rows.detach())
            return [torch.where(tied, rows, 0) / counts]

        return dataclasses.replace(self, function=shared, extreme=None)

    def _tied(self, number: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Found from these very rows, which need not have the last bit of an earlier sweep's."""
        port: Any = self.writes[0][1]
        slots, rows = self.tiling.ends(port.end)[number].slots, rows.movedim(port.axis, 0)
        nodes = (slots - slots[:1]).long()
        chosen = _extremes(torch.empty_like(rows), nodes, rows, self.extreme)[nodes]
        tied = (rows == chosen) | (rows.isnan() & chosen.isnan())
        ones = tied.to(accumulator(rows.dtype))
        counts = torch.zeros_like(ones).index_add_(0, nodes, ones)[nodes]
        return tied.movedim(0, port.axis), counts.movedim(0, port.axis)

    def derivative(self, inputs: Sequence[Tensor], wanted: list[int], given: list[int]) -> Sweep:
        """From the inputs and the gradients of the `given` outputs, those of `wanted` inputs."""
        if self.extreme:
            return self._as_a_sum().derivative(inputs, wanted, given)
        function, count, out = self.function, len(self.reads), {t: i for i, t in enumerate(wanted)}
        reads, writes, results, active = list(self.reads), [], [], []
        for place, (tensor, axis, end, second, product) in enumerate(self.reads):
            if tensor in out or (second and second[0] in out):
                active.append(place)
            if tensor in out:
                factor = second if product else None
                writes.append((len(active) - 1, Port(out[tensor], axis, end, factor, product)))
            if second and second[0] in out:
                other: Any = (tensor, end) if product else None
                writes.append(
                    (len(active) - 1, Port(out[second[0]], axis, second[1], other, product))
                )
        for place, port in self.writes:
            if port.tensor in given:
                grad = len(inputs) + given.index(port.tensor)
                results.append(place)
                reads.append(port._replace(tensor=grad))
                if port.second and port.second[0] in out:
                    factor_table, at = port.second
                    by: Any = grad, port.end
                    writes.append(
                        (len(active) + place, Port(out[factor_table], port.axis, at, by, True))
                    )  # type: ignore[arg-type]

        def pull_back(number: int, tensors: list[Tensor]) -> list[Tensor | None]:
            xs, is_differentiated = tensors[:count], torch.is_grad_enabled()
            for place in active:
                if not (is_differentiated and xs[place].requires_grad):
                    xs[place] = xs[place].detach().requires_grad_()
            with torch.enable_grad():
                ys: Any = function(number, xs)
            pairs = [
                (ys[place], grad.to(ys[place].dtype))
                for place, grad in zip(results, tensors[count:], strict=True)
                if ys[place] is not None and ys[place].requires_grad
            ]
            grads: Sequence[Tensor | None] = [None] * len(active)
            if pairs and active:
                roots, seeds = zip(*pairs, strict=True)
                grads = torch.autograd.grad(
                    roots, [xs[place] for place in active], seeds,
                    create_graph=is_differentiated, allow_unused=True,
                )  # fmt: skip
            return [*grads, *ys]

        per_edge = {port.tensor for port in self.reads if port.axis is not None and not port.end}
        outputs = [
            Like(tuple(x.shape), x.dtype if t in per_edge else ACCUMULATOR.get(x.dtype, x.dtype))
            for t in wanted
            for x in [inputs[t]]
        ]
        return Sweep(pull_back, reads, writes, outputs, self.tiling, self.device)


def _extremes(out: Tensor, slots: Tensor, rows: Tensor, how: str | None) -> Tensor:
    """Overwrite the rows of `out` that `slots` name."""
    index = slots.long().view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    return out.scatter_reduce_(0, index, rows, f"a{how}", include_self=False)


def unseen(device: torch.device) -> contextlib.ExitStack:
    """For our own work on plain rows: no mode, no autocast and no checkpoint hears of it."""
    stack = contextlib.ExitStack()
    stack.enter_context(without_torch_function())
    if torch.is_autocast_enabled(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(unheard())
    return stack


def unheard() -> contextlib.AbstractContextManager:
    """An activation checkpoint need not repeat what is dropped at once."""
    if saved_tensors_hook() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)


def _batched(
    sweep: Sweep, inputs: Sequence[Tensor], wanted: list[int], given: dict[int, Tensor]
) -> dict[int, Tensor]:
    """The backward for gradients that kernels cannot read, as in a vectorized Jacobian."""
    is_differentiated = torch.is_grad_enabled()
    with unseen(sweep.device):
        with without_transforms(), torch.enable_grad():
            inputs = [x.view_as(x) for x in inputs]
            outputs = sweep.plainly(inputs)
        roots, learned = [outputs[place] for place in given], [inputs[place] for place in wanted]
        grads = torch.autograd.grad(
            roots, learned, list(given.values()), create_graph=is_differentiated
        )
    return dict(zip(wanted, grads, strict=True))


class _Swept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: tuple[Sweep, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.sweep, done = work
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        if done is not None:
            return tuple(out.detach() for out in done)
        return tuple(ctx.sweep.run([x.detach() for x in inputs]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        sweep, inputs = ctx.sweep, ctx.saved_tensors
        wanted = [place for place, need in enumerate(wanted_gradients(ctx)) if need]
        given = {place: grad for place, grad in enumerate(grads) if grad is not None}
        tables = {port.tensor for _, port in sweep.writes if port.end}
        found = {}
        if given and not is_direct(*given.values()):
            found = _batched(sweep, inputs, wanted, given)
        elif given:
            with unseen(sweep.device):
                seeds = [plain(grad) if t in tables else grad for t, grad in given.items()]
                outputs = sweep.derivative(inputs, wanted, list(given))([*inputs, *seeds])
            found = dict(zip(wanted, outputs, strict=True))
        return None, *map(found.get, range(len(inputs)))
