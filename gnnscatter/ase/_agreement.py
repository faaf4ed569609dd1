"""Keeping the ranks' copies of one `Atoms` equal."""

from __future__ import annotations

import numpy as np
import torch
from ase import Atoms
from numpy.typing import NDArray

from .._control import header
from .._job import current_job
from ..comm import broadcast

OP = "ase.Calculator"
# Relative to an array's largest entry: far more than one step's rounding, and far less than a step.
_ROUNDING = 1e-11
_RULE = "all ranks of a graph group must have the same atoms"
_FIX = "make every change on all ranks, and give a generator of your own the same seed on each"


def first_ranks(values: NDArray) -> NDArray:
    """Collective. The first rank's array."""
    return broadcast(torch.tensor(values, device=current_job().device)).cpu().numpy()


def make_equal(atoms: Atoms) -> None:
    """Collective. Raise if the ranks' atoms differ, and else remove what rounding has left.

    Hosts of different kinds round an optimizer's step differently, and that would add up.
    """
    group = current_job().graph
    group.check_collective(header(OP))
    if len(set(counts := group.all_gather_json(len(atoms)))) > 1:
        raise ValueError(f"{_RULE}, but they have {counts} of them; {_FIX}")
    state = {
        "numbers": atoms.numbers,
        "pbc": atoms.pbc,
        "cell": atoms.cell.array,
        "positions": atoms.positions,
        "masses": atoms.get_masses(),
        "momenta": atoms.arrays.get("momenta", np.zeros((len(atoms), 3))),
    }
    joined = first_ranks(np.concatenate([mine.ravel() for mine in state.values()], dtype=float))
    parts = np.split(joined, np.cumsum([mine.size for mine in state.values()])[:-1])
    firsts = [part.reshape(mine.shape) for part, mine in zip(parts, state.values(), strict=True)]
    with group.checking():
        for (name, mine), first in zip(state.items(), firsts, strict=True):
            _compare(name, mine, first)
    group.check_collective(header(OP))
    for mine, first in zip(state.values(), firsts, strict=True):
        if not np.array_equal(mine, first):
            mine[...] = first


def _compare(name: str, mine: NDArray, first: NDArray) -> None:
    for place in np.argwhere(~np.isfinite(mine)).tolist():
        raise ValueError(
            f"the atoms' {name} must be finite, but {name}{place} is {mine[*place]}; check the "
            "structure, and shorten the time step"
        )
    for place in np.argwhere(abs(mine - first) > _ROUNDING * abs(first).max(initial=0)).tolist():
        raise ValueError(
            f"{_RULE}, but {name}{place} is {first[*place].astype(mine.dtype)} on the first rank "
            f"and {mine[*place]} on another; {_FIX}"
        )
