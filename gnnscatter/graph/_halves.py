"""Aggregating float16 or bfloat16 rows with no more bytes on the wire than they need.

A source's row travels as it is. A partial sum travels as float32, so that a result is rounded once.
"""

import dataclasses

import torch
from torch import Tensor

from .._control import Group
from .._engine import Mixed, Sparse, Sum
from .._kernels import Csr, index_dtype
from ..transport import MixedRoute, Part, Route, negotiate_routes


class HalvesRoute:
    """One direction of an aggregation, counted in rows of halves. Building it is collective.

    Args:
        route: counts copies and sums alike.
        sums: how many of the rows from each rank are sums.
        sums_first: whether each sender's sums come before its copies, or after.
    """

    def __init__(self, group: Group, route: Route, sums: list[int], sums_first: bool) -> None:
        self._inbox, receives = _parts(route.receives, sums, sums_first)
        halves, _ = negotiate_routes(group, receives)
        outbox, _ = _parts(route.sends, group.all_to_all_json(sums), sums_first)
        self._route = MixedRoute(**dataclasses.asdict(halves), parts=outbox)
        self._stage: Mixed | None = None

    def stage(self, wide: Sum) -> Mixed:
        """Not collective. The same map as `wide`, built at the first use."""
        if self._stage is None:
            with torch.inference_mode(False):
                copies, sums = (self._reading(wide, kind) for kind in (False, True))
            self._stage = Mixed(self._route, wide.send, wide.own, copies, sums)
        return self._stage

    def _reading(self, stage: Sum, wide: bool) -> Sparse:
        """The remote entries that read one kind of row, renumbered for the inbox in that type."""
        (csr, weight), dtype = stage.remote, index_dtype(self._route.inbox_rows)
        numbers = csr.col.new_full((stage.route.inbox_rows,), -1, dtype=dtype)
        for part in self._inbox:
            if part.wide == wide:
                first = part.place // (1 + wide)
                torch.arange(first, first + part.rows, out=numbers[part.first :][: part.rows])
        cols: Tensor = numbers.index_select(0, csr.col)
        kept = (cols >= 0).nonzero().view(-1)
        pattern = Csr(torch.searchsorted(kept, csr.ptr), cols[kept])
        return Sparse(pattern, None if weight is None else weight[kept])


def _parts(rows: list[int], sums: list[int], sums_first: bool) -> tuple[list[Part], list[int]]:
    """The parts of an inbox or an outbox, and its size per peer in rows of halves.

    An odd number of copies is followed by a gap, so that every sum begins at an even row.
    """
    parts, sizes, first, place = [], [], 0, 0
    for peer, (every, summed) in enumerate(zip(rows, sums, strict=True)):
        began = place
        for wide in sums_first, not sums_first:
            if count := summed if wide else every - summed:
                parts.append(Part(peer, first, count, place, wide))
                first += count
                place += 2 * count if wide else count + count % 2
        sizes.append(place - began)
    return parts, sizes
