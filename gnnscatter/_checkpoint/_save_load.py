"""Saving and loading a job's state, at any rank count and under any partition.

Every tensor is stored as one global array, with its rows in the order of the user's ids.
"""

from __future__ import annotations

import inspect
import itertools
import math
import os
import pickle
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compat import current_backward
from .._control import Group, header, operation
from .._job import current_job
from ..comm import all_to_all, check_claims
from ..graph import checksum
from ..partition import Partition
from . import _dcp as dcp
from . import _folder as folders
from . import _random as streams
from ._reader import Reader
from ._state import (
    OUTLINE,
    Entry,
    Restoration,
    Snapshot,
    joined_moments,
    own_moments,
    spread_optimizers,
)

_BLOCK_BYTES = 1 << 20
_IN_A_HANDLER = (
    "a signal handler runs at any point of a step, and at another on each rank; let it only set a "
    "flag, and save after the step once gs.comm.all_reduce of the flags shows that one is set"
)


@operation("save")
def save(path: str | os.PathLike, state: dict[str, Any]) -> None:
    """Store `state` and all ranks' random state in the folder `path`. Collective over all ranks.

    The checkpoint that was there stays whole until the new one is. If the save fails, all ranks
    raise the same error and the job can go on. All ranks must see the same folder.

    Args:
        state: names for modules, optimizers, anything else with a `state_dict`, tensors,
            `DistTensor`s, `torch.Generator`s, plain values, and dicts or lists of these.
            `gs.nn.ShardedParameter`s and `DistTensor`s are stored by row. All else is rank 0's.

    Example:
        >>> gs.save("run", {"model": model, "optimizer": optimizer, "epoch": epoch})
    """
    job = current_job()
    world = job.world
    check_claims(wait=True)
    spread = _spread_states(state, world)
    with world.checking():
        root, snapshot = Path(path), Snapshot(state, spread)
        marks = {key: _marks(entry) for key, entry in snapshot.entries.items()}
        sums = {key: _sums(e.local) for key, e in snapshot.entries.items() if _is_unchecked(e)}
        random = streams.capture(snapshot.generators, job.device)
    world.check_collective(header("save"))
    gathered, name = _to_first(world, (marks, sums, random)), None
    with world.checking():
        if world.rank == 0:
            _check_alike([marks for marks, _, _ in gathered], job.graph.size)
            _check_close([sums for _, sums, _ in gathered[: job.graph.size]])
            outline = dcp.pack(
                {
                    "state": snapshot.outline,
                    "random": [random for _, _, random in gathered],
                    "graph_size": job.graph.size,
                }
            )
            name = folders.prepare(root)
    world.check_collective(header("save"))
    name = world.all_gather_json(name)[0]
    folder = root / name
    try:
        writer, problem = dcp.Writer(folder, world.rank), None
        for key, entry in snapshot.entries.items():
            if entry.ids is None and (entry.holder or 0) == world.rank:
                writer.add(key, dcp.Piece(entry.local, entry.shape))
        # Only now, since the allocator keeps the memory of these rounds, beside any copy above.
        for key, entry in snapshot.entries.items():
            if entry.ids is not None and job.data.rank == 0:
                for first, last, ids, rows in _in_order(entry, job.graph):
                    problem = problem or _misplaced(key, first, last, ids)
                    writer.add(key, dcp.Piece(rows, entry.shape, entry.dim, first))
                    del ids, rows
        if world.rank == 0:
            writer.add(OUTLINE, dcp.Piece(outline, outline.shape))
        with world.checking():
            if problem:
                raise ValueError(problem)
            with folders.explained("write", root):
                written = writer.close()
        world.check_collective(header("save"))
        gathered = _to_first(world, written)
        with world.checking(), folders.explained("write", root):
            if world.rank == 0:
                digest = dcp.finish(folder, [chunk for chunks in gathered for chunk in chunks])
                folders.commit(root, folder.name, digest)
        world.check_collective(header("save"))
    except BaseException:
        if world.rank == 0:  # only its own files: a restarted job may be saving by now
            folders.remove_unused(root, folder.name)
        raise
    if world.rank == 0:
        folders.remove_unused(root)


