"""Planning a route by hosts, so that a row crosses the network once for each host.

A plan begins with a direct route, on which each rank gets its rows from their owners. Where several
ranks of a host get copies of one row, one of them is chosen to get it and hand it on. Backwards,
that same rank collects the others' partial sums and sends one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._control import Group
from .._kernels import Csr, Sparse, index_dtype, kernels_for
from ..transport import Route, negotiate_routes
from ._stages import Collect, Copy, Relayed, Sum

# Each further hop costs a copy and a round of headers. So rows go directly, unless that makes this
# much more cross the network, and at least so many rows more for each host.
WORTH_RELAYING, FEWEST_SAVED = 1.1, 64


def could_be_worth_relaying(group: Group, route: Route) -> bool:
    """Not collective, but the same on all ranks. Small plans need not ask each other."""
    most = route.largest_inbox * group.size
    return group.hosts.has_two_levels and most >= FEWEST_SAVED * len(group.hosts.members)


def is_worth_relaying(group: Group, direct: int, relayed: int) -> bool:
    """Collective, within a checked call. The arguments are this rank's share of what crosses."""
    direct, relayed = map(sum, zip(*group.all_gather_json([direct, relayed]), strict=True))
    fewest = FEWEST_SAVED * len(group.hosts.members)
    return direct > WORTH_RELAYING * relayed and direct - relayed >= fewest


def peer_of_rows(counts: Sequence[int], device: torch.device) -> Tensor:
    """For each row of an inbox or outbox that has so many rows for each peer, its peer."""
    sizes = kernels_for(device).upload(counts, device)
    return torch.arange(len(counts), device=device).repeat_interleave(
        sizes, output_size=sum(counts)
    )


def stand_ins(group: Group, route: Route, keys: Tensor) -> Tensor:
    """Not collective. For each row of the outbox, the row that crosses in its place, or itself.

    Rows with one key are copies of one row, and a row with the key -1 is like no other.
    """
    device, kernels = keys.device, kernels_for(keys.device)
    hosts = kernels.upload(group.hosts.of, device)[peer_of_rows(route.sends, device)]
    rows = torch.arange(len(keys), device=device)
    far = ((hosts != group.hosts.of[group.rank]) & (keys >= 0)).nonzero().view(-1)
    if len(far):
        distinct, kinds = kernels.distinct(hosts[far] * (keys.max().long() + 1) + keys[far])
        copies = kernels.group(kinds, len(distinct))
        # The ranks that need a row take turns, which spreads the work over their host.
        chosen = copies.col[copies.ptr[kinds] + kinds % copies.ptr.diff()[kinds]]
        rows[far] = far[chosen]
    return rows


class Fan(NamedTuple):
    """How the copies on a direct route fan out in the hosts that get them.

    Rows are named by their places in the direct route's outbox and inbox.
    """

    leaves: Tensor  # for each row of the outbox, whether it is still sent
    arrives: Tensor  # for each row of the inbox, whether it still comes from its owner
    routes: tuple[Route, Route]  # on which the other rows are handed on, and its reverse
    given: Tensor  # the rows of the inbox that this rank hands on, in the order of that route
    taken: Tensor  # and those that it is handed

    @classmethod
    def build(cls, group: Group, route: Route, crossing: Tensor) -> Fan:
        """Collective, within a checked call. `crossing` is what `stand_ins` gives."""
        device, kernels = crossing.device, kernels_for(crossing.device)
        leaves = crossing == torch.arange(len(crossing), device=device)
        relays = peer_of_rows(route.sends, device)[crossing]
        sends, lands_at = kernels.upload((route.sends, route.lands_at), device)
        places = crossing + (lands_at + sends - sends.cumsum(0))[relays]
        # Each receiver learns who has its row, and where in that rank's inbox.
        told = torch.stack([relays.masked_fill(leaves, -1), places], 1)
        told = told.to(index_dtype(max(route.largest_inbox, group.size)))
        relays, places = group.all_to_all(told, route.sends, route.receives).unbind(1)
        by_relay = kernels.group(relays.contiguous(), group.size)
        routes, taken = negotiate_routes(group, by_relay.ptr.diff().tolist()), by_relay.col.long()
        given = group.all_to_all(places[taken], routes[0].receives, routes[0].sends)
        return cls(leaves, relays < 0, routes, given.long(), taken)


