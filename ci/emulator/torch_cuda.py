"""`torch.cuda` on the emulated card. Where it can, this fills in what torch's own Python calls."""

import uuid
from types import SimpleNamespace
from typing import Any

import torch
from torch.cuda._utils import _get_device_index

from . import heap, machine, nvshmem
from .counters import recorded
from .native import Mark, card

_MAX_CARDS = 16  # as in card.h
_CUDA = 1  # torch's number for the type of device
_RECORDED = (
    "current_stream device_count empty_cache get_device_capability get_device_properties "
    "is_current_stream_capturing mem_get_info set_device set_stream stream synchronize"
)


def _device(device: Any) -> torch.device:
    return torch.device("cuda", _get_device_index(device, optional=True))


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, _device(device), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    synchronize = recorded("torch.cuda.Stream.synchronize", torch.Stream.synchronize)


class Event(torch.Event):
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)

    def record(self, stream: Any = None) -> None:
        super().record(stream or torch.cuda.current_stream())

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.cuda.current_stream())


class CUDAGraph:
    def capture_begin(self, *_: object, **__: object) -> None:
        self._graph = card.begin_capture()

    def capture_end(self) -> None:
        if not card.end_capture():
            raise RuntimeError("CUDA error: capturing stream has unjoined work")

    def replay(self) -> None:
        device = card.current_device()
        end = Mark(device, card.current_stream(device), card.replay(self._graph))
        if nvshmem.library.status:
            nvshmem.library.heap.may_signal(end)


def _set_device(index: int) -> None:
    if not 0 <= index < min(machine.current().cards, _MAX_CARDS):
        raise RuntimeError("CUDA error: invalid device ordinal")
    card.set_device(index)


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = card.current_device()
    card.set_device(index)
    return before


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    card.set_device(device_index)
    card.set_stream(device_index, stream_id)


def _properties(index: int) -> SimpleNamespace:
    return SimpleNamespace(
        name="emulated card",
        major=9,
        minor=0,
        multi_processor_count=4,  # few, so that a grid capped by it loops in small tests too
        max_threads_per_multi_processor=2048,
        warp_size=32,
        total_memory=machine.current().free_bytes,
        uuid=uuid.UUID(int=index),
    )


def _memory_stats(index: int) -> dict[str, Any]:
    return {
        "allocated_bytes": {"all": {"current": card.allocated(), "peak": card.peak()}},
        "reserved_bytes": {"all": {"current": card.reserved()}},
    }


def _mem_get_info(device: Any = None) -> tuple[int, int]:
    return max(heap.free_on_card(), 0), machine.current().free_bytes


def install() -> None:
    card.register_device()
    card.register_operators()
    vars(torch._C).update(
        _cuda_emptyCache=card.empty_cache,
        _cuda_getCurrentRawStream=card.current_stream,
        _cuda_getCurrentStream=lambda index: (card.current_stream(index), index, _CUDA),
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_getDevice=card.current_device,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=lambda index: card.reset_peak(),
        _cuda_setDevice=_set_device,
        _cuda_setStream=_set_stream,
        _cuda_synchronize=lambda: torch._C._accelerator_synchronizeDevice(card.current_device()),
        _host_emptyCache=lambda: None,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(card.is_capturing())
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        Event=Event,
        Stream=Stream,
        ExternalStream=lambda _: torch.cuda.current_stream(),  # only DLPack asks, for that one
        _exchange_device=_exchange_device,
        _get_device_properties=_properties,
        _initialized=True,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # dynamo needs two
        device_count=lambda: machine.current().cards,
        is_available=lambda: True,
        mem_get_info=_mem_get_info,
    )
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(_MAX_CARDS))
    for generator in generators:
        card.adopt_generator(generator.manual_seed(torch.initial_seed())._cdata)
    torch.cuda.default_generators = generators
    # This module has imported the CPU build's count, 0, so `manual_seed` would seed no card.
    torch.cuda.random.device_count = torch.cuda.device_count
    for name in _RECORDED.split():
        setattr(torch.cuda, name, recorded(f"torch.cuda.{name}", getattr(torch.cuda, name)))
