"""Which positions of a tensor's split dimension each rank holds, and the routes to them."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_range
from .._control import header
from .._engine import Plan
from .._job import current_job
from ..ops import dist_gather, dist_scatter
from ..partition import Partition
from ._provenance import constant, holds, key_of, traced

OP = "parallelize"
_REMEMBERED = 8
_MOST_KEYS = 32  # for one tensor: a model may derive it in several ways


def share(what: str, value: Any) -> list[Any]:
    """Collective. Every rank's small JSON value."""
    group = current_job().graph
    group.check_collective(header(OP, step=what))
    return group.all_gather_json(value)


def everywhere(what: str, true_here: bool) -> bool:
    """Collective."""
    return all(share(what, true_here))


def check_positions(positions: Tensor, size: int) -> None:
    """Collective. Left to torch, only the ranks that hold a bad index would raise."""
    group = current_job().graph
    with group.checking():
        holds(_in_range, positions, size)
    group.check_collective(header(OP, step="checking an index"))


def _in_range(positions: Tensor, size: int) -> bool:
    check_range("index", positions, 0, size, "check the model's inputs")
    return True


class _Entry(NamedTuple):
    """What was built for `purpose` from `values`, and the provenance keys of those values."""

    purpose: tuple
    values: Tensor | None
    keys: deque[bytes]
    result: Any


class Layout:
    """This rank holds the positions `ids`. A row's number is its place in all ranks' rows, joined.

    Every method is collective, and all ranks hold corresponding layouts.

    Attributes:
        ends: for edges, the layouts of the destinations and of the sources.
        parts: for a concatenation, the layouts that were joined.
        blocks: for a dimension merged with its neighbours, `(outer, layout, inner)`.
    """

    def __init__(self, partition: Partition, ids: Tensor, ends: tuple[Layout, ...] = ()) -> None:
        self.partition, self.total, self.ends = partition, partition.total, ends
        self.ids = constant(ids)
        self.parts: Sequence[Layout] = ()
        self.blocks: tuple[int, Layout, int] | None = None
        self._memory: list[_Entry] = []
        self._name = object()  # stands for this layout in a purpose, without keeping it alive

    @classmethod
    def ranges(cls, partition: Partition) -> Layout:
        group = current_job().graph
        ends = partition.offsets[group.rank : group.rank + 2]
        return cls(partition, torch.arange(*ends, device=group.device))

    @classmethod
    def even(cls, total: int) -> Layout:
        return cls.ranges(Partition.even(total, current_job().graph.size))

    def remember(self, purpose: tuple, values: Tensor | None, build: Callable[[], Any]) -> Any:
        """`build()`, or its earlier result for this purpose and these values.

        Models derive the same masks and indices in every step. The ranks agree on hit or miss.
        """
        purpose = tuple(part._name if isinstance(part, Layout) else part for part in purpose)
        key = None if values is None else key_of(values)
        fitting = {p: entry for p, entry in enumerate(self._memory) if entry.purpose == purpose}
        hits = [p for p, entry in fitting.items() if key in entry.keys] or [
            p
            for p, entry in fitting.items()
            if values is None or entry.values is None or torch.equal(entry.values, values)
        ]
        if common := set(hits).intersection(*share(f"looking up {purpose[0]}", hits)):
            entry = self._memory.pop(min(common))
        else:
            with torch.inference_mode(False), torch.no_grad():
                copy = None if values is None else values.clone()
                entry = _Entry(purpose, copy, deque(maxlen=_MOST_KEYS), build())
        if key is not None and key not in entry.keys:
            entry.keys.append(key)
        self._memory = [entry, *self._memory[: _REMEMBERED - 1]]
        return entry.result

    def know(self, target: Layout, positions: Tensor, plan: Plan) -> None:
        """Not collective. Take a plan that exists already."""
        self._memory.append(
            _Entry(("a plan", target._name), positions, deque(maxlen=_MOST_KEYS), plan)
        )

    def plan(self, positions: Tensor, target: Layout) -> Plan:
        """The routes to `target`'s rows at `positions`, which has an entry per row of this one."""
        positions = traced(Tensor.to, positions, self.ids.device, torch.int64)
        return self.remember(
            ("a plan", target), positions, lambda: Plan(target.numbers(positions), target.partition)
        )

    def numbers(self, positions: Tensor) -> Tensor:
        """The row numbers of `positions`."""
        check_positions(positions, self.total)
        return positions if self._directory is None else dist_gather(self._directory, positions)

    def same(self, other: Layout) -> bool:
        return self is other or (
            self.partition == other.partition
            and everywhere("comparing rows", holds(torch.equal, self.ids, other.ids))
        )

    def subset(self, mask: Tensor) -> tuple[Layout, Tensor]:
        """The layout of `rows[mask]`, and the places of those among this rank's rows.

        Indexing by the places gives what the mask would, but the host knows the result's size.
        """
        mask = traced(Tensor.to, mask, self.ids.device, torch.bool)

        def build() -> tuple[Layout | None, Tensor]:
            places = constant(mask.nonzero().view(-1))
            partition = Partition(share("counting a mask", len(places)))
            if partition.total == self.total:
                return None, places
            chosen = dist_scatter(mask.long(), self._in_order)
            before = sum(share("counting a mask", int(chosen.sum()))[: current_job().graph.rank])
            ids = dist_gather(chosen.cumsum(0) + (before - 1), self._in_order)
            return Layout(partition, ids[places], self.ends), places

        layout, places = self.remember(("a mask",), mask, build)
        return layout or self, places

    def join(self, others: Sequence[Layout]) -> Layout:
        """The layout of `cat([rows, *others])`."""
        parts = [self, *others]

        def build() -> Layout:
            starts = Partition(part.total for part in parts).offsets
            sizes = map(sum, zip(*(part.partition.sizes for part in parts), strict=True))
            ids = torch.cat([part.ids + start for part, start in zip(parts, starts, strict=False)])
            joined = Layout(Partition(sizes), ids, self.ends)
            # Copies, since a layout that its own memory refers to would outlive its graph.
            joined.parts = [Layout(part.partition, part.ids, part.ends) for part in parts]
            return joined

        return self.remember(("a concatenation", *others), None, build)

    def merged(self, outer: int, inner: int) -> Layout:
        """Not collective. The layout of `[outer, rows, inner]`, flattened."""
        if outer == inner == 1:
            return self
        before, after = (torch.arange(n, device=self.ids.device) for n in (outer, inner))
        ids = (before[:, None, None] * self.total + self.ids[:, None]) * inner + after
        merged = Layout(Partition(n * outer * inner for n in self.partition.sizes), ids.flatten())
        merged.blocks = (outer, self, inner)
        return merged

    def end_with(self, total: int) -> Layout | None:
        """Not collective. If these are edges, the layout of their `total` nodes."""
        return next((end for end in self.ends if end.total == total), None)

    @functools.cached_property
    def _in_order(self) -> Plan:
        return Plan(self.ids, Partition.even(self.total, len(self.partition.sizes)))

    @functools.cached_property
    def _directory(self) -> Tensor | None:
        """Each position's row number, spread evenly over the ranks; None if they are equal."""
        numbers = Layout.ranges(self.partition)
        return None if self.same(numbers) else dist_scatter(numbers.ids, self._in_order)
