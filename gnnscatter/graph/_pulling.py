"""Choosing which sources of an aggregation travel, and which edges are summed where they start."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._control import Group, header
from .._engine import GatherMap, is_worth_relaying, peer_of_rows
from .._kernels import index_dtype, kernels_for
from ._cover import travelling_sources


class Pulling(NamedTuple):
    pulled: Tensor  # for each wanted source, whether its row travels
    by_hosts: bool  # whether rows are to be relayed; the same on all ranks


def choose_pulled(src: GatherMap, dst: GatherMap) -> Pulling:
    """Collective. By the cover between each pair of ranks, or of hosts if that saves enough."""
    group, device = src.job.graph, src.slots.device
    remote = (src.slots >= src.own_rows).nonzero().view(-1)
    sources, targets = src.slots[remote] - src.own_rows, dst.slots[remote]
    peers = peer_of_rows(src.routes[0].receives, device)
    pulled = _cover(sources, targets, peers, dst.own_rows)
    if not group.hosts.has_two_levels:
        return Pulling(pulled, False)
    group.check_collective(header("planning an aggregation by hosts", graph=src.number))
    hosts = kernels_for(device).upload(group.hosts.of, device)[peers]
    is_far = hosts != group.hosts.of[group.rank]
    far = is_far[sources].nonzero().view(-1)
    sources, targets = sources[far].long(), targets[far].long()
    direct = _rows_sent(sources, targets, peers, pulled & is_far, dst.own_rows)
    # Names that the ranks of a host agree on: a row's place on its owner, and then that owner.
    edges = (
        src.wanted[sources].long() * group.size + peers[sources],
        targets * group.size + group.rank,
    )
    travels, relayed = _cover_between_hosts(group, torch.stack(edges, 1), hosts[sources])
    if not is_worth_relaying(group, direct, relayed):
        return Pulling(pulled, False)
    pulled[sources] = travels
    return Pulling(pulled, True)


def _cover_between_hosts(group: Group, edges: Tensor, hosts: Tensor) -> tuple[Tensor, int]:
    """Collective. Whether each edge's source travels, and this rank's share of the rows that cross.

    All edges from one host meet on one rank of the receiving host, whose ranks take turns. That
    is more than a rank's share, so they meet in the host's memory, and not in a GPU's.
    """
    home, edges, hosts = edges.device, edges.cpu(), hosts.cpu()
    own, device, kernels = group.hosts.own, edges.device, kernels_for(edges.device)
    by_rank = kernels.group(kernels.upload(own, device)[hosts % len(own)], group.size, 0)
    sends = by_rank.ptr.diff().tolist()
    receives = group.all_to_all_json(sends)
    names, targets = group.all_to_all(edges[by_rank.col], sends, receives).unbind(1)
    answers, rows = torch.zeros(0, dtype=torch.uint8, device=device), 0
    if len(names):
        names, sources = kernels.distinct(names.contiguous())
        senders = kernels.upload(group.hosts.of, device)[names % group.size]
        bound = int(targets.max()) + 1
        pulled = _cover(sources, targets, senders, bound)
        answers, rows = pulled[sources].byte(), _rows_sent(sources, targets, senders, pulled, bound)
    travels = torch.empty(len(edges), dtype=torch.bool, device=device)
    travels[by_rank.col] = group.all_to_all(answers, receives, sends).bool()
    return travels.to(home), rows


def _cover(sources: Tensor, targets: Tensor, senders: Tensor, bound: int) -> Tensor:
    """Whether each source travels. `senders` has each one's sender; `targets` are below `bound`.

    The edges from different senders share no vertex, so one matching serves them all.
    """
    if not len(sources):
        return sources.bool()
    pairs = senders[sources].mul_(bound).add_(targets)
    destinations = kernels_for(pairs.device).distinct(pairs)[1].to(index_dtype(len(pairs)))
    travelling = travelling_sources(*(t.cpu().numpy() for t in (sources, destinations, senders)))
    return torch.from_numpy(travelling).to(pairs.device)


def _rows_sent(
    sources: Tensor, targets: Tensor, senders: Tensor, pulled: Tensor, bound: int
) -> int:
    """The `pulled` sources, and a sum for each sender and target of the other edges."""
    summed = (senders[sources] * bound + targets)[~pulled[sources]]
    return int(pulled.sum()) + (
        len(kernels_for(summed.device).distinct(summed)[0]) if len(summed) else 0
    )
