"""An index with its routes worked out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_choice, check_index, check_partition, check_range
from .._compat import mark_rows_dynamic, thread_count
from .._control import header, operation
from .._engine import GatherMap, owners_of
from .._job import Job, current_job
from .._kernels import ACCUMULATOR, kernels_for, plain, refuse_capture
from .._torchlib import (
    Call,
    Collective,
    checking,
    each_sample,
    fake_handle,
    is_direct,
    new_handle,
    size_marker,
    target_of,
)
from ..partition import Partition

OUT_OF_RANGE = ("raise", "ignore")


class Plan:
    """The routes of an index, built once and used for rows of any width and dtype.

    Building is collective over the graph group. A plan keeps no reference to `index`.

    Args:
        index: this rank's global row numbers, int32 or int64: `[E]`, or `[B, E]` for an index per
            sample of a batch. -1 is padding. For node ids, use `graph.row_of`.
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

    @operation("plan", traceable=True)
    def __init__(self, index: Tensor, partition: Partition, out_of_range: str = "raise") -> None:
        group = current_job().graph
        with checking():
            check_partition(partition, group)
            check_plan_arguments(index, out_of_range)
        self._set(plan_index(index, partition.sizes, 0, out_of_range), partition)

    def __repr__(self) -> str:
        return f"Plan(shape={list(self.shape)}, partition={self.partition})"

    def __deepcopy__(self, memo: dict) -> Plan:
        return self  # it does not change

    def _set(self, planned: PlanArguments, partition: Partition) -> None:
        handle, entries, rows, samples = self._planned = planned
        self.partition = partition
        self.shape = torch.Size((entries,) if samples is None else (samples, entries))
        self._markers = size_marker(entries), size_marker(rows)
        self._state = state = target_of(handle) if is_direct(handle) else None
        self._halo = None
        if state and samples is None and not state.gather.padding and state.gather.slots.is_cpu:
            slots = state.gather.slots.detach()
            mark_rows_dynamic(slots)
            self._halo = (
                new_handle(_HaloOf(state.gather)),
                size_marker(state.gather.all_rows),
                slots,
            )


class PlanArguments(NamedTuple):
    """What an operator is told of a plan."""

    handle: Tensor  # of its PlanState
    entries: int  # of this rank's index, per sample
    rows: int  # that this rank owns, per sample
    samples: int | None  # None unless there is an index per sample


class PlanState:
    """What a plan's handle stands for.

    Attributes:
        gather: the linear map. Its transpose scatters.
        entries: how many entries each rank's index has, per sample.
        layouts: for one end of a graph's edges, how the edges and those nodes are spread.
        end: kept here by formulas over the entries.
    """

    def __init__(self, gather: GatherMap, entries: Partition) -> None:
        self.gather, self.entries = gather, entries
        self.layouts: Any = None
        self.end: Any = None
        self._counted = gather
        self._counts: dict[torch.dtype, Tensor] = {}

    def by_distinct_rows(self, gather: GatherMap) -> PlanState:
        """For sums over each row's entries. Its mean still divides by the number of entries."""
        state = PlanState(gather, self.entries)
        state._counted, state._counts = self._counted, self._counts
        return state

    def counts(self, op: str, dtype: torch.dtype) -> Tensor:
        """Collective on first use. How many entries name each of this rank's rows, at least 1."""
        total = ACCUMULATOR[dtype]
        if total not in self._counts:
            refuse_capture(self.gather.slots.device)
            with torch.inference_mode(False):
                ones = torch.ones_like(self._counted.slots, dtype=torch.int64)
                counts = self._counted.run(f"{op} (counting for a mean)", ones, True)
                self._counts[total] = counts.clamp_(min=1).to(total)
        return self._counts[total]


class _HaloOf:
    """In place of a PlanState: the same exchange, which gives each slot once."""

    def __init__(self, whole: GatherMap) -> None:
        self._whole = whole

    @property
    def gather(self) -> GatherMap:
        return self._whole.halo


def halo_for_the_compiler(plan: object, x: Tensor) -> tuple[Tensor, int, Tensor] | None:
    """In compiled code: a plan of the halo, its number of rows, and each entry's row in it.

    Indexing by those is left to the compiler, which fuses it with the code around it. That is done
    only where its sums have a fixed order: on one CPU thread. Peers see the same exchange anyway.
    """
    if not isinstance(plan, Plan) or plan._halo is None or thread_count() > 1:
        return None
    handle, marker, slots = plan._halo
    return (handle, marker.shape[0], slots) if x.dtype in (torch.float32, torch.float64) else None