@operation("load")
def load(path: str | os.PathLike, state: dict[str, Any]) -> dict[str, Any]:
    """Restore `state` in place, and the random state; return `state`. Collective over all ranks.

    The rank count and the partition may differ from those of `gs.save`. Modules, optimizers and
    tensors are filled; plain values are replaced. `state` may leave names out at its top level.

    Raises FileNotFoundError if `path` holds no checkpoint. That, a damaged file or a shape that
    doesn't fit is raised on all ranks, before anything is changed. No code from the folder runs.

    Example:
        >>> state = {"model": model, "optimizer": optimizer, "epoch": 0}
        >>> with contextlib.suppress(FileNotFoundError):
        ...     gs.load("run", state)
    """
    job = current_job()
    world, graph = job.world, job.graph
    with world.checking():
        root = Path(path)
        found = folders.current(root) if world.rank == 0 else None
    world.check_collective(header("load"))
    name, digest = world.all_gather_json(found)[0]
    with world.checking():
        with folders.explained("read", root):
            reader = Reader(root / name, digest)
            stored = reader.outline()
        restoration = Restoration(state, stored["state"])
        pieces = {}
        for key, entry in restoration.entries.items():
            if entry.ids is None:
                pieces[key] = dcp.Piece(entry.local, entry.shape)
                continue
            shape, even = list(entry.shape), _even(entry, graph)
            shape[entry.dim] = even.sizes[graph.rank]
            block = entry.local.new_empty(shape)
            pieces[key] = dcp.Piece(block, entry.shape, entry.dim, even.offsets[graph.rank])
        with folders.explained("read", root):
            reader.read(pieces)
    sharded = {key: entry for key, entry in restoration.entries.items() if entry.ids is not None}
    world.check_collective(header("load", sharded=tuple(sharded)))
    for key, entry in sharded.items():
        _fetch(entry, pieces.pop(key).tensor, graph)
    restoration.apply()
    streams.restore(restoration.generators, stored["random"], stored["graph_size"], job)
    return state


def _is_in_handler() -> bool:
    """Raises if the handler has interrupted a backward, or one of gnnscatter's own calls."""
    handlers = {
        getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()
    }
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in handlers:
        frame = frame.f_back
    if frame is None:
        return False
    homes = []
    while (frame := frame.f_back) is not None:
        homes.append(frame.f_globals.get("__name__", ""))
    busy = ("gnnscatter._", "gnnscatter.ops", "gnnscatter.comm", "torch.optim")
    if current_backward() != -1 or any(home.startswith(busy) for home in homes):
        raise RuntimeError(f"gs.save was called in the middle of another call: {_IN_A_HANDLER}")
    return True


def _spread_states(state: dict[str, Any], world: Group) -> dict[int, Any]:
    """Collective. Only outlines travel: each rank writes its own part of the state."""
    fields: dict[str, Any] = {"caution": _IN_A_HANDLER} if _is_in_handler() else {}
    with world.checking():
        optimizers = spread_optimizers(state)
    world.check_collective(header("save", spread_optimizers=len(optimizers), **fields))
    every = [_to_first(world, own_moments(each, True), world.size) for each in optimizers]
    pairs = zip(optimizers, every, strict=True)
    return {id(each): joined_moments(each, outlines, world.rank) for each, outlines in pairs}


def _to_first(world: Group, value: object, ranks: int = 1) -> list[Any]:
    """Collective, after `check_collective`. All values, of any size, on the first `ranks`."""
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    sends, data = [len(data)] * ranks + [0] * (world.size - ranks), data.repeat(ranks)
    receives = world.all_to_all_json(sends)
    parts = world.all_to_all(data, sends, receives).split(receives)
    return [pickle.loads(part.numpy().tobytes()) for part in parts if len(part)]


def _marks(entry: Entry) -> tuple[str, bool, int | None]:
    """What all ranks must have alike, whether it is sharded, and what its copies must hold."""
    sharded = entry.ids is not None
    kind = f"{'sharded ' * sharded}{entry.local.dtype} of {list(entry.shape)}"
    return kind, sharded, checksum(entry.local) if entry.compared else None


def _check_alike(ranks: list[dict[str, tuple]], graph_size: int) -> None:
    for rank, marks in enumerate(ranks):
        for key in ranks[0] | marks:
            first, mine = (each.get(key, ("missing",))[0] for each in (ranks[0], marks))
            sharded = first == mine and marks[key][1]
            twin = rank % graph_size if sharded else 0
            if first != mine:
                problem = f"is {first} on rank 0 and {mine} on rank {rank}"
            elif marks[key] != ranks[twin][key]:
                problem = f"has different values on ranks {twin} and {rank}"
            else:
                continue
            raise ValueError(
                f"one copy of each tensor is saved, but {key} {problem}. Pass rows that are spread "
                "over the graph group as a gs.DistTensor or gs.nn.ShardedParameter, and join what "
                "differs between replicas with gs.comm.all_gather"
            )


