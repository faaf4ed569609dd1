"""Loading modules and launching their kernels on torch's current stream, through CuPy."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import _compile
from ._compile import Unit

WARP, BATCH = 32, 4  # as in common.cuh


class Module:
    """A unit's kernels on one device."""

    def __init__(self, unit: Unit, device: torch.device) -> None:
        import cupy

        self._device, self._adopt = device, cupy.cuda.Stream.from_external
        major, minor = torch.cuda.get_device_capability(device)
        self._module = cupy.cuda.function.Module()
        with torch.cuda.device(device):
            self._module.load(_compile.cubin(unit, f"sm_{major}{minor}"))
        self.handle: int = self._module.ptr
        self._functions: dict[str, Any] = {}

    def launch(self, kernel: str, threads: int, block: int, *args: Tensor | int | None) -> None:
        """Run at least `threads` threads. A tensor is passed as its address, and None as null."""
        words = tuple(arg.data_ptr() if isinstance(arg, Tensor) else arg or 0 for arg in args)
        with torch.cuda.device(self._device):
            if kernel not in self._functions:
                # Autograd's thread may have no CUDA context yet. This call makes it current, as
                # CuPy does before a load or a launch but not before a look-up.
                torch.cuda.mem_get_info(self._device)
                self._functions[kernel] = self._module.get_function(kernel)
            stream = self._adopt(torch.cuda.current_stream(self._device))
            self._functions[kernel]((-(-threads // block),), (block,), words, stream=stream)


loaded = functools.cache(Module)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """A view of memory that torch doesn't own.

    DLPack names the device, so torch accepts a peer's mapped memory as this device's.
    """
    import cupy

    with torch.cuda.device(device), torch.inference_mode(False):
        memory = cupy.cuda.UnownedMemory(address, size, None, device.index)
        array = cupy.ndarray((size,), "uint8", cupy.cuda.MemoryPointer(memory, 0))
        return torch.from_dlpack(array)


def alignment(size: int, *tensors: Tensor | None) -> int:
    """The widest load, up to 16 bytes, that suits runs of `size` bytes in all of `tensors`."""
    size |= 16
    for tensor in tensors:
        if tensor is not None:
            size |= tensor.data_ptr()
    return size & -size


def team_log(loads: int) -> int:
    """A team of 2 ** this many threads, at most a warp, shares a row of so many loads."""
    return (min(max(loads, 1), WARP) - 1).bit_length()
