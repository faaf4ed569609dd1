"""Turning an index into the operator that gathers by it, and whose transpose scatters."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._control import Group
from .._job import Job
from .._kernels import Csr, Sparse, index_dtype, kernels_for, refuse_capture
from ..partition import Partition
from ..transport import Route, negotiate_routes
from ._linear_map import LinearMap
from ._relay import (
    Fan,
    could_be_worth_relaying,
    is_worth_relaying,
    relayed_copy,
    relayed_sum,
    stand_ins,
    thinned_routes,
)
from ._stages import Copy, Relayed, Sum


def owners_of(ids: Tensor, partition: Partition) -> Tensor:
    ends = kernels_for(ids.device).upload(partition.offsets[1:], ids.device)
    return torch.bucketize(ids, ends, right=True)


class GatherMap(LinearMap):
    """`y[i] = x[ids[i]]`, with each distinct remote row crossing once.

    `slots` numbers this rank's own rows first, then the remote rows that it wants. `wanted` gives
    those by their place on their owner, ordered by owner; `served` gives the rows that others want.
    Of the slots, `padding` are -1 and `own_entries` name own rows.

    `routes` are the direct ones. With a `relay`, only the rows of its routes take them, and the
    others follow its fan.
    """

    def __init__(
        self,
        job: Job,
        number: int,
        routes: tuple[Route, Route],
        slots: Tensor,
        served: Tensor,
        wanted: Tensor,
        own_rows: int,
        own_entries: int,
        padding: int,
        relay: tuple[tuple[Route, Route], Fan] | None,
    ) -> None:
        super().__init__(job, number)
        self.routes, self.slots, self.served, self.wanted = routes, slots, served, wanted
        self.own_rows, self.all_rows = own_rows, own_rows + len(wanted)
        self.own_entries, self.padding = own_entries, padding
        self._relay = relay
        self._gather: Copy | Relayed = Copy(routes[0], served, slots)
        if relay is not None:
            self._gather = relayed_copy(self._gather, relay[0][0], relay[1])

    @classmethod
    def build(cls, job: Job, number: int, ids: Tensor, partition: Partition) -> GatherMap:
        """Collective, within the call `number`, whose header the ranks have compared.

        `ids` are int64 global rows, or -1.
        """
        group = job.graph
        first, last = partition.offsets[group.rank : group.rank + 2]
        kernels, own = kernels_for(ids.device), last - first
        remote, places, wanted, receives, padding = kernels.find_remote(
            ids, partition.offsets, group.rank
        )
        narrow = index_dtype(own + len(wanted))
        if narrow is index_dtype(partition.total):  # then nothing wider is needed on the way
            slots = (
                kernels.empty(ids.shape, narrow, ids.device).copy_(ids).sub_(first).clamp_(min=-1)
            )
        else:
            slots = (ids - first).clamp_(min=-1).to(narrow)
        slots[remote] = places.add_(own).to(slots.dtype)
        offsets, counts = kernels.upload((partition.offsets[:-1], receives), ids.device)
        wanted -= offsets.repeat_interleave(counts, output_size=len(wanted))
        wanted = wanted.to(index_dtype(max(partition.sizes)))
        routes = negotiate_routes(group, receives)
        served, relay = wanted, None
        if routes[0].largest_inbox:
            served = group.all_to_all(wanted, routes[0].receives, routes[0].sends)
            relay = _plan_relay(group, routes[0], served)
        own_entries = len(ids) - len(remote) - padding
        return cls(job, number, routes, slots, served, wanted, own, own_entries, padding, relay)

    def stage(self, transposed: bool, dtype: torch.dtype) -> Copy | Sum | Relayed:
        return self._scatter if transposed else self._gather

    @functools.cached_property
    def halo(self) -> GatherMap:
        """The same exchange, giving every slot once: own rows, then the wanted ones."""
        refuse_capture(self.slots.device)
        slots = torch.arange(self.all_rows, dtype=self.slots.dtype, device=self.slots.device)
        rows = self.served, self.wanted, self.own_rows, self.own_rows
        return GatherMap(self.job, self.number, self.routes, slots, *rows, 0, self._relay)

    def distinct(self) -> tuple[GatherMap, Tensor]:
        """The same exchange, giving each slot in use once, and each entry's place among those."""
        is_used = self.slots.new_zeros(self.all_rows + 1, dtype=torch.bool)  # the last is for -1
        is_used[self.slots] = True
        places = is_used.cumsum(0).sub_(1).to(self.slots.dtype)[self.slots]
        slots, padding = is_used.nonzero().view(-1).to(self.slots.dtype), min(self.padding, 1)
        slots[len(slots) - padding :] = -1
        rows = self.served, self.wanted, self.own_rows, len(slots) - len(self.wanted) - padding
        gather = GatherMap(self.job, self.number, self.routes, slots, *rows, padding, self._relay)
        return gather, places

    @functools.cached_property
    def by_slot(self) -> Csr:
        """For each slot, the places of the index that name it."""
        refuse_capture(self.slots.device)
        return kernels_for(self.job.device).group(self.slots, self.all_rows, self.padding)

    @functools.cached_property
    def _scatter(self) -> Sum | Relayed:
        refuse_capture(self.slots.device)
        ptr, col, own = self.by_slot.ptr, self.by_slot.col, self.own_rows
        split = self.own_entries
        stage = Sum(
            self.routes[1],
            send=Sparse(Csr(ptr[own:] - split, col[split:])),
            own=Sparse(Csr(ptr[: own + 1], col[:split])),
            remote=Sparse(kernels_for(self.job.device).group(self.served, own, 0)),
        )
        if self._relay is None:
            return stage
        routes, fan = self._relay
        return relayed_sum(stage, routes[1], None, fan)


def _plan_relay(
    group: Group, route: Route, served: Tensor
) -> tuple[tuple[Route, Route], Fan] | None:
    """Collective. None if the rows should go directly."""
    if not could_be_worth_relaying(group, route):
        return None
    crossing, direct = stand_ins(group, route, served), group.hosts.far_total(route.sends)
    spared = int((crossing != torch.arange(len(served), device=served.device)).sum())
    if not is_worth_relaying(group, direct, direct - spared):
        return None
    fan = Fan.build(group, route, crossing)
    return thinned_routes(group, route, fan.arrives), fan
