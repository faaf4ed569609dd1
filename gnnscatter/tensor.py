"""Rows that are spread over a graph group."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._checks import check_dim, check_partition, check_rows, check_tensor
from ._control import header, operation
from ._engine import Call, Directory, Plan, checking, gather, ids_of, mark_whole, numbered, planned
from ._job import current_job
from .partition import Partition, numbering_of, order_of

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

    _by_id = False  # whether it was cut from a whole tensor, whose order `full` must restore

    def __init__(self, local: Tensor, partition: Partition | None = None, dim: int = 0) -> None:
        group = current_job().graph
        if partition is None:
            with checking():
                dim = check_dim("local", check_tensor("local", local, dual=True), dim)
            partition = _partition_of(local, dim)
        else:
            dim = check_dim("local", check_tensor("local", local, dual=True), dim)
            rows = check_partition(partition, group).sizes[group.rank]
            check_rows("local", local, dim, rows, "as the partition says")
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

        The default partition is even. With a graph's, the rows are those of `graph.shard`.
        """
        group = current_job().graph
        total = tensor.shape[check_dim("tensor", check_tensor("tensor", tensor, dual=True), dim)]
        if partition is None:
            partition = Partition.even(total, group.size)
        _check_total(check_partition(partition, group), total)
        if numbering_of(partition) is None:
            rows = tensor.narrow(dim, partition.offsets[group.rank], partition.sizes[group.rank])
        else:
            rows = tensor.index_select(dim, ids_of(partition).to(tensor.device))
        local = rows.to(group.device, copy=True, memory_format=torch.contiguous_format)
        return cls(local, partition, dim)._cut_by_id(True)

    def map(self, fn: Callable[[Tensor], Tensor]) -> DistTensor:
        """Apply `fn`, which must keep the number of rows, to this rank's rows. Not collective."""
        return DistTensor(fn(self.local), self.partition, self.dim)._cut_by_id(self._by_id)

    @operation("DistTensor.full", traceable=True)
    def full(self) -> Tensor:
        """The whole tensor, on every rank. Collective over the graph group; differentiable.

        Rows are in rank order, or as they were given to `from_global`. For a result with a row per
        node, `graph.unshard` gives the order of the node ids.
        """
        op = "DistTensor.full"
        if self._by_id and numbering_of(self.partition) is not None:
            return in_order_of_ids(self, op)
        return mark_whole(
            take_rows(self, op, torch.arange(self.partition.total)), current_job().graph.size
        )

    @operation("DistTensor.repartition")
    def repartition(self, partition: Partition) -> DistTensor:
        """The same rows, split anew. Collective over the graph group; differentiable.

        With a graph's partition, each rank gets the rows of its nodes.
        """
        group, op, old = current_job().graph, "DistTensor.repartition", self.partition
        with group.checking():
            _check_total(check_partition(partition, group), old.total)
            index = ids_of(partition)
        by_id = self._by_id or numbering_of(partition) is not None
        orders = order_of(old), order_of(partition), self._by_id
        group.check_collective(header(op, to=partition.sizes, orders=orders))
        if numbering_of(old) is not None and by_id:
            index = Directory(old).rows(index)
        elif numbering_of(old) is not None:  # the rows keep their order, and take their ids along
            partition = numbered(partition, take_rows(DistTensor(ids_of(old), old), op, index))
        moved = DistTensor(take_rows(self, op, index), partition, self.dim)
        return moved._cut_by_id(self._by_id or (by_id and numbering_of(old) is None))

    def _cut_by_id(self, by_id: bool) -> DistTensor:
        self._by_id = by_id
        return self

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


def in_order_of_ids(x: DistTensor, op: str) -> Tensor:
    """Collective. The whole tensor."""
    index = torch.arange(x.partition.total)
    if numbering_of(x.partition) is not None:
        index = take_rows(DistTensor(ids_of(x.partition), x.partition), op, index).argsort()
    return mark_whole(take_rows(x, op, index), current_job().graph.size)


def knows_its_ids(x: DistTensor) -> bool:
    """If not, the rows are taken to be those of any graph whose partition has these sizes."""
    return x._by_id or numbering_of(x.partition) is not None


def check_numbering(name: str, x: object, partition: Partition) -> None:
    """Not collective. Rows that are known to be other nodes' are an error, whatever their count."""
    if isinstance(x, DistTensor) and knows_its_ids(x):  # noqa: SIM102
        if order_of(x.partition) != order_of(partition):
            raise ValueError(
                f"{name} must hold the rows of this rank's nodes, but its partition places the "
                f"nodes otherwise than the graph's; use {name}.repartition(graph.partition)"
            )


def _check_total(partition: Partition, total: int) -> None:
    if partition.total != total:
        raise ValueError(
            f"the partition must cover the tensor's {total} rows, but its sizes "
            f"{list(partition.sizes)} add up to {partition.total}"
        )
