"""Counting calls, traffic and time per operation, and naming operations for torch's tools."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import ParamSpec, Self, TypeVar

import torch

from .._compat import profiler_enabled, skip_frame

_P = ParamSpec("_P")
_R = TypeVar("_R")
_LIBRARIES = "gnnscatter", "torch"


@dataclasses.dataclass
class Record:
    """One operation's totals on this rank.

    `seconds` includes `wait_seconds`, and `bytes_sent` includes `bytes_between_hosts`.
    """

    op: str
    calls: int = 0
    rows_sent: int = 0
    bytes_sent: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    bytes_between_hosts: int = 0

    @property
    def bytes_within_host(self) -> int:
        """The rest of `bytes_sent`."""
        return self.bytes_sent - self.bytes_between_hosts


@dataclasses.dataclass
class Held:
    """A line of code that has made this rank hold rows that it otherwise would not.

    `what` is "all ranks' rows" or "a formula in full", and `bytes` is the most at one time.
    """

    line: str
    what: str
    calls: int = 0
    bytes: int = 0


class Profile:
    """What `gs.profile()` returns. Entering and leaving it are not collective."""

    def __init__(self, gather: Callable[[list[tuple]], list[list[tuple]]]) -> None:
        self._gather = gather
        self._records: dict[str, Record] = {}
        self._held: dict[tuple[str, str], Held] = {}

    def __enter__(self) -> Self:
        _profiles.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _profiles.remove(self)

    @property
    def records(self) -> list[Record]:
        """This rank's records, in the order of first use. Not collective."""
        return list(self._records.values())

    @property
    def held(self) -> list[Held]:
        """The lines that have cost this rank memory, the dearest first. Not collective."""
        return sorted(self._held.values(), key=lambda held: -held.bytes)

    def summary(self) -> str:
        """A table over all ranks that names the straggler. Collective over all ranks."""
        gathered = self._gather([dataclasses.astuple(record) for record in self.records])
        ranks = [[Record(*fields) for fields in records] for records in gathered]
        crosses = any(record.bytes_between_hosts for records in ranks for record in records)
        lines = [
            f"{'operation':28}{'calls':>8}{'rows sent':>13}{'MiB sent':>11}"
            f"{'max s':>10}{'min wait s':>12}{'max wait s':>12}"
            + f"{'MiB within hosts':>18}{'MiB between':>13}"
            * crosses
        ]
        for op in dict.fromkeys(record.op for records in ranks for record in records):
            same = [record for records in ranks for record in records if record.op == op]
            waits = [record.wait_seconds for record in same]
            lines.append(
                f"{op:28}{max(r.calls for r in same):8}{sum(r.rows_sent for r in same):13,}"
                f"{sum(r.bytes_sent for r in same) / 2**20:11.2f}"
                f"{max(r.seconds for r in same):10.4f}{min(waits):12.4f}{max(waits):12.4f}"
            )
            if crosses:
                lines[-1] += (
                    f"{sum(r.bytes_within_host for r in same) / 2**20:18.2f}"
                    f"{sum(r.bytes_between_hosts for r in same) / 2**20:13.2f}"
                )
        waits = [sum(record.wait_seconds for record in records) for records in ranks]
        if len(ranks) > 1:  # the others wait for the straggler, so it waits least
            lines.append(
                f"straggler: rank {waits.index(min(waits))}, which waited {min(waits):.4f} s "
                f"while others waited up to {max(waits):.4f} s"
            )
        if self._held:
            lines.append(f"{'held by this rank':28}{'calls':>8}{'MiB':>13}  at")
        lines += [f"{h.what:28}{h.calls:8}{h.bytes / 2**20:13.2f}  {h.line}" for h in self.held]
        return "\n".join(lines)

    def _add(self, record: Record) -> None:
        total = self._records.setdefault(record.op, Record(record.op))
        for field in dataclasses.fields(Record)[1:]:
            setattr(total, field.name, getattr(total, field.name) + getattr(record, field.name))


_profiles: list[Profile] = []
_running: list[Record] = []


def count_sent(rows: int, size: int, between_hosts: int) -> None:
    """Of the `size` bytes, `between_hosts` leave this rank's host."""
    if _running:
        _running[-1].bytes_between_hosts += between_hosts
        _running[-1].rows_sent += rows
        _running[-1].bytes_sent += size


def note_held(what: str, size: int) -> None:
    """Charge `size` bytes to the innermost line that is neither ours nor torch's."""
    if not _profiles:
        return
    ours = tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in _LIBRARIES)
    line = "a backward pass"
    for frame, number in traceback.walk_stack(inspect.currentframe().f_back):  # type: ignore[union-attr]
        if not frame.f_code.co_filename.startswith(ours):
            line = f"{frame.f_code.co_filename}:{number}"
            break
    for profile in _profiles:
        held = profile._held.setdefault((line, what), Held(line, what))
        held.calls, held.bytes = held.calls + 1, max(held.bytes, size)


def count_wait(seconds: float) -> None:
    if _running:
        _running[-1].wait_seconds += seconds


@contextlib.contextmanager
def _recording(op: str, calls: int) -> Iterator[None]:
    # An operation that another one uses is counted in that one. Planning always stands apart.
    if _running and op != "plan":
        yield
        return
    record, began = Record(op, calls), time.perf_counter()
    _running.append(record)
    try:
        with torch.profiler.record_function(f"gnnscatter::{op}"):
            yield
    finally:
        seconds = time.perf_counter() - began
        _running.pop().seconds += seconds
        if _running:
            _running[-1].seconds -= seconds
        for profile in _profiles:
            profile._add(record)


@functools.cache
def operation(
    op: str, calls: int = 1, traceable: bool = False
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Mark a function that communicates, so that profilers see it as `op`.

    torch.compile runs it eagerly, unless it is `traceable`: that is, unless it communicates
    through registered operators only.
    """
    compiling = torch.compiler.is_compiling

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        def observed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with _recording(op, calls):
                return function(*args, **kwargs)

        def opaque(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if compiling():
                return torch.compiler.disable(observed)(*args, **kwargs)
            return (observed if _profiles or profiler_enabled() else function)(*args, **kwargs)

        def transparent(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if compiling() or not (_profiles or profiler_enabled()):
                return function(*args, **kwargs)
            return observed(*args, **kwargs)

        # Left to itself, dynamo would compile these frames anew for every operation.
        skip_frame(observed, callees=False)
        wrapper = skip_frame(transparent if traceable else opaque, callees=not traceable)
        return functools.wraps(function)(wrapper)

    return decorate
