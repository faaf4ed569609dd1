"""Dropout that doesn't depend on how the rows are spread."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count, check_index, check_rows
from .._control import operation
from .._job import current_job
from .._kernels import PER_STEP, KeyOrigin, kernels_for, plain
from ..graph import DistGraph
from ..ops import Rows, rows_back, rows_first, unwrap
from ..tensor import DistTensor
from ._recompute import recomputing

_PER_REPLICA = 0x369DEA0F31A53F85  # arbitrary and odd; changing it changes a resumed run's masks
_MOST_CALLS_IN_FLIGHT = 1 << 14


class Dropout(nn.Module):
    """Dropout whose mask depends on the seed, the step, the replica and each row's own id.

    So training is the same at any graph-group size and with any partitioner, and shards differ
    though all ranks have one seed. The mask is not stored. A call is not collective, unless `x` is
    a plain tensor that comes without ids: that is collective over the graph group.

    Args:
        p: the probability of zeroing an element. The others are scaled by `1 / (1 - p)`.
        seed: by default drawn here from torch's generator, so that each layer has its own.

    Attributes:
        seed, step: buffers, and so part of a checkpoint. `step` counts the calls in training mode.

    Example:
        >>> x = gs.nn.Dropout(0.5)(x, graph)
    """

    seed: Tensor
    step: Tensor

    def __init__(self, p: float = 0.5, *, seed: int | None = None) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"the dropout probability must be between 0 and 1, but is {p}")
        self.p = p
        seed = _draw() if seed is None else check_count("seed", seed) % 2**63
        self.register_buffer("seed", torch.tensor(seed))
        self.register_buffer("step", torch.tensor(0))
        self._calls = 0
        self._call_of: OrderedDict[int, int] = OrderedDict()

    @operation("Dropout")
    def forward(self, x: Rows, ids: DistGraph | Tensor | None = None, *, dim: int = 0) -> Rows:
        """`ids` numbers this rank's rows: a graph stands for its `node_ids`.

        Pass `graph.edge_ids` for a row per edge. The default is the rows' global positions.
        """
        if not self.training or self.p == 0:
            return x
        job = current_job()
        with job.graph.checking():
            rows, dim = unwrap("x", x, dim, job.device)
            if not rows.is_floating_point():
                raise TypeError(f"x must be floating point, but is {rows.dtype}; use .float()")
            if ids is not None:
                ids = check_index("ids", ids.node_ids if isinstance(ids, DistGraph) else ids)
                if ids.dim() != 1:
                    raise ValueError(f"ids must have the shape [rows], but has {list(ids.shape)}")
                check_rows("x", rows, dim, len(ids), "one for each id")
        if ids is None:
            offsets = (x if isinstance(x, DistTensor) else DistTensor(x, dim=dim)).partition.offsets
            ids = torch.arange(*offsets[job.graph.rank : job.graph.rank + 2], device=job.device)
        offset = self._steps_from_now() * PER_STEP
        y = drop(rows_first(rows, dim), self.p, ids, offset, self.seed, self.step)
        y = rows_back(y, dim)
        return DistTensor(y, x.partition, dim) if isinstance(x, DistTensor) else y

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def _steps_from_now(self) -> int:
        """Count a new call. Gives this call's step minus `self.step`.

        Checkpointing restores torch's generator, so a draw from it tells which call repeats.
        """
        ticket = _draw()
        if not recomputing():
            self._call_of.pop(ticket, None)
            self._call_of[ticket] = self._calls
            if len(self._call_of) > _MOST_CALLS_IN_FLIGHT:
                self._call_of.popitem(last=False)
            self._calls += 1
            self.step += 1
        elif ticket not in self._call_of:
            raise ValueError(
                "Dropout can repeat its mask in a backward only if torch's random state is "
                "restored; pass preserve_rng_state=True to checkpoint"
            )
        return self._call_of[ticket] - self._calls


def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def drop(
    x: Tensor,
    p: float,
    ids: Tensor,
    offset: int,
    seed: Tensor | None = None,
    step: Tensor | None = None,
) -> Tensor:
    """Not collective. The mask goes by the replica and by the parts of a KeyOrigin."""
    offset += current_job().data.rank * _PER_REPLICA % 2**63
    origin = KeyOrigin(plain(ids.to(x.device)), offset, seed, step)
    return _Drop.apply(x, x.new_empty(len(x), dtype=torch.int64), p, origin)


class _Drop(torch.autograd.Function):
    """A diagonal map, and so its own adjoint. With `origin`, it fills `keys`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, p: float, origin: KeyOrigin | None) -> Tensor:
        kernels = kernels_for(x.device)
        out = kernels.empty(x.shape, x.dtype, x.device)
        kernels.dropout(out, plain(x), p, keys, origin)
        ctx.p = p
        ctx.save_for_backward(keys)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Drop.apply(grad, *ctx.saved_tensors, ctx.p, None), None, None, None