def thinned_routes(group: Group, route: Route, arrives: Tensor) -> tuple[Route, Route]:
    """Collective, within a checked call. The route of the rows that arrive, and its reverse."""
    peers = peer_of_rows(route.receives, arrives.device)[arrives]
    return negotiate_routes(group, torch.bincount(peers, minlength=group.size).tolist())


def relayed_copy(stage: Copy, route: Route, fan: Fan) -> Relayed:
    """Not collective. The same map as `stage`, of which only the rows of `route` go directly."""
    places = _places(fan.arrives, fan.taken)
    crossing = Copy(route, stage.served[fan.leaves], stage.slots)
    return Relayed(None, crossing, Copy(fan.routes[0], places[fan.given], places))


def relayed_sum(stage: Sum, route: Route, copies: Fan | None, sums: Fan | None) -> Relayed:
    """Not collective. The same map as `stage`, of which only the rows of `route` go directly.

    `copies` is the fan of the stage's route, and `sums` that of its reverse.
    """
    device = stage.send.csr.col.device
    leaves = torch.ones(stage.route.outbox_rows, dtype=torch.bool, device=device)
    arrives = torch.ones(stage.route.inbox_rows, dtype=torch.bool, device=device)
    if copies is not None:
        leaves, arrives = leaves & copies.leaves, arrives & copies.arrives
    if sums is not None:
        leaves, arrives = leaves & sums.arrives, arrives & sums.leaves
    collect = hand_on = None
    places = _places(arrives, None if copies is None else copies.taken)
    if sums is not None and sums.routes[1].largest_inbox:
        into = kernels_for(device).group(_places(leaves)[sums.given], route.outbox_rows, 0)
        collect = Collect(sums.routes[1], _rows(stage.send, sums.taken), Sparse(into))
    if copies is not None and copies.routes[0].largest_inbox:
        every = torch.arange(
            route.inbox_rows + len(copies.taken), dtype=places.dtype, device=device
        )
        hand_on = Copy(copies.routes[0], places[copies.given], every)
    send = _rows(stage.send, leaves.nonzero().view(-1))
    return Relayed(collect, Sum(route, send, stage.own, renumbered(stage.remote, places)), hand_on)


def renumbered(matrix: Sparse, numbers: Tensor) -> Sparse:
    """Column c becomes `numbers[c]`, and is left out if that is -1."""
    csr, weight = matrix
    cols = numbers.index_select(0, csr.col)
    kept = (cols >= 0).nonzero().view(-1)
    pattern = Csr(torch.searchsorted(kept, csr.ptr), cols[kept])
    return Sparse(pattern, None if weight is None else weight[kept])


def _places(kept: Tensor, appended: Tensor | None = None) -> Tensor:
    """Each row's place if the `kept` ones come first, and then the `appended`; -1 for others."""
    rows = kept.nonzero().view(-1)
    rows = rows if appended is None else torch.cat([rows, appended])
    places = torch.full(kept.shape, -1, dtype=index_dtype(len(kept)), device=kept.device)
    places[rows] = torch.arange(len(rows), dtype=places.dtype, device=kept.device)
    return places


def _rows(matrix: Sparse, rows: Tensor) -> Sparse:
    csr, weight = matrix
    lengths = csr.ptr.diff()[rows]
    ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    entries = (csr.ptr[rows] - ptr[:-1]).repeat_interleave(lengths)
    entries += torch.arange(len(entries), device=entries.device)
    return Sparse(Csr(ptr, csr.col[entries]), None if weight is None else weight[entries])
