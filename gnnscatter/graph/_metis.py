"""Owners that cut few edges and share the work equally, from METIS."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from .._control import Group

# METIS misses its balance on tiny graphs and around hubs. Beyond this factor, ranges are better.
_TOLERANCE = 1.1


def _library() -> ModuleType:
    try:
        import pymetis
    except ImportError as error:
        raise ImportError(
            f'the "metis" partitioner needs pymetis, which cannot be imported ({error}); run '
            '`pip install pymetis`, or use the "balanced" partitioner'
        ) from error
    return pymetis


def shared_owners(src: Tensor, dst: Tensor, counts: tuple[int, ...], group: Group) -> list[Tensor]:
    """Collective, after `check_collective`. The first rank places all ranks' edges."""
    edges = group.all_gather_json(len(src))
    sends = [len(src)] + [0] * (group.size - 1)
    receives = edges if group.rank == 0 else [0] * group.size
    src, dst = (group.all_to_all(ends, sends, receives).cpu() for ends in (src, dst))
    result, failure = torch.empty(sum(counts), dtype=torch.int32), None
    if group.rank == 0:
        try:
            result.copy_(torch.cat(metis_owners(src, dst, counts, group.size, group.hosts.members)))
        except ImportError as error:
            failure = ("import", str(error))
        except (MemoryError, RuntimeError) as error:
            failure = ("run", f'METIS failed with {error!r}; use the "balanced" partitioner')
    if failure := group.all_gather_json(failure)[0]:
        kind = ImportError if failure[0] == "import" else RuntimeError
        raise kind(f"{failure[1]} (on rank {group.ranks[0]})")
    result = result.to(group.device)
    work = dist.broadcast(result, group.ranks[0], group.process_group, async_op=True)
    group.finish(work, group.device)
    return list(result.split(list(counts)))


def metis_owners(
    src: Tensor,
    dst: Tensor,
    counts: tuple[int, ...],
    parts: int,
    hosts: Sequence[Sequence[int]] = (),
) -> list[Tensor]:
    """Each node's part, for each of `counts`: one set of nodes, or sources and destinations.

    `hosts` has each host's parts; by default all are on one. A node's work is its in-degree + 1.
    The order of the edges doesn't matter.
    """
    if parts == 1:
        return [torch.zeros(count, dtype=torch.int64) for count in counts]
    total = sum(counts)
    u, v = src.numpy(), dst.numpy() + (total - counts[-1])
    result = weighted_owners(
        u, v, np.bincount(v, minlength=total) + 1, counts, hosts or [range(parts)]
    )
    return list(torch.from_numpy(result).split(list(counts)))


def weighted_owners(
    u: NDArray, v: NDArray, work: NDArray, counts: tuple[int, ...], hosts: Sequence[Sequence[int]]
) -> NDArray:
    """The part of each node that has a `work`. `counts` are the sides, which each get a share.

    `hosts` has each host's parts. The graph is cut between the hosts first, and then within each.
    """
    sizes = np.array([len(parts) for parts in hosts])
    if len(hosts) == 1:
        return np.asarray(hosts[0])[_cut(u, v, work, counts, np.ones(sizes[0], np.int64))]
    host_of, result = _cut(u, v, work, counts, sizes), np.zeros(len(work), np.int64)
    inner = np.flatnonzero(host_of[u] == host_of[v])
    edges = _by_host(host_of[u[inner]], len(hosts))
    for parts, nodes, within in zip(hosts, _by_host(host_of, len(hosts)), edges, strict=True):
        if len(parts) == 1 or not len(nodes):
            result[nodes] = parts[0]
            continue
        ends = (nodes.searchsorted(end[inner[within]]) for end in (u, v))
        sides = tuple(np.diff(nodes.searchsorted(np.cumsum((0, *counts)))))
        result[nodes] = weighted_owners(next(ends), next(ends), work[nodes], sides, [parts])
    return result


def _by_host(host_of: NDArray, hosts: int) -> list[NDArray]:
    """For each host, the places that name it, in order."""
    return np.split(host_of.argsort(kind="stable"), np.bincount(host_of, None, hosts).cumsum()[:-1])


def _cut(u: NDArray, v: NDArray, work: NDArray, counts: tuple[int, ...], ranks: NDArray) -> NDArray:
    """Each node's piece. A piece gets the work of its number of `ranks`."""
    from scipy.sparse import csr_array

    total, pieces = len(work), len(ranks)
    # METIS takes an undirected graph without loops. A link weighs as many as the edges behind it.
    u, v = u[u != v], v[u != v]
    links = csr_array((np.ones(len(u), np.int64), (u, v)), (total, total))
    del u, v
    links = links + links.T
    linked = np.diff(links.indptr) > 0
    result = np.zeros(total, np.int64)
    numbers = linked.cumsum() - 1
    starts = np.append(links.indptr[:-1][linked], links.nnz)
    result[linked] = _bisect(starts, numbers[links.indices], links.data, work[linked], ranks)

    # Unlinked nodes would stall the coarsening. They cut nothing, so they fill the lightest parts.
    load = np.bincount(result[linked], work[linked], pieces)
    for side in np.split(np.arange(total), counts[:-1]):
        if len(lone := side[~linked[side]]):
            room = np.maximum((load.sum() + work[lone].sum()) * ranks / ranks.sum() - load, 0)
            result[lone] = _ranges(work[lone], room)
            load = load + np.bincount(result[lone], work[lone], pieces)
    return result


def _bisect(
    starts: NDArray, neighbours: NDArray, weights: NDArray, work: NDArray, ranks: NDArray
) -> NDArray:
    metis, parts = _library(), int(ranks.sum())
    if len(work) <= parts:
        return np.repeat(np.arange(len(ranks)), ranks)[: len(work)]
    # A node heavier than a share counts as exactly one, so that the others share the rest equally.
    rest, left = int(work.sum()), parts
    for weight in np.sort(work)[:-parts:-1]:
        if weight * left <= rest:
            break
        rest, left = rest - weight, left - 1
    capped = np.minimum(work, max(rest // left, 1))
    dtype = metis.zero_copy_dtype()
    cut = metis.part_graph(
        len(ranks),
        metis.CSRAdjacency(starts.astype(dtype, copy=False), neighbours.astype(dtype, copy=False)),
        vweights=capped.astype(dtype, copy=False),
        eweights=weights.astype(dtype, copy=False),
        tpwgts=_fractions(ranks),
        recursive=True,  # as few cut edges as k-way, and 0.1% of imbalance per level, not 3%
        options=metis.Options(seed=0),
    )
    result, ranges = np.asarray(cut.vertex_part), _ranges(capped, ranks)
    heaviest, plain = (
        (np.bincount(choice, work, len(ranks)) / ranks).max() for choice in (result, ranges)
    )
    return result if heaviest <= _TOLERANCE * plain else ranges


def _fractions(ranks: NDArray) -> list[float] | None:
    """Each piece's share of the work, as METIS takes it; None for equal ones."""
    if ranks.min() == ranks.max():
        return None
    shares = (ranks[:-1] / ranks.sum()).tolist()
    return [*shares, 1 - sum(shares)]


def _ranges(work: NDArray, shares: NDArray) -> NDArray:
    """The part whose share of the work holds each node's midpoint."""
    ends = shares.cumsum()[:-1] * (work.sum() / shares.sum())
    return np.searchsorted(ends, work.cumsum() - work / 2, side="right")
