"""Checking later, and many at once, that tensors which must be equal on a graph group's ranks are.

A comparison takes a round between the ranks, and makes the host wait for a GPU. So a **claim** only
keeps a sample of its tensor, and the claims are compared where that costs little.
"""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import without_torch_function
from .._control import Group, header
from .._job import AT_INIT, current_job
from ._agreement import Outline, outline_of

_MOST_CLAIMS = 256
_BITS = 30  # of a digest, which travels in a header's flags beside its complement
_MASK = (1 << _BITS) - 1


class Claim(NamedTuple):
    sample: Tensor
    problem: str  # the message, if it is false


#: Those that are not yet compared.
CLAIMS: list[Claim] = []


def claim_equal(x: Tensor, problem: str, elements: int = 1024) -> None:
    """Collective over the graph group, though it communicates only when the claims are many."""
    if current_job().graph.size == 1 or _is_capturing():
        return
    with without_torch_function():
        x = x.detach()
        if (count := x.numel()) > elements:
            steps = itertools.count(count // elements)
            step = next(n for n in steps if math.gcd(n, count) == 1)  # so it meets every column
            if x.is_contiguous():
                x = x.view(-1)[::step]
            else:
                x = x.take(torch.arange(0, count, step, device=x.device))
        dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.float64
        sample = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
        CLAIMS.append(Claim(sample.view(-1), problem))
    if len(CLAIMS) >= _MOST_CLAIMS:
        check_claims(wait=True)


def check_claims(wait: bool = False) -> None:
    """Collective over the graph group, if there are any. Raises ValueError for a false one.

    Unless the host may `wait`, the claims of a job on GPUs are left until there are many, or
    until the job ends.
    """
    group = current_job().graph
    if CLAIMS and (wait or group.device.type == "cpu") and not _is_capturing():
        check_now(group, "comparing plain tensors", _take_claims())


def check_now(group: Group, op: str, claims: list[Claim]) -> None:
    """Collective over any group. Raises ValueError for a false claim. It waits for a GPU."""
    if _is_capturing():
        return
    with without_torch_function():
        claims = [Claim(sample.cpu(), problem) for sample, problem in claims]
        digest = 0
        for sample, problem in claims:
            digest = zlib.crc32(
                problem.encode() + sample.view(torch.uint8).numpy().tobytes(), digest
            )
    both = (digest & _MASK) << _BITS | ~digest & _MASK
    group.check_collective(header(op), flags=both)
    if group.flags == both:
        return
    # The bits differ, but hosts of different kinds may round differently.
    first, *others = group.all_gather_json(_outlines(claims))
    for theirs in others:
        if found := _difference(itertools.zip_longest(first, theirs, fillvalue=("", ()))):
            error: Any = ValueError(found)
            error.is_on_all_ranks = True
            raise error


def _take_claims() -> list[Claim]:
    claims = CLAIMS.copy()
    CLAIMS.clear()
    return claims


def _outlines(claims: list[Claim]) -> list[Any]:
    return [[problem, outline_of(sample)] for sample, problem in claims]


def _difference(pairs: Iterable[tuple[Any, Any]]) -> str | None:
    """The problem of the first claim whose `_outlines` differ between two ranks."""
    for one, other in pairs:
        if one[0] != other[0] or not Outline(*one[1]).is_like(Outline(*other[1])):
            return one[0] or other[0]
    return None


def _is_capturing() -> bool:
    return current_job().device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _compare_the_last(group: Group) -> None:
    """As the job ends. On a GPU, whole values may have been read since these claims were made.

    This is no checked call, so a rank that leaves too early is still named as such by the others.
    """
    claims = _take_claims()
    if not claims or group.device.type != "cuda" or group.connections.broken():
        return
    mine = _outlines(claims)

    def difference(theirs: list[Any]) -> str | None:
        """At the end a rank may go on alone, so only what both have done counts."""
        pairs = zip(mine, theirs, strict=False)
        return _difference(itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))

    if problem := group.compare_while_leaving(mine, difference):
        raise ValueError(problem)


def _end_with_the_job(group: Group, cleanup: contextlib.ExitStack) -> None:
    cleanup.callback(_compare_the_last, group)


AT_INIT.append(_end_with_the_job)