def _is_unchecked(entry: Entry) -> bool:
    return entry.ids is None and not entry.compared and entry.holder is None


def _sums(tensor: Tensor) -> tuple[float, ...]:
    """Of the magnitudes, of the values, and of the values with weights that go by position."""
    size = total = weighted = 0.0
    for block in tensor.detach().real.reshape(-1).split(_BLOCK_BYTES // 8):
        values = block.double()
        total, size = total + values.sum().item(), size + values.abs().sum().item()
        weighted += (values * torch.arange(len(values), device=values.device).cos()).sum().item()
    return size, total, weighted


def _check_close(ranks: list[dict[str, tuple[float, ...]]]) -> None:
    """A model's copies may differ by each rank's own rounding, but by no more."""
    for rank, sums in enumerate(ranks):
        for key, (size, *totals) in ranks[0].items():
            if any(abs(a - b) > 1e-4 * size for a, b in zip(totals, sums[key][1:], strict=True)):
                raise ValueError(
                    f"one copy of each tensor is saved, but {key} differs on ranks 0 and {rank}; "
                    "make rows that are spread over the graph group a gs.DistTensor or a "
                    "gs.nn.ShardedParameter, and use gs.nn.BatchNorm on plain rows"
                )


def _even(entry: Entry, group: Group) -> Partition:
    """Each rank reads one range of ids."""
    return Partition.even(entry.shape[entry.dim], group.size)


def _by_range(entry: Entry, group: Group) -> tuple[Tensor, Tensor, list[int]]:
    """The entry's ids in ascending order, their places, and how many fall in each rank's range."""
    assert entry.ids is not None
    ids, order = entry.ids.cpu().sort()
    cuts = torch.searchsorted(ids, ids.new_tensor(_even(entry, group).offsets))
    return ids, order, cuts.diff().tolist()


def _in_order(entry: Entry, group: Group) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Collective over the graph group. Ranges of ids for this rank to write, with the ids and rows.

    A large array moves in several rounds, so that the copies on the way stay small beside it.
    """
    assert entry.ids is not None
    total, own, local = entry.shape[entry.dim], entry.ids.cpu(), entry.local.detach()
    size = math.prod(entry.shape) * local.itemsize
    # A row is held up to four times over, and its id, with the orders of two sorts, eight times.
    rounds = min(1 + size // _BLOCK_BYTES, 8 * group.size * (1 + 16 * total // max(size, 1)), 256)
    for start, end in itertools.pairwise(Partition.even(total, rounds).offsets):
        cuts = torch.tensor(Partition.even(end - start, group.size).offsets, device="cpu") + start
        places = ((own >= start) & (own < end)).nonzero().view(-1)
        ids, order = own[places].sort()
        sizes = torch.searchsorted(ids, cuts).diff().tolist()
        rows = local.index_select(entry.dim, places[order].to(local.device)).cpu()
        ids, order = all_to_all(ids, sizes).sort()
        rows = all_to_all(rows, sizes, dim=entry.dim).index_select(entry.dim, order)
        yield int(cuts[group.rank]), int(cuts[group.rank + 1]), ids, rows
        del ids, order, places, rows


def _misplaced(key: str, first: int, last: int, ids: Tensor) -> str | None:
    if torch.equal(ids, torch.arange(first, last, device="cpu")):
        return None
    counts = torch.bincount(ids - first, minlength=last - first)
    row = int((counts != 1).nonzero()[0])
    return (
        f"the graph group must hold each row of {key} once, but holds row {first + row} "
        f"{int(counts[row])} times; give each rank its own rows only"
    )


def _fetch(entry: Entry, block: Tensor, group: Group) -> None:
    """Collective over the graph group. Fill the entry from the ranges that the ranks have read."""
    ids, order, sizes = _by_range(entry, group)
    asked = all_to_all(ids.split(sizes))
    places = torch.cat(asked) - _even(entry, group).offsets[group.rank]
    rows = all_to_all(block.index_select(entry.dim, places), list(map(len, asked)), dim=entry.dim)
    entry.local.index_copy_(entry.dim, order, rows)
