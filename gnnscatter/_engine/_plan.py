"""An index with its routes worked out."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import check_choice, check_index, check_partition, check_range
from .._control import header, operation
from .._job import Job, current_job
from .._kernels import ACCUMULATOR, kernels_for, plain, refuse_capture
from ..partition import Partition
from ._routing import Gather, owners_of

__all__ = ["Plan"]

_OUT_OF_RANGE = ("raise", "ignore")


class Plan:
    """The routes of an index, built once and used for rows of any width and dtype.

    Building is collective over the graph group. A plan keeps no reference to `index`.

    Args:
        index: this rank's global row numbers, int32 or int64: `[E]`, or `[B, E]` for an index per
            sample of a batch. -1 is padding.
        partition: of the rows that `index` refers to.
        out_of_range: "raise" an IndexError on all ranks, or "ignore" such entries as padding.

    Attributes:
        partition: as given.
        shape: of this rank's index.

    Example:
        >>> plan = gs.Plan(index, gs.Partition.even(rows, mesh.graph_size))
        >>> picked = gs.dist_gather(x, plan)
        >>> summed = gs.dist_scatter(picked, plan)
    """

    @operation("plan")
    def __init__(self, index: Tensor, partition: Partition, out_of_range: str = "raise") -> None:
        job = current_job()
        group = job.graph
        with group.checking():
            check_partition(partition, group)
            ids = _checked_ids(index, partition.total, out_of_range).to(job.device)
        self.partition, self.shape = partition, index.shape
        self._samples = index.shape[0] if index.dim() == 2 else None
        number = group.check_collective(
            header("Plan", partition=partition.sizes, samples=self._samples)
        )
        self._entries = Partition(group.all_gather_json(index.shape[-1]))
        self._rows = partition.sizes[group.rank]
        self._counts: dict[torch.dtype, Tensor] = {}
        with torch.inference_mode(False):  # a plan may be used for training later
            if self._samples is not None:
                ids, partition = _flattened(ids, partition)
            self._gather = Gather.build(job, number, ids, partition)

    def __repr__(self) -> str:
        return f"Plan(shape={list(self.shape)}, partition={self.partition})"

    def _check_job(self, job: Job) -> None:
        if self._gather.job is not job:
            raise ValueError(
                "a plan or graph works only in the job that built it, but this one is from before "
                "gs.shutdown(); build it again"
            )

    def _divisor(self, op: str, dtype: torch.dtype) -> Tensor:
        """Collective on first use. How many entries name each of this rank's rows, at least 1."""
        total = ACCUMULATOR[dtype]
        if total not in self._counts:
            refuse_capture(self._gather.slots.device)
            with torch.inference_mode(False):
                ones = torch.ones_like(self._gather.slots, dtype=torch.int64)
                counts = self._gather.apply(f"{op} (counting for a mean)", ones, True)
                self._counts[total] = counts.clamp_(min=1).to(total)
        return self._counts[total]


def _checked_ids(index: Tensor, total: int, out_of_range: str) -> Tensor:
    check_choice("out_of_range", out_of_range, _OUT_OF_RANGE)
    ids = plain(check_index("index", index).long())
    if ids.dim() not in (1, 2):
        raise ValueError(
            f"index must have the shape [E], or [B, E] for a batch, but has {list(ids.shape)}; "
            "flatten it"
        )
    if out_of_range == "ignore":
        return ids.masked_fill((ids < 0) | (ids >= total), -1)
    fix = 'use -1 for padding, or out_of_range="ignore" to drop such entries'
    check_range("index", ids, -1, total, fix)
    return ids


def _flattened(ids: Tensor, partition: Partition) -> tuple[Tensor, Partition]:
    """Number the rows as they lie in each rank's `[B, rows]`, so a batch needs no copy."""
    samples, owner = len(ids), owners_of(ids, partition).clamp_(max=len(partition.sizes) - 1)
    ranges = kernels_for(ids.device).upload((partition.offsets[:-1], partition.sizes), ids.device)
    first, size = ranges[:, owner]
    sample = torch.arange(samples, device=ids.device)[:, None]
    flat = (first * (samples - 1) + sample * size + ids).masked_fill_(ids < 0, -1)
    return flat.view(-1), Partition(rows * samples for rows in partition.sizes)