def planned(plan: Plan) -> PlanArguments:
    if not torch.compiler.is_compiling():
        return plan._planned
    entries, rows = plan._markers
    return PlanArguments(
        plan._planned.handle, entries.shape[0], rows.shape[0], plan._planned.samples
    )


def plan_from(planned: PlanArguments, partition: Partition) -> Plan:
    """Not collective. A Plan for routes that exist."""
    plan = object.__new__(Plan)
    plan._set(planned, partition)
    return plan


def state_of_plan(plan: Plan) -> PlanState:
    return plan._state or target_of(plan._planned.handle)


def check_plan_job(plan: Plan, job: Job) -> None:
    """Compiled code leaves this to its operators."""
    if not torch.compiler.is_compiling() and plan._state is not None:
        check_job(plan._state.gather, job)


def check_job(gather: GatherMap, job: Job) -> None:
    if gather.job is not job:
        raise ValueError(
            "a plan or graph works only in the job that built it, but this one is from before "
            "gs.shutdown(); build it again"
        )


def check_plan_arguments(index: Tensor, out_of_range: str) -> None:
    check_choice("out_of_range", out_of_range, OUT_OF_RANGE)
    if check_index("index", index).dim() not in (1, 2):
        raise ValueError(
            f"index must have the shape [E], or [B, E] for a batch, but has {list(index.shape)}; "
            "flatten it"
        )


def checked_ids(index: Tensor, total: int, out_of_range: str) -> Tensor:
    """The index as int64, with every entry a row or -1."""
    ids = plain(index.long())
    if out_of_range == "ignore":
        return ids.masked_fill((ids < 0) | (ids >= total), -1)
    fix = 'use -1 for padding, or out_of_range="ignore" to drop such entries'
    check_range("index", ids, -1, total, fix)
    return ids


def plan_index(index: Tensor, sizes: Sequence[int], rows: int, out_of_range: str) -> PlanArguments:
    """Collective. The rows are split as in `sizes`, or if that is empty, this rank has `rows`."""
    handle = _build(Call("plan"), index, list(sizes), rows, out_of_range)
    rows = sizes[current_job().graph.rank] if sizes else rows
    return PlanArguments(
        handle, index.shape[-1], rows, index.shape[0] if index.dim() == 2 else None
    )


def shared_sizes(rows: int, index: Tensor) -> Partition:
    """Collective. For a gather by a tensor: all ranks' numbers of rows."""
    group = current_job().graph
    group.check_collective(header("dist_gather", index="a tensor", index_dims=index.dim()))
    return Partition(group.all_gather_json(rows))


class _Build(Collective):
    schema = "plan(Tensor index, SymInt[] sizes, SymInt rows, str out_of_range) -> Tensor"

    def run(self, call: Call, _: bool, index: Tensor, sizes: Any, rows: int, how: str) -> Tensor:
        job = current_job()
        group, partition = job.graph, Partition(sizes) if sizes else shared_sizes(rows, index)
        with checking():
            ids = checked_ids(index, partition.total, how).to(job.device)
        samples = index.shape[0] if index.dim() == 2 else None
        number = group.check_collective(header("Plan", partition=partition.sizes, samples=samples))
        entries = Partition(group.all_gather_json(index.shape[-1]))
        with torch.inference_mode(False):  # a plan may be used for training later
            if samples is not None:
                ids, partition = _flattened(ids, partition)
            return new_handle(PlanState(GatherMap.build(job, number, ids, partition), entries))

    def fake(self, *_: Any) -> Tensor:
        return fake_handle()

    def vmap(self, batch: Any, dims: Any, call: Call, *args: Any) -> tuple[Tensor, int]:
        handles: list[Tensor] = []

        def build(*sample: Any) -> Tensor:
            handles.append(self(call, *sample))
            return handles[-1]

        stacked, _ = each_sample(build, batch.batch_size, dims, args)
        # The stack holds copies of the numbers, so it must keep the handles themselves alive.
        torch.func.debug_unwrap(stacked).untyped_storage().handles = handles  # type: ignore[attr-defined]
        return stacked, 0


_build = _Build()


def _flattened(ids: Tensor, partition: Partition) -> tuple[Tensor, Partition]:
    """Number the rows as they lie in each rank's `[B, rows]`, so a batch needs no copy."""
    samples, owner = len(ids), owners_of(ids, partition).clamp_(max=len(partition.sizes) - 1)
    ranges = kernels_for(ids.device).upload((partition.offsets[:-1], partition.sizes), ids.device)
    first, size = ranges[:, owner]
    sample = torch.arange(samples, device=ids.device)[:, None]
    flat = (first * (samples - 1) + sample * size + ids).masked_fill_(ids < 0, -1)
    return flat.view(-1), Partition(rows * samples for rows in partition.sizes)
