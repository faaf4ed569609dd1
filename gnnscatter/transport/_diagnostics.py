"""What this machine can run, found out without starting a job."""

import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._kernels.cuda import build_all
from . import _requirements


class Diagnosis(NamedTuple):
    """Whether a backend can run on a kind of device. `problems` each end with their fix."""

    backend: str
    device: str
    problems: list[str]
    note: str


class CompiledKernel(NamedTuple):
    """A GPU kernel, with a thread's use of registers as the assembler reports it."""

    source: str
    name: str
    registers: int
    spilled_bytes: int


def diagnose() -> list[Diagnosis]:
    """Check what each built-in backend needs of this machine. Not collective.

    It finds missing packages and hardware. Whether ranks can reach each other shows in `gs.init`.

    Example:
        >>> [d.backend for d in gs.transport.diagnose() if d.device == "cpu" and not d.problems]
        ['shm', 'torch']
    """
    from .shm import FOLDER, FUTEX

    def found(*problems: str | None) -> list[str]:
        return list(filter(None, problems))

    no_gpu = _requirements.lacks_gpu()
    cards = "" if no_gpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
    no_shm, space = None if FUTEX else 'this processor is not supported; use backend="torch"', ""
    try:
        space = f"{shutil.disk_usage(FOLDER).free / 2**20:,.0f} MiB free in {FOLDER}"
    except OSError:
        no_shm = f'there is no {FOLDER}; use backend="torch"'
    return [
        Diagnosis("nvshmem", "cuda", found(no_gpu, _requirements.lacks_nvshmem()), cards),
        Diagnosis("torch", "cuda", found(no_gpu, _requirements.lacks_kernels()), cards),
        Diagnosis("shm", "cpu", found(no_shm), space),
        Diagnosis("torch", "cpu", [], "gloo"),
    ]


def compile_kernels(arch: str) -> list[CompiledKernel]:
    """Compile and link every GPU kernel for `arch`, such as "sm_90". Not collective.

    It needs no GPU, and fills the cache that jobs load from. Raises RuntimeError if a package is
    missing or a kernel does not build.
    """
    if problem := _requirements.lacks_nvshmem():
        raise RuntimeError(f"the GPU kernels cannot be compiled: {problem}")
    return [kernel for source, log in build_all(arch) for kernel in _kernels_in(source, log)]


def _kernels_in(source: str, log: str) -> Iterator[CompiledKernel]:
    entry = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    for name, spilled, registers in re.findall(entry, log, re.DOTALL):
        yield CompiledKernel(source, name, int(registers), int(spilled))
