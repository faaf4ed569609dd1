"""A graph with fixed weights, as one operator: `y = A @ x`."""

from __future__ import annotations

import torch
from torch import Tensor

from .._control import Group, header, operation
from .._engine import (
    Fan,
    GatherMap,
    LinearMap,
    Relayed,
    Sparse,
    Stage,
    Sum,
    peer_of_rows,
    relayed_sum,
    stand_ins,
    thinned_routes,
)
from .._kernels import ACCUMULATOR, Csr, Term, index_dtype, kernels_for
from ..transport import Route, negotiate_routes
from ._halves import HalvesRoute
from ._pulling import Pulling


def _sparse(rows: Tensor, cols: Tensor, weight: Tensor | None, shape: tuple[int, int]) -> Sparse:
    """Entries whose row is -1 are left out."""
    order = kernels_for(rows.device).group(rows, shape[0])
    csr = Csr(order.ptr, cols.index_select(0, order.col).to(index_dtype(shape[1])))
    return Sparse(csr, None if weight is None else weight.index_select(0, order.col))


def _transposed(matrix: Sparse, columns: int) -> Sparse:
    csr = matrix.csr
    return _sparse(csr.col, csr.row_of_entries(), matrix.weight, (columns, csr.rows))


def _merged(matrix: Sparse) -> Sparse:
    """Equal neighbours within a row become one entry, with the sum of their weights."""
    csr, weight = matrix
    if weight is None or not csr.entries:
        return matrix
    begins = csr.col.new_ones(csr.entries + 1, dtype=torch.bool)
    torch.ne(csr.col[1:], csr.col[:-1], out=begins[1:-1])
    starts = begins.index_fill_(0, csr.ptr, True).nonzero().view(-1)
    if len(starts) > csr.entries:
        return matrix
    entries = torch.arange(csr.entries, dtype=index_dtype(csr.entries), device=starts.device)
    sums = weight.new_empty(len(starts) - 1)
    kernels_for(sums.device).reduce(sums, [Term(Csr(starts, entries), None, weight)])
    return Sparse(Csr(torch.searchsorted(starts, csr.ptr), csr.col[starts[:-1]]), sums)


def _fans(
    group: Group, routes: tuple[Route, Route], send: Sparse, nodes_summed: Tensor
) -> tuple[Fan, Fan]:
    """Collective. Of the sources, which are copied forwards, and the destinations, backwards."""
    is_sum = group.all_to_all((nodes_summed >= 0).byte(), routes[1].sends, routes[1].receives)
    sources = send.csr.col[send.csr.ptr[:-1]].masked_fill(is_sum.bool(), -1)  # a copy has one entry
    forward, backward = (
        Fan.build(group, route, stand_ins(group, route, keys))
        for route, keys in zip(routes, (sources, nodes_summed), strict=True)
    )
    return forward, backward


def _halves(
    group: Group, routes: tuple[Route, Route], sums: Tensor
) -> tuple[HalvesRoute, HalvesRoute]:
    """Collective. `sums` counts the partial sums that come from each rank, forwards."""
    pushed = sums.tolist()
    # The transpose of a partial sum is a copy, and the other way round.
    sent = zip(routes[0].sends, group.all_to_all_json(pushed), strict=True)
    return (
        HalvesRoute(group, routes[0], pushed, sums_first=True),
        HalvesRoute(group, routes[1], [rows - summed for rows, summed in sent], sums_first=False),
    )


