"""Deciding which rank owns each node.

Inside a graph, nodes are renumbered so that each rank owns a range. Users see only their own ids.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_choice, check_index, check_partition, check_range
from ..control import Group
from ..kernels import kernels_for
from ..partition import Partition
from ..plan import Plan

Partitioner = str | Tensor | Partition
NAMES = ("even", "balanced")


class Nodes(NamedTuple):
    """One side's nodes: the ranks' ranges, and the caller's ids of this rank's."""

    partition: Partition
    ids: Tensor


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def describe(partitioner: Partitioner, count: int, group: Group) -> object:
    """Check a partitioner for `count` nodes, and return what the ranks must agree on."""
    if isinstance(partitioner, Partition):
        if check_partition(partitioner, group).total != count:
            raise ValueError(f"the partition must cover {count} nodes, but has {partitioner.total}")
        return partitioner.sizes
    if not isinstance(partitioner, Tensor):
        check_choice("partitioner (if not a tensor of owners)", partitioner, NAMES)
        return partitioner
    if check_index("partitioner", partitioner).shape != (count,):
        raise ValueError(
            f"a tensor of owners must name a rank for each of the {count} nodes, but has the shape "
            f"{list(partitioner.shape)}; pass the whole tensor on every rank"
        )
    check_range("partitioner", partitioner, 0, group.size, "owners are ranks of the graph group")
    return f"owners with checksum {checksum(partitioner.long())}"


def assign(
    partitioner: Partitioner, count: int, ends: Tensor, group: Group
) -> tuple[Nodes, Tensor | None]:
    """Collective. The nodes' layout, and each node's new number unless the numbers stay.

    `ends` are the nodes of this side that this rank's share of the edges brings work to.
    """
    if isinstance(partitioner, Tensor):
        return _by_owner(partitioner.to(group.device).contiguous(), group)
    if isinstance(partitioner, Partition):
        partition = partitioner
    elif partitioner == "even" or group.size == 1:
        partition = Partition.even(count, group.size)
    else:
        partition = _balanced(count, ends, group)
    own = partition.offsets[group.rank : group.rank + 2]
    return Nodes(partition, torch.arange(*own, device=group.device)), None


def _by_owner(owners: Tensor, group: Group) -> tuple[Nodes, Tensor]:
    ranks = kernels_for(owners.device).group(owners, group.size)
    order, partition = ranks.col.long(), Partition(ranks.ptr.diff().tolist())
    numbers = torch.empty_like(order)
    numbers[order] = torch.arange(len(order), device=order.device)
    first, last = partition.offsets[group.rank : group.rank + 2]
    return Nodes(partition, order[first:last].clone()), numbers


def _balanced(count: int, ends: Tensor, group: Group) -> Partition:
    """Ranges with equal sums of degree + 1. No rank sees more than its share of the degrees."""
    plan = Plan(ends, Partition.even(count, group.size))
    work = plan._gather.apply("DistGraph (degrees)", torch.ones_like(ends), True) + 1
    totals = group.share(int(work.sum()))
    # A node goes to the rank whose share of the work holds the node's midpoint.
    midpoints = 2 * (work.cumsum(0) + sum(totals[: group.rank])) - work
    cuts = [-(-2 * sum(totals) * rank // group.size) for rank in range(group.size + 1)]
    mine = torch.searchsorted(midpoints, midpoints.new_tensor(cuts)).diff()
    return Partition(group.share(sum(group.swap(mine.tolist()))))
