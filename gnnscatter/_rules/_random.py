"""Rules for random numbers with a row for each row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._job import current_job
from .._level import level
from ..ops import at_once, drop_rows, random_seed
from ..tensor import RowShardedTensor, raise_unsupported, split, splits_in
from ._elements import by_element
from ._table import DIRECT, name_of, rule

_BLOCK = 1 << 24  # elements that are drawn at a time
_GROUP = 16  # torch's CPU generator turns so many uniform numbers into normal ones together


@contextlib.contextmanager
def numbers_of_this_rank() -> Iterator[None]:
    """Ranks draw different numbers in the block, and their generators move on alike."""
    job, seed = current_job(), random_seed()
    cards = [job.device.index] if job.device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[c] for c in cards),
        ):
            generator.manual_seed(seed + job.world.rank)
        yield


@rule("dropout")
def _dropout(
    func: Any, x: RowShardedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """The mask depends on torch's generator, the replica and the rows' positions, not on ranks."""
    func(torch.empty(0), p, training)  # checks p
    if not training or p == 0:
        return x
    y = drop_rows(x, p, random_seed())
    return x.copy_(y) if inplace else y


@rule("rand_like randn_like randint_like uniform_ normal_ random_ exponential_")
def _by_shape(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Outside a model, such as for a split or a table, they are the numbers of one process."""
    if level.call is not None or not isinstance(x, RowShardedTensor) or x.axis:
        return _noise(func, x, *args, **kwargs)
    ids, total, row = x.rows.ids.to(x.device), x.rows.total, x.own.shape[1:]
    step, own = _GROUP * max(_BLOCK // (_GROUP * max(math.prod(row), 1)), 1), None
    starts = range(0, max(total - _GROUP + 1, 1), step)  # so that the last block is long enough
    for first, last in zip(starts, [*starts[1:], total], strict=True):
        drawn = func(x.own.new_empty(last - first, *row), *args, **kwargs)
        own = drawn.new_empty(x.own.shape) if own is None else own
        here = (ids >= first) & (ids < last)
        own[here] = drawn.detach()[ids[here] - first]
    y = split(own, x.rows, 0)  # type: ignore[arg-type]
    return x.copy_(y) if name_of(func).endswith("_") else y.requires_grad_(drawn.requires_grad)


def _initialise(func: Any, tensor: Tensor, **options: Any) -> Tensor:
    """`nn.init` asks a subclass before it calls the tensor's own method, which has a rule."""
    generator = {"generator": options.pop("generator")}
    with torch.no_grad():
        return getattr(tensor, func.__name__)(*options.values(), **generator)


DIRECT[torch.nn.init.normal_] = DIRECT[torch.nn.init.uniform_] = _initialise


@rule("bernoulli bernoulli_ rrelu rrelu_ alpha_dropout")
def _noise(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """In a model, each rank draws its own."""
    if name_of(func).endswith("_") and not splits_in(args[0]):
        return by_element(at_once, func, args, kwargs)  # a whole tensor, which must stay equal
    if level.call is None or kwargs.get("generator") is not None:
        raise_unsupported(f"{name_of(func)} with a generator")
    with numbers_of_this_rank():
        return by_element(at_once, func, args, kwargs)
