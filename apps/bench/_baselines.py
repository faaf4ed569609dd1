"""The same work in plain torch.distributed, with routes built beforehand.

Per-edge sends a row for every crossing edge, as LBANN does, and sums with `index_add_`.
De-duplicated sends each distinct row once, as DGraph and PhysicsNeMo do, and sums with torch's
fastest kernel: `embedding_bag` on a CPU, cuSPARSE on a GPU.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import gnnscatter as gs

Map = Callable[[Tensor], Tensor]


class Exchange:
    """`pull(x)[slots]` are the rows `ids`; `push` is the adjoint of `pull`."""

    def __init__(self, mesh: gs.Mesh, ids: Tensor, partition: gs.Partition, distinct: bool) -> None:
        self.group, self.own = mesh.graph_group, partition.sizes[mesh.graph_rank]
        self.slots = ids - partition.offsets[mesh.graph_rank]
        away = (self.slots < 0) | (self.slots >= self.own)
        if distinct:
            asked, places = ids[away].unique(return_inverse=True)
        else:
            asked, order = ids[away].sort()
            places = order.argsort()
        self.slots[away], self.rows = places + self.own, self.own + len(asked)
        bounds = ids.new_tensor(partition.offsets)
        incoming, ones = torch.searchsorted(asked, bounds).diff(), [1] * mesh.graph_size
        self.incoming, self.outgoing = incoming.tolist(), self._swap(incoming, ones, ones).tolist()
        self.given = self._swap(asked, self.incoming, self.outgoing) - bounds[mesh.graph_rank]

    def pull(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.rows, x.shape[1])
        out[: self.own] = x
        self._swap(x.index_select(0, self.given), self.outgoing, self.incoming, out[self.own :])
        return out

    def push(self, sums: Tensor) -> Tensor:
        arrived = self._swap(sums[self.own :], self.incoming, self.outgoing)
        return sums[: self.own].index_add_(0, self.given, arrived)

    def _swap(
        self, rows: Tensor, sends: list[int], receives: list[int], out: Tensor | None = None
    ) -> Tensor:
        out = rows.new_empty(sum(receives), *rows.shape[1:]) if out is None else out
        dist.all_to_all_single(out, rows, receives, sends, self.group)
        return out


class Product:
    """`x -> A @ x`, where A has `weight` (or 1) at `[rows, cols]`."""

    def __init__(
        self, rows: Tensor, cols: Tensor, weight: Tensor | None, shape: tuple[int, int], fused: bool
    ) -> None:
        self.rows, self.cols, self.weight, self.shape, self.fused = rows, cols, weight, shape, fused
        self.matrix: Tensor | None = None
        if fused:
            warnings.filterwarnings("ignore", "Sparse")
            ordered, order = rows.sort(stable=True)
            self.starts = torch.searchsorted(ordered, torch.arange(shape[0] + 1).to(rows)).int()
            self.cols, self.weight = cols[order].int(), weight if weight is None else weight[order]

    def __call__(self, x: Tensor) -> Tensor:
        if not self.fused:
            messages = (
                x
                if self.weight is None
                else x.index_select(0, self.cols).mul_(self.weight[:, None])
            )
            # Halves would lose a hub's sum.
            wide = messages.to(torch.promote_types(x.dtype, torch.float32))
            return (
                wide.new_zeros(self.shape[0], x.shape[1]).index_add_(0, self.rows, wide).to(x.dtype)
            )
        if x.is_cpu:
            options: Any = {"per_sample_weights": self.weight, "include_last_offset": True}
            return F.embedding_bag(self.cols, x, self.starts, mode="sum", **options)
        if self.matrix is None:
            values = x.new_ones(len(self.cols)) if self.weight is None else self.weight
            self.matrix = torch.sparse_csr_tensor(self.starts, self.cols, values, self.shape)
        return self.matrix @ x


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: tuple[Map, Map]) -> Tensor:
        ctx.adjoint = maps[1]
        return maps[0](x.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.adjoint(grad.contiguous()), None


def mapped(x: Tensor, *maps: Map) -> Tensor:
    """Apply a linear map, given with its adjoint, to `[B, rows, width]`."""
    y = _Mapped.apply(x.transpose(0, 1).flatten(1), maps)
    return y.unflatten(1, (x.shape[0], x.shape[2])).transpose(0, 1)
