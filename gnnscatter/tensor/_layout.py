"""Which positions of a tensor's split dimension each rank holds, and the routes to them."""

from __future__ import annotations

import functools
import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_range
from .._compat import without_torch_function
from .._control import header, operation
from .._job import current_job
from .._plan import Plan, gather, ids_of, planned, scatter
from .._torchlib import Call
from ..partition import Numbering, Partition, ends_of, order_of, with_numbering
from ._provenance import constant, holds, key_of, traced

_OP = "DistTensor"
_GATHER, _SCATTER = Call("dist_gather"), Call("dist_scatter")
_REMEMBERED = 16
_MOST_KEYS = 32  # for one tensor: a model may derive it in several ways


def from_all_ranks(what: str, value: Any) -> list[Any]:
    """Collective. Every rank's small JSON value."""
    group = current_job().graph
    group.check_collective(header(_OP, step=what))
    return group.all_gather_json(value)


def everywhere(what: str, true_here: bool) -> bool:
    """Collective."""
    group = current_job().graph
    group.check_collective(header(_OP, step=what), flags=not true_here)
    return not group.flags


def check_positions(positions: Tensor, size: int, least: int = 0) -> None:
    """Collective. Left to torch, only the ranks that hold a bad index would raise."""
    group = current_job().graph
    with group.checking():
        holds(_in_range, positions, least, size)
    group.check_collective(header(_OP, step="checking an index"))


def _in_range(positions: Tensor, least: int, size: int) -> bool:
    check_range("index", positions, least, size, "check the model's inputs")
    return True


@operation(_GATHER.name)
def gathered(x: Tensor, plan: Plan, dim: int = 0) -> Tensor:
    """Collective. `dist_gather` of plain rows of any dtype, also on the host of a GPU job."""
    routes, rows = planned(plan), x.to(current_job().device).movedim(dim, 0)
    y = gather(_GATHER, rows, routes.handle, routes.entries, False).to(x.device)
    return y.movedim(0, dim).contiguous() if dim else y


@operation(_SCATTER.name)
def _scattered(x: Tensor, plan: Plan) -> Tensor:
    return scatter(_SCATTER, x, planned(plan).handle, planned(plan).rows, "sum")


def _order(*origin: object) -> int:
    """Equal on all ranks, and for layouts that have come about in the same way."""
    return int.from_bytes(hashlib.blake2b(repr(origin).encode(), digest_size=7).digest())


class _Entry(NamedTuple):
    """What was built for `purpose` from `values`, and the provenance keys of those values."""

    purpose: tuple
    values: Tensor | None
    keys: deque[bytes]
    result: Any


