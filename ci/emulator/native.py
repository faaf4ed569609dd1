"""Python's side of the C++ in card/ and of the shim's runtime."""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int64
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import builds

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Library:
    """A library whose functions take and give 64-bit integers, where ctypes assumes 32."""

    def __init__(self, load: Callable[[], ctypes.CDLL], prefix: str = "") -> None:
        self._load, self._prefix = functools.cache(load), prefix

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = self._load()[self._prefix + name]
        function.restype = c_int64

        def call(*args: object) -> int:
            return function(*[c_int64(arg) if isinstance(arg, int) else arg for arg in args])

        setattr(self, name, call)
        return call

    def entry(self, name: str) -> Any:
        return self._load()[name]


card = _Library(lambda: ctypes.CDLL(str(builds.card())), "card_")
runtime = _Library(lambda: ctypes.CDLL(str(builds.runtime()), ctypes.RTLD_GLOBAL))


class Mark(NamedTuple):
    """A place in a stream. Using one is the card's own doing, and counts as no synchronisation."""

    device: int
    stream: int
    position: int

    def reach(self) -> None:
        card.reach(*self)

    def reached(self) -> bool:
        return bool(card.reached(*self))


def launch(
    device: int, stream: int, name: str, entry: Any, args: Sequence[int], grid: int, block: int
) -> Mark:
    words, name_ = (c_int64 * len(args))(*args), c_char_p(name.encode())
    position = card.launch(device, stream, name_, entry, words, len(args), grid, block)
    return Mark(device, stream, position)


_calls: dict[int, Callable[[], object]] = {}
_tickets = itertools.count()


def never_compiled(function: _Function) -> _Function:
    """torch.compile would take Python that C++ calls back for a part of the user's model."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def called_from_c() -> Iterator[None]:
    """An exception ends the process, since ctypes would go on as if the work were done."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


@ctypes.CFUNCTYPE(None, c_int64)
@never_compiled
def _run_call(ticket: int) -> None:
    with called_from_c(), torch._C.DisableTorchFunction():
        _calls.pop(ticket)()


def call_later(stream: torch.Stream, function: Callable[[], object]) -> Mark:
    """Queue `function` on the stream, as if it were a kernel."""
    _calls[ticket := next(_tickets)] = function
    where = stream.device_index, stream.stream_id
    return Mark(*where, card.call(*where, _run_call, ticket))


def tensor_at(address: int, size: int, device: torch.device) -> Tensor:
    """Bytes that torch doesn't own."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def host_view(tensor: Tensor) -> Tensor:
    """The memory of a card's tensor as it is at each moment, without running any stream."""
    storage, host = tensor.untyped_storage(), torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), host, len(storage))
    view = torch.empty(0, dtype=tensor.dtype, device=host)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
