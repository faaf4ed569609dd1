"""Aggregating float16 or bfloat16 rows with no more bytes on the wire than they need.

A source's row travels as it is. A partial sum travels as float32, so that a result is rounded once.
"""

import dataclasses

import torch
from torch import Tensor

from .._control import Group
from .._engine import Copy, Mixed, Relayed, Sum, renumbered
from .._kernels import index_dtype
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
        self._stage: Mixed | Relayed | None = None

    def stage(self, wide: Sum | Relayed) -> Mixed | Relayed:
        """Not collective. The same map as `wide`, built at the first use."""
        if self._stage is None:
            with torch.inference_mode(False):
                self._stage = self._mixed(wide, 0) if isinstance(wide, Sum) else self._relayed(wide)
        return self._stage

    def _mixed(self, stage: Sum, handed: int) -> Mixed:
        copies, sums = (
            renumbered(stage.remote, self._numbers(stage, wide, handed)) for wide in (False, True)
        )
        return Mixed(self._route, stage.send, stage.own, copies, sums)

    def _relayed(self, stage: Relayed) -> Relayed:
        """Only sums are collected, and only copies are handed on."""
        collect, crossing, hand_on = stage
        assert isinstance(crossing, Sum)
        if hand_on is None:
            return Relayed(collect, self._mixed(crossing, 0), None)
        handed = hand_on.route.inbox_rows
        numbers, rows = self._numbers(crossing, False, handed), self._route.inbox_rows + handed
        slots = torch.arange(rows + rows % 2, dtype=numbers.dtype, device=numbers.device)
        slots[rows:] = -1  # an even number of rows can be read as float32
        hand_on = Copy(hand_on.route, numbers[hand_on.served], slots)
        return Relayed(collect, self._mixed(crossing, handed), hand_on)

    def _numbers(self, stage: Sum, wide: bool, handed: int) -> Tensor:
        """Each row's place in the inbox as one type reads it, or -1 if it has the other type.

        The last `handed` rows are copies that follow those of the route.
        """
        rows, halves = stage.route.inbox_rows, self._route.inbox_rows
        dtype = index_dtype(halves + handed + 1)
        numbers = stage.remote.csr.col.new_full((rows + handed,), -1, dtype=dtype)
        for part in *self._inbox, Part(-1, rows, handed, halves):
            if part.rows and part.wide == wide:
                first = part.place // (1 + wide)
                torch.arange(first, first + part.rows, out=numbers[part.first :][: part.rows])
        return numbers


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