class Layout:
    """This rank holds the positions `ids`. A row's number is its place in all ranks' rows, joined.

    Every method is collective, and all ranks hold corresponding layouts.

    Args:
        origin: what determines `ids`, equal on all ranks. Without one they are the row numbers.

    Attributes:
        ends: for edges, the layouts of the destinations and of the sources.
        parts: for a concatenation, the layouts that were joined.
        blocks: for a dimension merged with its neighbours, `(outer, layout, inner)`.
        knows_ids: False for rows that the user has only counted. They may be any graph's nodes.
    """

    def __init__(
        self,
        partition: Partition,
        ids: Tensor | None,
        origin: object,
        ends: tuple[Layout, ...] = (),
    ) -> None:
        self.partition, self.total, self.ends = partition, partition.total, ends
        self.knows_ids = True
        if ids is not None:
            self.ids = constant(ids)
        self.parts: Sequence[Layout] = ()
        self.blocks: tuple[int, Layout, int] | None = None
        self._order = origin if origin is None or isinstance(origin, int) else _order(origin)
        self._name = partition.sizes, self._order  # stands for it, without keeping it alive
        self._memory: list[_Entry] = []
        self._compared: dict[tuple, bool] = {}

    @classmethod
    def of(cls, partition: Partition, knows_ids: bool = True) -> Layout:
        """Not collective."""
        layout = cls(partition, None, order_of(partition), ends_of(partition))
        layout.knows_ids = knows_ids
        return layout

    @functools.cached_property
    def ids(self) -> Tensor:
        """Not collective. From the partition, and only when needed: a pickle opens with no job."""
        with without_torch_function():
            return constant(ids_of(self.partition))

    @classmethod
    def even(cls, total: int) -> Layout:
        return cls.of(Partition.even(total, current_job().graph.size))

    def without_memory(self) -> Layout:
        """Not collective. The same layout, with none of its plans."""
        copy = Layout(self.partition, self.ids, self._order, self.ends)
        copy.blocks, copy.knows_ids = self.blocks, self.knows_ids
        return copy

    def partition_with_ids(self) -> Partition:
        """Not collective. The partition from which `of` makes this layout again."""
        if self._order is None:
            return self.partition
        rank = current_job().graph.rank
        return with_numbering(
            self.partition, Numbering(self.ids, rank, self._order, True), self.ends
        )

    @property
    def is_in_order(self) -> bool:
        """Not collective. Whether the positions are known to be the row numbers."""
        return self._order is None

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
        if common := set(hits).intersection(*from_all_ranks(f"looking up {purpose[0]}", hits)):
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
        for padding in False, True:
            purpose = "a plan", target._name, padding
            self._memory.append(_Entry(purpose, positions, deque(maxlen=_MOST_KEYS), plan))

    def plan(self, positions: Tensor, target: Layout, padding: bool = False) -> Plan:
        """The routes to `target`'s rows at `positions`, which has an entry per row of this one.

        With `padding`, a position may be -1.
        """
        positions = traced(Tensor.to, positions, self.ids.device, torch.int64)

        def build() -> Plan:
            return Plan(target.numbers(positions, padding), Partition(target.partition.sizes))

        return self.remember(("a plan", target, padding), positions, build)

    def numbers(self, positions: Tensor, padding: bool = False) -> Tensor:
        """The row numbers of `positions`."""
        check_positions(positions, self.total, -padding)
        if self._directory is None:
            return positions
        return gathered(self._directory + 1, Plan(positions, self._even)) - 1

    def same(self, other: Layout) -> bool:
        if self._name == other._name or self.partition != other.partition:
            return self._name == other._name
        if other._name not in self._compared:
            if len(self._compared) > _MOST_KEYS:
                self._compared.clear()
            equal = holds(torch.equal, self.ids, other.ids)
            self._compared[other._name] = everywhere("comparing rows", equal)
        return self._compared[other._name]

    def subset(self, mask: Tensor) -> tuple[Layout, Tensor]:
        """The layout of `rows[mask]`, and the places of those among this rank's rows.

        Indexing by the places gives what the mask would, but the host knows the result's size.
        """
        mask = traced(Tensor.to, mask, self.ids.device, torch.bool)

        def build() -> tuple[Layout | None, Tensor]:
            places, group = constant(mask.nonzero().view(-1)), current_job().graph
            partition = Partition(from_all_ranks("counting a mask", len(places)))
            if partition.total == self.total:
                return None, places
            if self.is_in_order:
                return Layout(partition, None, None, self.ends), places
            chosen = _scattered(mask.long(), self._in_order)
            before = sum(from_all_ranks("counting a mask", int(chosen.sum()))[: group.rank])
            ids = gathered(chosen.cumsum(0) + (before - 1), self._in_order)
            return Layout(partition, ids[places], ("mask", group.calls), self.ends), places

        layout, places = self.remember(("a mask",), mask, build)
        return layout or self, places

    def selection(self, positions: Tensor) -> tuple[Layout, Tensor]:
        """The same for `rows[positions]`, with one index for all ranks. No row has to move."""
        positions = traced(Tensor.to, positions, self.ids.device, torch.int64)

        def build() -> tuple[Layout, Tensor]:
            check_positions(positions, self.total)
            ascending, places = self.ids.sort()
            found = torch.searchsorted(ascending, positions.contiguous())
            entries = torch.cat([ascending, ascending.new_full((1,), -1)])[found] == positions
            entries = entries.nonzero().view(-1)
            digest = hashlib.blake2b(positions.cpu().contiguous().numpy().data, digest_size=8)
            every = from_all_ranks("an index", [len(entries), digest.hexdigest()])
            if any(theirs != every[0][1] for _, theirs in every):
                raise ValueError(
                    "a plain tensor that meets a DistTensor must be equal on all ranks, but this "
                    "index differs between them; draw it from the same seed on all of them"
                )
            origin = "index", self._name, every[0][1]
            layout = Layout(Partition(count for count, _ in every), entries, origin)
            return layout, constant(places[found[entries]])

        return self.remember(("an index",), positions, build)

    def join(self, others: Sequence[Layout]) -> Layout:
        """The layout of `cat([rows, *others])`."""
        parts = [self, *others]

        def build() -> Layout:
            starts = Partition(part.total for part in parts).offsets
            sizes = map(sum, zip(*(part.partition.sizes for part in parts), strict=True))
            ids = torch.cat([part.ids + start for part, start in zip(parts, starts, strict=False)])
            joined = Layout(Partition(sizes), ids, [part._name for part in parts], self.ends)
            # Copies, since a layout that its own memory refers to would outlive its graph.
            joined.parts = [part.without_memory() for part in parts]
            return joined

        return self.remember(("a concatenation", *others), None, build)

    def merged(self, outer: int, inner: int) -> Layout:
        """Not collective. The layout of `[outer, rows, inner]`, flattened."""
        if outer == inner == 1:
            return self
        before, after = (torch.arange(n, device=self.ids.device) for n in (outer, inner))
        ids = (before[:, None, None] * self.total + self.ids[:, None]) * inner + after
        sizes = Partition(n * outer * inner for n in self.partition.sizes)
        origin = None if outer == 1 and self.is_in_order else (outer, self._name, inner)
        merged = Layout(sizes, ids.flatten(), origin)
        merged.blocks = (outer, self, inner)
        return merged

    def end_with(self, total: int) -> Layout | None:
        """Not collective. If these are edges, the layout of their `total` nodes."""
        return next((end for end in self.ends if end.total == total), None)

    @property
    def _even(self) -> Partition:
        return Partition.even(self.total, len(self.partition.sizes))

    @functools.cached_property
    def _in_order(self) -> Plan:
        return Plan(self.ids, self._even)

    @functools.cached_property
    def _directory(self) -> Tensor | None:
        """Each position's row number, spread evenly over the ranks; None if they are equal."""
        numbers = Layout.of(Partition(self.partition.sizes))
        with torch.inference_mode(False):
            return None if self.same(numbers) else _scattered(numbers.ids, self._in_order)
