"""The registered operators that move rows along a graph's edges. `graph` is a Topology's handle."""

from typing import Any

import torch
from torch import Tensor

from .._engine import PLAIN, WIDENED, Epilogue
from .._job import current_job
from .._kernels import ACCUMULATOR, plain
from .._plan import RowWise, check_operand, per_row
from .._torchlib import Call, TorchOp, target_of
from ._fixed_weights import matrix_for


class _Aggregate(RowWise):
    """`A @ x + bias`, or by the transpose of A. With `mean`, A's rows are divided by their degree.

    `weights` is the handle of FixedWeights, or None for the graph's own. `bias` is like one row, in
    the accumulator's type.
    """

    schema = (
        "aggregate(Tensor x, Tensor? bias, Tensor graph, Tensor? weights, SymInt rows, "
        "bool transposed, bool mean) -> Tensor"
    )
    rows = 2

    def run(self, call: Call, grad: bool, x: Tensor, bias: Any, *args: Any) -> Tensor:
        graph, weights, _, transposed, mean = args
        topology, total = target_of(graph), ACCUMULATOR[x.dtype]
        side = topology.dst if transposed else topology.src
        check_operand(side, x, side.own_rows)
        matrix, degree = matrix_for(topology, weights, total), mean and topology.in_degree(total)
        if mean and transposed:
            shares = x.detach() / per_row(degree, x)
            return matrix.run(call.name, shares, True, PLAIN, call.origin, grad).to(x.dtype)
        epilogue = PLAIN
        if mean or bias is not None:
            bias = bias if bias is None else plain(bias.detach())
            epilogue = Epilogue(divisor=degree if mean else None, bias=bias)
        return matrix.run(call.name, x, transposed, epilogue, call.origin, grad)

    def fake(self, x: Tensor, bias: Any, graph: Any, weights: Any, rows: int, *_: Any) -> Tensor:
        return x.new_empty(rows, *x.shape[1:])

    def save(self, ctx: Any, y: Tensor, x: Tensor, bias: Any) -> tuple:
        ctx.rows = x.shape[0]
        return ()

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (graph, weights, _, transposed, mean), (_, for_x, for_bias) = ctx.args, ctx.needs_input_grad
        transpose = graph, weights, ctx.rows, not transposed, mean
        return (
            self(ctx.call, grad, None, *transpose) if for_x else None,
            grad.sum(0, dtype=ACCUMULATOR[grad.dtype]) if for_bias else None,
        )

    def jvp(self, ctx: Any, of_x: Tensor, of_bias: Tensor | None) -> Tensor:
        return self(ctx.call, of_x, of_bias, *ctx.args)

    def vmap(self, batch: Any, dims: Any, call: Call, x: Tensor, *args: Any) -> tuple[Tensor, int]:
        bias, *others = args
        y = self(call, x if dims[0] is None else x.movedim(dims[0], 1), None, *others)
        y = y[:, None] if dims[0] is None else y
        if bias is not None:
            y = (y + (bias if dims[1] is None else bias.movedim(dims[1], 0))).to(x.dtype)
        return y, 1


aggregate = _Aggregate()


class _GatherHalo(RowWise):
    """A row for each source slot, in the accumulator's type; or the transpose of that.

    Halves travel as they are, and their gradient's partial sums as float32.
    """

    schema = "gather_halo(Tensor x, Tensor graph, SymInt rows, bool transposed) -> Tensor"

    def run(self, call: Call, grad: bool, x: Tensor, graph: Tensor, _: int, back: bool) -> Tensor:
        halo = target_of(graph).src.halo
        check_operand(halo, x, halo.all_rows if back else halo.own_rows)
        return halo.run(
            call.name, x, back, WIDENED if x.itemsize == 2 else PLAIN, call.origin, grad
        )

    def fake(self, x: Tensor, graph: Tensor, rows: int, back: bool) -> Tensor:
        return x.new_empty(rows, *x.shape[1:], dtype=ACCUMULATOR[x.dtype])

    def save(self, ctx: Any, y: Tensor, x: Tensor) -> tuple:
        ctx.rows = x.shape[0]
        return ()

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        graph, _, back = ctx.args
        return (self(ctx.call, grad, graph, ctx.rows, not back),)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(ctx.call, tangent, *ctx.args)


gather_halo = _GatherHalo()


class _InDegree(TorchOp):
    """At least 1, to divide by."""

    schema = "in_degree(Tensor graph, SymInt rows, ScalarType dtype) -> Tensor"

    def run(self, graph: Tensor, _: int, dtype: torch.dtype) -> Tensor:
        return target_of(graph).in_degree(dtype).clone()

    def fake(self, graph: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, dtype=dtype, device=current_job().device)


in_degree = _InDegree()
