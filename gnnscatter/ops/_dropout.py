"""Dropout whose mask doesn't depend on how the rows are spread."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._checks import check_index, check_rows
from .._compat import skip_frame, without_transforms
from .._control import header
from .._job import current_job
from .._kernels import PER_STEP, KeyOrigin, kernels_for, plain
from .._level import in_model_code
from .._torchlib import Call, Collective, TorchOp, checking, each_sample
from ..tensor import DistTensor, RowShardedTensor, graph_of, run_on_whole, run_rule, wrap_local_rows
from ._formulas import row_wise
from ._rows import local_rows, rows_back, rows_first
from ._run_time import recomputing
from ._whole_graph import Own, on_local_rows, rows_for, with_rule

# Arbitrary and odd; changing the first changes a resumed run's masks.
_PER_REPLICA, _PER_SAMPLE = 0x369DEA0F31A53F85, 0x1B873593CC9E2D51
_MOST_CALLS_IN_FLIGHT = 1 << 14


def _of_dist_tensors(function: Callable, given: dict[str, Any]) -> Tensor:
    """A row's id is its position, so all ranks drop the same elements of a whole tensor."""
    x, ids = given["x"], given["ids"]
    if graph_of(ids) is not None:
        ids = given["ids"] = None
    if not isinstance(x, RowShardedTensor):
        if ids is None:
            given["ids"] = torch.arange(x.shape[given.get("dim", 0)], device=x.device)
        elif isinstance(ids, RowShardedTensor):
            given["ids"] = ids.full()
        return run_on_whole(function, (given,), {})
    if ids is None and x.formula is not None:
        p, seed, step = given["p"], given["seed"], given["step"]
        with checking():
            _check(x, p, seed, step)
        return run_rule(drop_rows, (x, p, _count_call(seed, step) * PER_STEP, seed, step), {})
    if ids is None or not (isinstance(ids, DistTensor) or in_model_code()):
        given["ids"] = Own(x.rows.ids if ids is None else ids)

    def on_rows(given: dict[str, Any]) -> Tensor:
        return function(given | {"ids": rows_for("ids", given["ids"], x.rows, 0)})

    return on_local_rows({"x": "rows"}, on_rows, given)


@with_rule(_of_dist_tensors)
def dropout(
    x: Tensor, p: float, ids: Tensor | None, seed: Tensor, step: Tensor, *, dim: int = 0
) -> Tensor:
    """Dropout whose mask is a hash of the seed, the step, the replica and each row's own id.

    It is not collective, unless `x` is a plain tensor that comes without ids: that is collective
    over the graph group. The mask is not stored.

    Args:
        ids: `[rows]`, or None for the rows' global positions.
        seed, step: int64 scalars, such as a layer's buffers. `step` is increased by 1 first, except
            where activation checkpointing repeats the call: that gets its first mask again.
    """
    with checking():
        rows, dim = local_rows("x", x, dim)
        _check(rows, p, seed, step)
        if ids is not None:
            if check_index("ids", ids).dim() != 1:
                raise ValueError(f"ids must have the shape [rows], but has {list(ids.shape)}")
            check_rows("x", rows, dim, ids.shape[0], "one for each id")
    rows = rows_first(rows, dim)
    if ids is None:
        ids = _positions(Call("Dropout"), rows.detach())
    if torch.compiler.is_compiling():
        step, offset = _next_step(Call("Dropout"), seed, step), 0
    else:
        offset = _count_call(seed, step) * PER_STEP
    return rows_back(drop(rows, p, ids, offset, seed, step), dim)


