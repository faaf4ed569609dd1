"""Keeping results right for a script that moves between CUDA streams. On a CPU there are none."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat import tree_leaves
from .._kernels.cuda import current_stream

_T = TypeVar("_T")


class HomeStream:
    """The stream on which an operation began, and so must be completed.

    Its buffers belong to that stream in torch's allocator, and its first half is queued there.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = current_stream(device) if device.type == "cuda" else None

    def queue(self, work: Callable[[], _T], order: "StreamOrder | None") -> _T:
        """Queue `work()` there. The next exchange waits for it, but the caller's stream doesn't."""
        if self._stream is None or order is None:
            return work()
        order.include(self._stream)
        if current_stream(self._device) is self._stream:
            return work()
        with torch.cuda.stream(self._stream):
            return work()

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
    """Begins each exchange after what is queued of the earlier ones, on whichever streams.

    It may reuse the slot that one of them has read, or what a plan built at its first use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._earlier = [current_stream(device)]

    def include(self, stream: torch.cuda.Stream) -> None:
        """An exchange is completed on `stream`."""
        if not any(stream is earlier for earlier in self._earlier):
            self._earlier.append(stream)

    def follow(self) -> None:
        """Make the current stream wait for those on which exchanges have begun or completed."""
        current = current_stream(self._device)
        left = [current]
        for stream in self._earlier:
            if stream is current:
                continue
            with torch.cuda.stream(stream):
                same_graph = torch.cuda.is_current_stream_capturing()
            if same_graph or not torch.cuda.is_current_stream_capturing():
                current.wait_stream(stream)
            else:  # a CUDA graph cannot wait for work outside it; the next eager exchange does
                left.append(stream)
        self._earlier = left
