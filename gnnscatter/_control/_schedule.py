"""Who talks to whom, in which order, so that all ranks hear from all in about log N steps.

The pattern is recursive doubling: in step k, a rank swaps with the one whose index differs in bit
k. If the number of ranks is no power of two, each rank beyond the largest such power hands its part
to a proxy below it first, and gets the result from that proxy at the end.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Step(NamedTuple):
    """Send to `target`, then receive from `source`. Both are global ranks, or None."""

    target: int | None
    source: int | None
    #: In an all-to-all: whether a value for this global rank is passed on to `target`.
    forwards: Callable[[int], bool]


def steps_among(
    ranks: Sequence[int], rank: int, index_of: Callable[[int], int] | None = None
) -> list[Step]:
    """The steps of `rank`.

    `index_of` gives, for a value's destination, the index in `ranks` to which these steps take it.
    That lets the steps of one axis of a grid follow those of another.
    """
    place, mine = index_of or ranks.index, ranks.index(rank)
    core = 1 << (len(ranks).bit_length() - 1)
    if mine >= core:
        return [Step(ranks[mine - core], ranks[mine - core], lambda to: place(to) != mine)]

    def across(bit: int) -> Step:
        return Step(ranks[mine ^ bit], ranks[mine ^ bit], lambda to: bool((place(to) ^ mine) & bit))

    steps = [across(1 << k) for k in range(core.bit_length() - 1)]
    if (extra := mine + core) < len(ranks):
        steps.insert(0, Step(None, ranks[extra], lambda _: False))
        steps.append(Step(ranks[extra], None, lambda to: place(to) == extra))
    return steps


def split_by_host(ranks: Iterable[int], hosts: Sequence[object]) -> list[list[int]]:
    """`ranks` in lists that share a host. A rank whose entry in `hosts` is None is on its own."""
    sharing: dict[object, list[int]] = {}
    for rank in ranks:
        sharing.setdefault(rank if hosts[rank] is None else (hosts[rank],), []).append(rank)
    return list(sharing.values())


class Grid:
    """One rank's groups among `size` ranks, of which `columns` in a row share a graph.

    `hosts` has each rank's `host_id`. By default all are on one host.
    """

    def __init__(self, rank: int, size: int, columns: int, hosts: Sequence[str] = ()) -> None:
        self.hosts = hosts or [""] * size
        self.rank, first = rank, rank - rank % columns
        graph, data = range(first, first + columns), range(rank % columns, size, columns)
        self.ranks = {"graph": graph, "data": data, "world": range(size)}
        along = steps_among(graph, rank, lambda to: to % columns)
        across = steps_among(data, rank, lambda to: to // columns)
        self.steps = {"graph": along, "data": across, "world": along + across}

    def partners(self, hosts: Sequence[object]) -> set[int]:
        """The ranks to which this one stays connected. The relation is symmetric.

        They are those of its steps, those of the steps between hosts if it is the first on its
        host, and the ranks before and after it. With those two, no one rank cuts another off.
        """
        steps, size = list(self.steps["world"]), len(hosts)
        for axis in "graph", "data":
            leaders = [local[0] for local in split_by_host(self.ranks[axis], hosts)]
            if self.rank in leaders:
                steps += steps_among(leaders, self.rank)
        partners = {peer for step in steps for peer in step[:2] if peer is not None}
        return (partners | {(self.rank - 1) % size, (self.rank + 1) % size}) - {self.rank}
