"""Keeping a graph group's random generators in step, so that its ranks draw equal whole tensors."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from zlib import crc32

import numpy as np
import torch

from .._control import Group
from .._generators import numpy_is_seeded, streams, torch_is_seeded
from .._job import AT_INIT, current_job
from ..ops import random_seed


def generator_checksums(device: torch.device | None = None) -> list[int]:
    """Not collective. One for each of `streams`, in that order."""
    device = device or current_job().device
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    others = random.getstate(), np.random.get_state()
    return [*(crc32(s.numpy().data) for s in states), *(crc32(pickle.dumps(s)) for s in others)]


def _differing(by_rank: list[list[int]], device: torch.device) -> list[str]:
    names = streams({}, device)
    return [name for name, *sums in zip(names, *by_rank, strict=True) if len(set(sums)) > 1]


def take_first_ranks(group: Group, by_rank: list[list[int]], patient: bool = False) -> None:
    """Collective, after a checked call. Each generator that differs goes on as the first rank's."""
    if names := _differing(by_rank, group.device):
        found = streams({}, group.device)
        mine = [found[name].get() for name in names] if group.rank == 0 else None
        for name, state in zip(names, group.all_gather_json(mine, patient)[0], strict=True):
            found[name].set(state)


@contextlib.contextmanager
def equal_for_a_while(by_rank: list[list[int]]) -> Iterator[None]:
    """Not collective. For a rank-local program, whose ranks keep streams of their own."""
    with contextlib.ExitStack() as stack:
        if names := _differing(by_rank, current_job().device):
            # So that the next call has other checksums, and so another seed.
            random_seed(), random.random(), np.random.random()
            found = streams({}, current_job().device)
            for name in names:
                stack.callback(found[name].set, found[name].get())
                found[name].seed(crc32(repr([name, by_rank[0]]).encode()))
        yield


def _join_unseeded(group: Group, _: contextlib.ExitStack) -> None:
    """Collective. Unless the script has seeded torch, perhaps on each rank in its own way.

    If it has seeded NumPy alone, that one stays. Python's does not tell whether it was seeded.
    """
    checksums = generator_checksums(group.device)
    if numpy_is_seeded():
        checksums[-1] = 0
    mine = not torch_is_seeded(), checksums
    unseeded, by_rank = zip(*group.all_gather_json(mine, patient=True), strict=True)
    if all(unseeded):
        take_first_ranks(group, list(by_rank), patient=True)


AT_INIT.append(_join_unseeded)
