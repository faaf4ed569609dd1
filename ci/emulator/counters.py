"""Counting what a program asks of the card."""

import collections
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .native import card, never_compiled

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class Sync(NamedTuple):
    op: str
    where: str  # "file:line" of the innermost Python frame outside torch


class Launch(NamedTuple):
    name: str
    stream: int  # its `cuda_stream`; the default stream's is 0


class Call(NamedTuple):
    name: str  # in full, such as "nvshmem.bindings.malloc"
    positional: int
    keywords: tuple[str, ...]


class Counts:
    """In the order in which the host asked for them, on any thread."""

    def __init__(self) -> None:
        self.syncs: list[Sync] = []
        self.launches: list[Launch] = []  # of the product's kernels
        self.operations: list[Launch] = []  # torch's operators that compute, and NCCL's collectives
        self.calls: list[Call] = []  # of CuPy, nvshmem.bindings and torch.cuda


#: The numbers of "syncs" and "launches" since the process began.
totals: collections.Counter[str] = collections.Counter()
_open: list[Counts] = []


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    _open.append(counts := Counts())
    card.on_operation(_on_operation)
    try:
        yield counts
    finally:
        _open.remove(counts)
        if not _open:
            card.on_operation(None)


def note_sync(op: str) -> None:
    totals["syncs"] += 1
    for counts in _open:
        counts.syncs.append(Sync(op, _caller()))


def note_launch(name: str, stream: int) -> None:
    totals["launches"] += 1
    for counts in _open:
        counts.launches.append(Launch(name, stream))


def note_operation(name: str, stream: int) -> None:
    for counts in _open:
        counts.operations.append(Launch(name, stream))


def recorded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Note each call of a stand-in, so that a test can hold it against the real `name`."""

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> Any:
        for counts in _open:
            counts.calls.append(Call(name, len(args), tuple(kwargs)))
        return function(*args, **kwargs)

    return wrapper


def start() -> None:
    card.on_sync(_on_sync)


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "torch's own backward"


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
@never_compiled
def _on_sync(op: bytes) -> None:
    note_sync(op.decode())


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
@never_compiled
def _on_operation(name: bytes, stream: int) -> None:
    note_operation(name.decode(), stream)