class Matrix(LinearMap):
    """Building is collective. `weight` is per edge; `diagonal` replaces the graph's self loops."""

    @operation("plan")
    def __init__(
        self,
        src: GatherMap,
        dst: GatherMap,
        pulling: Pulling,
        weight: Tensor | None,
        diagonal: Tensor | None = None,
    ) -> None:
        group = src.job.graph
        dtype = None if weight is None else weight.dtype
        call = header("planning an aggregation", graph=src.number, weights=dtype)
        super().__init__(src.job, group.check_collective(call))
        route, reverse, send, remote, nodes_summed = self._crossing(
            src, dst, pulling.pulled, weight
        )
        routes, is_sum, fans = (route, reverse), nodes_summed >= 0, None
        peers = peer_of_rows(route.receives, is_sum.device)
        if pulling.by_hosts:
            fans = _fans(group, routes, send, nodes_summed)
            arrives = fans[0].arrives & fans[1].leaves
            routes, is_sum = thinned_routes(group, route, arrives), is_sum & arrives
        self._halves = _halves(group, routes, torch.bincount(peers[is_sum], minlength=group.size))
        rows, cols = dst.slots.masked_fill(src.slots >= src.own_rows, -1), src.slots
        if diagonal is not None and weight is not None:
            nodes = torch.arange(dst.own_rows, dtype=rows.dtype, device=rows.device)
            rows = torch.cat([rows.masked_fill_(rows == cols, -1), nodes])
            cols, weight = torch.cat([cols, nodes]), torch.cat([weight, diagonal])
        own = _sparse(rows, cols, weight, (dst.own_rows, src.own_rows))
        # A transpose has its columns in order, which puts repeated edges side by side.
        send, own = (_merged(_transposed(part, src.own_rows)) for part in (send, own))
        remote = _merged(_transposed(remote, route.inbox_rows))
        backward = Sum(reverse, send=remote, own=own, remote=send)
        forward = Sum(
            route,
            send=_transposed(send, route.outbox_rows),
            own=_transposed(own, dst.own_rows),
            remote=_transposed(remote, dst.own_rows),
        )
        self._stages: tuple[Sum | Relayed, Sum | Relayed] = forward, backward
        if fans is not None:
            self._stages = (
                relayed_sum(forward, routes[0], fans[0], fans[1]),
                relayed_sum(backward, routes[1], fans[1], fans[0]),
            )

    def stage(self, transposed: bool, dtype: torch.dtype) -> Stage | Relayed:
        stage = self._stages[transposed]
        return stage if ACCUMULATOR[dtype] is dtype else self._halves[transposed].stage(stage)

    def _crossing(
        self, src: GatherMap, dst: GatherMap, pulled: Tensor, weight: Tensor | None
    ) -> tuple[Route, Route, Sparse, Sparse, Tensor]:
        """Collective. Split the edges from other ranks into the sender's matrix and our own.

        An inbox row is a pulled source or a pushed destination. The side that holds its edges
        gets their weights, and the other side a single entry of 1. Each peer's pushed rows come
        first. The last result has each inbox row's destination, or -1 if it is pulled.
        """
        group, nodes, kernels = self.job.graph, dst.own_rows, kernels_for(self.job.device)
        edges = (src.slots >= src.own_rows).nonzero().view(-1)
        wanted, target = src.slots[edges] - src.own_rows, dst.slots[edges].long()
        source, pull = src.wanted[wanted].long(), pulled[wanted]
        stride = nodes + (int(source.max()) + 1 if len(source) else 1)
        keys = peer_of_rows(src.routes[0].receives, wanted.device)[wanted].mul_(stride)
        keys, row = kernels.distinct(keys.add_(torch.where(pull, source + nodes, target)))
        peer, node, every = (
            keys // stride,
            keys % stride,
            torch.arange(len(keys), device=row.device),
        )
        receives = torch.bincount(peer, minlength=group.size)
        route, reverse = negotiate_routes(group, receives.tolist())

        def entries(mine: Tensor, ends: Tensor, lone: Tensor, end: Tensor) -> list[Tensor]:
            mine = mine.nonzero().view(-1)
            parts = [torch.cat([row[mine], every[lone]]), torch.cat([ends[mine], end[lone]])]
            if weight is not None:
                parts.append(torch.cat([weight[edges[mine]], weight.new_ones(int(lone.sum()))]))
            return parts

        rows, cols, *values = entries(pull, target, node < nodes, node)
        remote = _sparse(cols, rows, values[0] if values else None, (nodes, len(keys)))

        rows, cols, *values = entries(~pull, source, node >= nodes, node - nodes)
        order = kernels.group(rows, len(keys))
        lengths = order.ptr.diff()
        counts = order.ptr[torch.cat([receives.new_zeros(1), receives.cumsum(0)])].diff().tolist()
        arriving = group.all_to_all_json(counts)
        lengths = group.all_to_all(lengths, route.receives, route.sends)
        cols, *values = (
            group.all_to_all(part.index_select(0, order.col), counts, arriving)
            for part in (cols.to(src.wanted.dtype), *values)
        )
        ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        pushed = node.masked_fill(node >= nodes, -1)
        return route, reverse, Sparse(Csr(ptr, cols), *values), remote, pushed
