"""The graph group as ASE's communicator, so that one rank writes each file, as under MPI."""

from __future__ import annotations

import os
from typing import Any, NoReturn

import numpy as np
import torch
from ase import parallel
from numpy.typing import NDArray
from torch import Tensor

from .._control import header
from .._job import current_job, has_job
from ..comm import all_gather, broadcast

# It is named when one rank makes such a call alone.
_OP = "ASE's read, write or other parallel function (call it on all ranks, or pass parallel=False)"


class GraphGroup:
    """What `ase.parallel.world` does. Its methods are collective. Outside a job it has one rank."""

    backend = "gnnscatter"

    @property
    def rank(self) -> int:
        return current_job().graph.rank if has_job() else 0

    @property
    def size(self) -> int:
        return current_job().graph.size if has_job() else 1

    def barrier(self) -> None:
        if self.size > 1:
            current_job().graph.check_collective(header(_OP))

    def broadcast(self, a: Any, root: int) -> Any:
        if self.size == 1:
            return a if np.isscalar(a) else None
        self.barrier()
        values = _as_array(broadcast(_as_bytes(a), root), a)[0]
        return _given_back(a, values) if self.rank != root or np.isscalar(a) else None

    def sum(self, a: Any, root: int = -1) -> Any:
        return _given_back(a, self._of_each_rank(a).sum(0))

    sum_scalar = sum

    def product(self, a: Any, root: int = -1) -> Any:
        return _given_back(a, self._of_each_rank(a).prod(0))

    def abort(self, code: int) -> NoReturn:
        raise SystemExit(code)

    def _of_each_rank(self, a: Any) -> NDArray:
        self.barrier()
        return np.asarray(a)[None] if self.size == 1 else _as_array(all_gather(_as_bytes(a)), a)


def _as_bytes(a: Any) -> Tensor:
    return torch.tensor(np.asarray(a).ravel().view(np.uint8), device=current_job().device)


def _as_array(raw: Tensor, like: Any) -> NDArray:
    """One or more arrays like that, along a new first axis."""
    like = np.asarray(like)
    values = raw.cpu().numpy().view(like.dtype)
    return values.reshape(len(values) // like.size if like.size else 1, *like.shape)


def _given_back(a: Any, values: NDArray) -> Any:
    """ASE's convention: a number is returned, and an array is changed in place."""
    if np.isscalar(a):
        return values.item()
    a[...] = values
    return None


def join_ases_world() -> None:
    """Not collective. Unless ASE has been given a communicator. A forked child is no rank."""
    world: Any = parallel.world
    if isinstance(world, parallel.MPI) and world.size == 1:
        alone, world.comm = world.comm, GraphGroup()
        os.register_at_fork(after_in_child=lambda: setattr(world, "comm", alone))
