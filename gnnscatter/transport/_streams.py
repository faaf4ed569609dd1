"""Keeping results right for a script that moves between CUDA streams. On a CPU there are none."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._kernels.cuda import current_stream

_T = TypeVar("_T")


class HomeStream:
    """The stream on which an operation began, and so must be completed.

    Its buffers belong to that stream in torch's allocator, and its first half is queued there.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = current_stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[..., _T], *args: Any) -> _T:
        """Queue `work(*args)` there, and make its tensors safe to use on the caller's stream."""
        if self._stream is None or (caller := current_stream(self._device)) is self._stream:
            return work(*args)
        with torch.cuda.stream(self._stream):
            result = work(*args)
        caller.wait_stream(self._stream)
        for leaf in tree_leaves(result):
            rows = getattr(leaf, "local", leaf)
            if isinstance(rows, Tensor) and rows.is_cuda:
                rows.record_stream(caller)
        return result


class StreamOrder:
    """Runs a graph group's exchanges one after the other, on whichever streams they are called.

    They share the inbox, and whatever a plan builds at its first use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = current_stream(device) if device.type == "cuda" else None

    def follow(self) -> None:
        """Make the current stream wait for that of the last exchange."""
        if self._last is None or (current := current_stream(self._device)) is self._last:
            return
        with torch.cuda.stream(self._last):
            same_graph = torch.cuda.is_current_stream_capturing()
        # A CUDA graph cannot wait for work outside it, and need not: capture begins on an idle GPU.
        if same_graph or not torch.cuda.is_current_stream_capturing():
            current.wait_stream(self._last)
        self._last = current
