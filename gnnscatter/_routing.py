"""Turning an index into the operator that gathers by it, and whose transpose scatters."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ._operator import Operator
from ._stages import Copy, Sparse, Sum
from .kernels import Csr, index_dtype, kernels_for
from .mesh import Mesh
from .partition import Partition
from .transport import Route


def owners_of(ids: Tensor, partition: Partition) -> Tensor:
    return torch.bucketize(ids, ids.new_tensor(partition.offsets[1:]), right=True)


class Gather(Operator):
    """`y[i] = x[ids[i]]`, with each distinct remote row crossing once.

    `slots` numbers this rank's own rows first, then the remote rows that it wants. `wanted` gives
    those by their place on their owner, ordered by owner; `served` gives the rows that others want.
    """

    def __init__(
        self,
        mesh: Mesh,
        number: int,
        routes: tuple[Route, Route],
        slots: Tensor,
        served: Tensor,
        wanted: Tensor,
        own_rows: int,
    ) -> None:
        super().__init__(mesh, number)
        self.routes, self.slots, self.served, self.wanted = routes, slots, served, wanted
        self.own_rows, self.all_rows = own_rows, own_rows + len(wanted)
        self._gather = Copy(routes[0], served, slots)

    @classmethod
    def build(cls, mesh: Mesh, number: int, ids: Tensor, partition: Partition) -> Gather:
        """Collective, after `agree`. `ids` are int64 global rows, or -1."""
        group = mesh._graph
        first, last = partition.offsets[group.rank : group.rank + 2]
        remote = (((ids < first) & (ids >= 0)) | (ids >= last)).nonzero().view(-1)
        wanted, places = kernels_for(ids.device).distinct(ids[remote])
        slots = (ids - first).clamp_(min=-1).to(index_dtype(last - first + len(wanted)))
        slots[remote] = places.add_(last - first).to(slots.dtype)
        offsets = ids.new_tensor(partition.offsets)
        receives = torch.searchsorted(wanted, offsets).diff()
        wanted -= offsets[:-1].repeat_interleave(receives)
        wanted = wanted.to(index_dtype(max(partition.sizes)))
        routes = Route._negotiate(group, receives.tolist())
        served = wanted
        if routes[0].largest_inbox:
            served = group.all_to_all(wanted, routes[0].receives, routes[0].sends)
        return cls(mesh, number, routes, slots, served, wanted, last - first)

    def stage(self, transposed: bool) -> Copy | Sum:
        return self._scatter if transposed else self._gather

    @functools.cached_property
    def halo(self) -> Gather:
        """The same exchange, giving every slot once: own rows, then the wanted ones."""
        slots = torch.arange(self.all_rows, dtype=self.slots.dtype, device=self.slots.device)
        return Gather(
            self.mesh, -self.number, self.routes, slots, self.served, self.wanted, self.own_rows
        )

    @functools.cached_property
    def by_slot(self) -> Csr:
        """For each slot, the places of the index that name it."""
        return self._kernels.group(self.slots, self.all_rows)

    @functools.cached_property
    def _scatter(self) -> Sum:
        ptr, col, own = self.by_slot.ptr, self.by_slot.col, self.own_rows
        split = int(ptr[own])
        return Sum(
            self.routes[1],
            send=Sparse(Csr(ptr[own:] - split, col[split:])),
            own=Sparse(Csr(ptr[: own + 1], col[:split])),
            remote=Sparse(self._kernels.group(self.served, own)),
        )