def _check(x: Tensor, p: float, seed: Tensor, step: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, but is {x.dtype}; use .float()")
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability must be between 0 and 1, but is {p}")
    for name, count in ("seed", seed), ("step", step):
        if check_index(name, count).dtype != torch.int64 or count.dim():
            raise TypeError(
                f"{name} must be an int64 scalar, but is {count.dtype} of {list(count.shape)}"
            )


def drop(
    x: Tensor, p: float, ids: Tensor, offset: int, seed: Any = None, step: Any = None
) -> Tensor:
    """Not collective. The mask goes by the replica and by the parts of a KeyOrigin."""
    return _drop(x, ids, seed, step, _wrapped(offset), p)[0]


def drop_rows(x: RowShardedTensor, p: float, offset: int, *origin: Tensor) -> Tensor:
    """In a rule. The same for a DistTensor, whose ids are its rows' positions."""
    ids = wrap_local_rows(x.rows.ids, x.rows, 0)
    return row_wise(_drop_along, (x, x.axis, p, ids, offset, *origin), {}, x.rows, x.axis)


def _drop_along(x: Tensor, axis: int, *args: Any) -> Tensor:
    return rows_back(drop(rows_first(x, axis), *args), axis)


def random_seed() -> int:
    """From torch's generator."""
    return int(torch.randint(2**62, (), device="cpu"))


def _wrapped(offset: int) -> int:
    return (offset + 2**63) % 2**64 - 2**63


class _Drop(TorchOp):
    """Also gives each row's key, from which `dropout_again` makes the same mask."""

    schema = (
        "dropout(Tensor x, Tensor ids, Tensor? seed, Tensor? step, int offset, float p) "
        "-> (Tensor, Tensor)"
    )

    def run(self, x: Tensor, ids: Tensor, seed: Any, step: Any, offset: int, p: float) -> tuple:
        if len(ids) != len(x):
            raise ValueError(f"x must have a row for each of the {len(ids)} ids, but has {len(x)}")
        offset += current_job().data.rank * _PER_REPLICA % 2**63
        keys = x.new_empty(len(x), dtype=torch.int64)
        return _masked(x, p, keys, KeyOrigin(plain(ids.to(x.device)), offset, seed, step)), keys

    def fake(self, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return x.new_empty(x.shape), x.new_empty(x.shape[0], dtype=torch.int64)

    def save(self, ctx: Any, result: tuple, x: Tensor) -> tuple[Tensor]:
        ctx.set_materialize_grads(False)  # zeros for the keys would cost a launch
        return (result[1],)

    def backward(self, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None]:
        return (None if grad is None else self.jvp(ctx, grad),)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return _drop_again(tangent, *ctx.saved_tensors, ctx.args[-1])

    def vmap(self, batch: Any, dims: Any, *args: Any) -> tuple:
        if batch.randomness == "error":
            raise RuntimeError('dropout is random; pass vmap randomness="same" or "different"')
        shifts = iter(range(batch.batch_size))

        def one(x: Tensor, ids: Tensor, seed: Any, step: Any, offset: int, p: float) -> tuple:
            offset += next(shifts) * _PER_SAMPLE * (batch.randomness == "different")
            return self(x, ids, seed, step, _wrapped(offset), p)

        return each_sample(one, batch.batch_size, dims, args)


_drop = _Drop()


class _DropAgain(TorchOp):
    """A diagonal map, and so its own adjoint."""

    schema = "dropout_again(Tensor x, Tensor keys, float p) -> Tensor"

    def run(self, x: Tensor, keys: Tensor, p: float) -> Tensor:
        return _masked(x, p, plain(keys), None)

    def fake(self, x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor]:
        return (self(grad, *ctx.args),)

    def jvp(self, ctx: Any, tangent: Tensor) -> Tensor:
        return self(tangent, *ctx.args)


_drop_again = _DropAgain()


def _masked(x: Tensor, p: float, keys: Tensor, origin: KeyOrigin | None) -> Tensor:
    kernels = kernels_for(x.device)
    out = kernels.empty(x.shape, x.dtype, x.device)
    kernels.dropout(out, plain(x.detach()), p, keys, origin)
    return out


class _Positions(Collective):
    schema = "row_positions(Tensor x) -> Tensor"

    def run(self, call: Call, grad: bool, x: Tensor) -> Tensor:
        group = current_job().graph
        group.check_collective(header(call.name, dtype=x.dtype, row_shape=tuple(x.shape[1:])))
        first = sum(group.all_gather_json(len(x))[: group.rank])
        return torch.arange(first, first + len(x), device=x.device)

    def fake(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape[0], dtype=torch.int64)

    def vmap(self, batch: Any, dims: Any, call: Call, x: Tensor) -> tuple[Tensor, None]:
        return self(call, x.movedim(dims[0], 1)), None


_positions = _Positions()


class _NextStep(Collective):
    """For compiled code. It does not communicate, but must run exactly once, in its turn."""

    schema = "dropout_step(Tensor seed, Tensor(a!) step) -> Tensor"

    def run(self, call: Call, grad: bool, seed: Tensor, step: Tensor) -> Tensor:
        behind = _count_call(seed, step)
        return step + behind

    def fake(self, seed: Tensor, step: Tensor) -> Tensor:
        return torch.empty_like(step)


_next_step = _NextStep()


class _Calls:
    """One layer's calls so far, and the number of each by a draw from torch's generator."""

    def __init__(self) -> None:
        self.count = 0
        self.by_draw: OrderedDict[int, int] = OrderedDict()


_calls_by_seed = WeakIdKeyDictionary()


def _count_call(seed: Tensor, step: Tensor) -> int:
    """Count a new call. Gives this call's step minus `step`.

    Checkpointing restores torch's generator, so a draw from it tells which call repeats.
    """
    with without_transforms():
        ticket, memory = random_seed(), torch.func.debug_unwrap(seed).untyped_storage()
        calls = _calls_by_seed.setdefault(memory, _Calls())
        if not recomputing():
            calls.by_draw.pop(ticket, None)
            calls.by_draw[ticket] = calls.count
            if len(calls.by_draw) > _MOST_CALLS_IN_FLIGHT:
                calls.by_draw.popitem(last=False)
            calls.count += 1
            torch.func.debug_unwrap(step).add_(1)
        elif ticket not in calls.by_draw:
            raise ValueError(
                "Dropout can repeat its mask in a backward only if torch's random state is "
                "restored; pass preserve_rng_state=True to checkpoint"
            )
    return calls.by_draw[ticket] - calls.count


skip_frame(_count_call, callees=True)
