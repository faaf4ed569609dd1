"""Rows that are spread over a graph group."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._checks import check_dim, check_partition, check_rows, check_tensor
from ._control import header, operation
from ._engine import Call, Plan, checking, gather, planned
from ._job import current_job
from .partition import Partition

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

__all__ = ["DistTensor"]


class DistTensor:
    """This rank's rows of a tensor, together with the partition. A record, not a Tensor.

    Without `partition` the constructor is collective over the graph group, and finds the sizes.

    Attributes:
        local: this rank's rows.
        partition: how many rows each rank holds.
        dim: the dimension that is partitioned.
    """

    def __init__(self, local: Tensor, partition: Partition | None = None, dim: int = 0) -> None:
        group = current_job().graph
        with checking():
            dim = check_dim("local", check_tensor("local", local, dual=True), dim)
            if partition is not None:
                rows = check_partition(partition, group).sizes[group.rank]
                check_rows("local", local, dim, rows, "as the partition says")
        if partition is None:
            partition = _partition_of(local, dim)
        self.local, self.partition, self.dim = local, partition, dim

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor. Not collective."""
        shape = list(self.local.shape)
        shape[self.dim] = self.partition.total
        return torch.Size(shape)

    def __repr__(self) -> str:
        return f"DistTensor(shape={list(self.shape)}, partition={self.partition}, dim={self.dim})"

    @classmethod
    def from_global(
        cls, tensor: Tensor, partition: Partition | None = None, dim: int = 0
    ) -> DistTensor:
        """Copy this rank's rows of `tensor`, which all ranks hold, to its device. Not collective.

        The default partition is even.
        """
        group = current_job().graph
        with checking():
            total = tensor.shape[
                check_dim("tensor", check_tensor("tensor", tensor, dual=True), dim)
            ]
            if partition is None:
                partition = Partition.even(total, group.size)
            _check_total(check_partition(partition, group), total)
        rows = tensor.narrow(dim, partition.offsets[group.rank], partition.sizes[group.rank])
        local = rows.to(group.device, copy=True, memory_format=torch.contiguous_format)
        return cls(local, partition, dim)

    def map(self, fn: Callable[[Tensor], Tensor]) -> DistTensor:
        """Apply `fn`, which must keep the number of rows, to this rank's rows. Not collective."""
        return DistTensor(fn(self.local), self.partition, self.dim)

    @operation("DistTensor.full", traceable=True)
    def full(self) -> Tensor:
        """The whole tensor, on every rank. Collective over the graph group; differentiable."""
        return take_rows(self, "DistTensor.full", torch.arange(self.partition.total))

    @operation("DistTensor.repartition")
    def repartition(self, partition: Partition) -> DistTensor:
        """The same rows, split anew. Collective over the graph group; differentiable."""
        group, op = current_job().graph, "DistTensor.repartition"
        with group.checking():
            _check_total(check_partition(partition, group), self.partition.total)
        group.check_collective(header(op, to=partition.sizes))
        index = torch.arange(*partition.offsets[group.rank : group.rank + 2])
        return DistTensor(take_rows(self, op, index), partition, self.dim)

    def to_dtensor(self) -> DTensor:
        """As torch's DTensor, sharded over the graph group. Collective over it; differentiable.

        Rows move to the split that `Shard` assumes: on any other, its reductions are wrong.
        """
        from torch.distributed.tensor import DTensor, Shard

        job, total = current_job(), self.partition.total
        chunk = -(-total // job.graph.size)
        sizes = (min(max(total - rank * chunk, 0), chunk) for rank in range(job.graph.size))
        local = self.repartition(Partition(sizes)).local
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(
            local, job.device_mesh["graph"], [Shard(self.dim)], shape=self.shape, stride=stride
        )

    @classmethod
    def from_dtensor(cls, dtensor: DTensor) -> DistTensor:
        """From a DTensor on `mesh.device_mesh["graph"]`. Collective over the graph group.

        One that isn't sharded is sharded along dimension 0.
        """
        from torch.distributed.tensor import DTensor, Shard

        group = current_job().graph
        with group.checking():
            if not isinstance(dtensor, DTensor):
                raise TypeError(f"dtensor must be a DTensor, but is a {type(dtensor).__name__}")
            if (ranks := dtensor.device_mesh.mesh.tolist()) != group.ranks:
                raise ValueError(
                    f"dtensor must live on the graph group's ranks {group.ranks}, but lives on "
                    f'{ranks}; make it on mesh.device_mesh["graph"]'
                )
        (placement,) = dtensor.placements
        group.check_collective(
            header("DistTensor.from_dtensor", placement=placement, shape=dtensor.shape)
        )
        dim = placement.dim if isinstance(placement, Shard) else 0
        return cls(dtensor.redistribute(placements=[Shard(dim)]).to_local(), dim=dim)


@operation("DistTensor")
def _partition_of(local: Tensor, dim: int) -> Partition:
    """Collective."""
    group, rest = current_job().graph, (*local.shape[:dim], *local.shape[dim + 1 :])
    group.check_collective(header("DistTensor", dim=dim, dtype=local.dtype, row_shape=rest))
    return Partition(group.all_gather_json(local.shape[dim]))


def take_rows(x: DistTensor, op: str, index: Tensor) -> Tensor:
    """Collective. The rows `index` of the whole tensor."""
    group = current_job().graph
    with checking():
        check_tensor("local", x.local, group.device, dual=True)
        check_rows("local", x.local, x.dim, x.partition.sizes[group.rank], "as the partition says")
    plan = planned(Plan(index, x.partition))
    taken = gather(Call(op), x.local.movedim(x.dim, 0), plan.handle, plan.entries, False)
    return taken.movedim(0, x.dim).contiguous() if x.dim else taken


def _check_total(partition: Partition, total: int) -> None:
    if partition.total != total:
        raise ValueError(
            f"the partition must cover the tensor's {total} rows, but its sizes "
            f"{list(partition.sizes)} add up to {partition.total}"
        )
