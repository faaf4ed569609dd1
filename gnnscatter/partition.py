"""Which rank holds which rows."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch

__all__ = ["Partition"]


class Numbering(NamedTuple):
    """For rows whose numbers are not their ids."""

    ids: torch.Tensor  # of the rows of one rank
    rank: int | None  # None if a pickle does not say
    checksum: int  # of all ranks' ids
    is_a_tensors: bool = False  # whether the ids are positions in a DistTensor, and not a graph's


@dataclass(frozen=True, init=False)
class Partition:
    """Consecutive ranges of rows: rank r holds `offsets[r]` up to `offsets[r + 1]`. Not collective.

    A graph's `partition` also knows which nodes its rows are. Equality compares the sizes only.

    Example:
        >>> Partition([3, 0, 2]).offsets
        (0, 3, 3, 5)
    """

    sizes: tuple[int, ...]
    offsets: tuple[int, ...] = field(repr=False, compare=False)
    total: int = field(repr=False, compare=False)
    _numbering = None
    _ends = ()

    def __init__(self, sizes: Iterable[int]) -> None:
        try:
            # A compiled function may know its sizes only when it runs. The plan checks them then.
            traced = torch.compiler.is_compiling()
            counts = tuple(sizes if traced else map(operator.index, sizes))
        except TypeError:
            raise TypeError(f"sizes must be integers, one per rank, but are {sizes!r}") from None
        if not traced and (not counts or min(counts) < 0):
            raise ValueError(f"sizes must give each rank 0 or more rows, but are {list(counts)}")
        object.__setattr__(self, "sizes", counts)
        object.__setattr__(self, "offsets", (0, *accumulate(counts)))
        object.__setattr__(self, "total", sum(counts))

    @classmethod
    def even(cls, total: int, parts: int) -> Partition:
        """Equal ranges; the first `total % parts` get one row more. Not collective."""
        if total < 0 or parts < 1:
            raise ValueError(f"need total >= 0 and parts >= 1, but got {total} and {parts}")
        return cls((total + parts - 1 - part) // parts for part in range(parts))

    def __getstate__(self) -> dict[str, Any]:
        return {"sizes": self.sizes, "numbering": self._numbering and tuple(self._numbering)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Partition.__init__(self, state["sizes"])
        if state["numbering"] is not None:
            object.__setattr__(self, "_numbering", Numbering(*state["numbering"]))


Partition.__module__ = "gnnscatter"  # the name that pickles give


def with_numbering(
    partition: Partition, numbering: Numbering | None, ends: tuple = ()
) -> Partition:
    """If the rows are edges, `ends` are the layouts of their nodes."""
    copy = Partition(partition.sizes)
    vars(copy).update(_numbering=numbering, _ends=ends)
    return copy


def ends_of(partition: Partition) -> tuple:
    return partition._ends


def numbering_of(partition: Partition) -> Numbering | None:
    """None if each row's id is its number."""
    return partition._numbering


def order_of(partition: Partition) -> int | None:
    """Equal for partitions that number their rows alike."""
    return None if partition._numbering is None else partition._numbering.checksum  # type: ignore[attr-defined]
