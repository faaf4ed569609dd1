"""Saving and loading a job's state, at any rank count and under any partition.

Every tensor is stored as one global array, with its rows in the order of the user's ids.
"""

from __future__ import annotations

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._control import Group, header, operation
from .._job import Job, current_job
from ..comm import all_to_all
from ..graph import checksum
from ..partition import Partition
from . import _folder as folders
from . import _random as streams
from ._state import (
    OUTLINE,
    Entry,
    Restoration,
    Snapshot,
    joined_moments,
    own_moments,
    spread_optimizers,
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
    from . import _dcp as dcp

    job = current_job()
    world = job.world
    spread = _spread_states(state, world)
    with world.checking():
        root, snapshot = Path(path), Snapshot(state, spread)
        marks = {key: _marks(entry) for key, entry in snapshot.entries.items()}
        sums = {key: _sums(e.local) for key, e in snapshot.entries.items() if _is_unchecked(e)}
        random = streams.capture(snapshot.generators, job.device)
    world.check_collective(header("save"))
    gathered, name, doubt = _to_first(world, (marks, sums, random)), None, None
    with world.checking():
        if world.rank == 0:
            _check_alike([marks for marks, _, _ in gathered], job.graph.size)
            doubt = _far_apart([sums for _, sums, _ in gathered[: job.graph.size]])
            outline = dcp.pack(
                {
                    "state": snapshot.outline,
                    "random": [random for _, _, random in gathered],
                    "graph_size": job.graph.size,
                }
            )
            name = folders.prepare(root)
    world.check_collective(header("save"))
    name, doubt = world.all_gather_json((name, doubt))[0]
    folder = root / name
    try:
        entries = snapshot.entries if job.data.rank == 0 else {}
        ordered = {key: _in_order(e, job.graph) for key, e in entries.items() if e.ids is not None}
        with world.checking():
            pieces = {key: _piece(key, entries[key], *ordered[key], job) for key in ordered}
            mine = (
                pair for pair in snapshot.entries.items() if (pair[1].holder or 0) == world.rank
            )
            whole = {key: e.local for key, e in mine if e.ids is None}
            if world.rank == 0:
                whole[OUTLINE] = outline
            pieces |= {key: dcp.Piece(t.detach().cpu(), t.shape) for key, t in whole.items()}
            with folders.explained("write", root):
                written = dcp.write(folder, pieces, world.rank, world.size)
        world.check_collective(header("save"))
        gathered = _to_first(world, written)
        with world.checking(), folders.explained("write", root):
            if world.rank == 0:
                dcp.finish(folder, gathered)
                folders.commit(root, folder.name)
        world.check_collective(header("save"))
    except BaseException:
        if world.rank == 0:  # only its own files: a restarted job may be saving by now
            folders.remove_unused(root, folder.name)
        raise
    if world.rank == 0:
        folders.remove_unused(root)
    if doubt:
        warnings.warn(doubt, stacklevel=3)


@operation("load")
def load(path: str | os.PathLike, state: dict[str, Any]) -> dict[str, Any]:
    """Restore `state` in place, and the random state; return `state`. Collective over all ranks.

    The rank count and the partition may differ from those of `gs.save`. Modules, optimizers and
    tensors are filled; plain values are replaced. `state` may leave names out at its top level.

    Raises FileNotFoundError if `path` holds no checkpoint. That, a damaged file or a shape that
    doesn't fit is raised on all ranks, before anything is changed. Like any checkpoint of torch's,
    one from a stranger can run code.

    Example:
        >>> state = {"model": model, "optimizer": optimizer, "epoch": 0}
        >>> with contextlib.suppress(FileNotFoundError):
        ...     gs.load("run", state)
    """
    from . import _dcp as dcp

    job = current_job()
    world, graph = job.world, job.graph
    with world.checking():
        root = Path(path)
        name = folders.current(root) if world.rank == 0 else None
    world.check_collective(header("load"))
    folder = root / world.all_gather_json(name)[0]
    with world.checking():
        with folders.explained("read", root):
            reader = dcp.Reader(folder)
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


def _spread_states(state: dict[str, Any], world: Group) -> dict[int, Any]:
    """Collective. Only outlines travel: each rank writes its own part of the state."""
    with world.checking():
        optimizers = spread_optimizers(state)
    world.check_collective(header("save", spread_optimizers=len(optimizers)))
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


def _sums(tensor: Tensor) -> tuple[float, float]:
    values = tensor.detach().real.double()
    return values.sum().item(), values.abs().sum().item()


def _far_apart(ranks: list[dict[str, tuple[float, float]]]) -> str | None:
    """Copies that differ by more than rounding. Only a warning, as refusing would lose the run."""
    for rank, sums in enumerate(ranks):
        for key, (total, size) in ranks[0].items():
            if abs(sums[key][0] - total) > 1e-4 * size:
                return (
                    f"{key} differs on ranks 0 and {rank}, but only rank 0's is saved, and gs.load "
                    "gives it to all; make rows that are spread over the graph group a "
                    "gs.nn.ShardedParameter, with requires_grad=False in place of a buffer"
                )
    return None


def _even(entry: Entry, group: Group) -> Partition:
    """Each rank writes and reads one range of ids."""
    return Partition.even(entry.shape[entry.dim], group.size)


def _by_range(entry: Entry, group: Group) -> tuple[Tensor, Tensor, list[int]]:
    """The entry's ids in ascending order, their places, and how many fall in each rank's range."""
    assert entry.ids is not None
    ids, order = entry.ids.cpu().sort()
    cuts = torch.searchsorted(ids, ids.new_tensor(_even(entry, group).offsets))
    return ids, order, cuts.diff().tolist()


def _in_order(entry: Entry, group: Group) -> tuple[Tensor, Tensor]:
    """Collective over the graph group. The ids in this rank's range, ascending, and their rows."""
    ids, order, sizes = _by_range(entry, group)
    rows = entry.local.detach().cpu().index_select(entry.dim, order)
    ids, order = all_to_all(ids, sizes).sort()
    return ids, all_to_all(rows, sizes, dim=entry.dim).index_select(entry.dim, order)


def _piece(key: str, entry: Entry, ids: Tensor, rows: Tensor, job: Job) -> Any:
    from ._dcp import Piece

    first, last = _even(entry, job.graph).offsets[job.graph.rank : job.graph.rank + 2]
    if not torch.equal(ids, torch.arange(first, last, device="cpu")):
        counts = torch.bincount(ids - first, minlength=last - first)
        row = int((counts != 1).nonzero()[0])
        raise ValueError(
            f"the graph group must hold each row of {key} once, but holds row {first + row} "
            f"{int(counts[row])} times; give each rank its own rows only"
        )
    return Piece(rows, entry.shape, entry.dim, first)


def _fetch(entry: Entry, block: Tensor, group: Group) -> None:
    """Collective over the graph group. Fill the entry from the ranges that the ranks have read."""
    ids, order, sizes = _by_range(entry, group)
    asked = all_to_all(ids.split(sizes))
    places = torch.cat(asked) - _even(entry, group).offsets[group.rank]
    rows = all_to_all(block.index_select(entry.dim, places), list(map(len, asked)), dim=entry.dim)
    entry.local.index_copy_(entry.dim, order, rows)
