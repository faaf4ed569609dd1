"""Building with g++: the card, the shim's runtime, and the product's unchanged .cu files.

A build is cached under the hash of all that goes into it, so ranks, tests and runs share it.
"""

import fcntl
import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from gnnscatter._kernels.cuda._compile import Unit

HERE = Path(__file__).resolve().parent
SHIM = HERE / "shim"
_KERNEL_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-shared", f"-I{SHIM}"]
_KERNEL_FLAGS += ["-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]
# A misaligned load traps, as it does on a GPU.
_KERNEL_FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
# These calls of a kernel pass through doorbell.cpp.
_WATCHED = "-Wl,--wrap=nvshmem_uint64_test,--wrap=nvshmemx_signal_op"
# Gives a letter per parameter of a kernel: p for a pointer, and i for an integer.
_PARAMETERS = """
#include <type_traits>
template <class... P>
const char* shim_parameters(void (*)(P...)) {
  static const char kinds[] = {(std::is_pointer_v<P> ? 'p' : 'i')..., 0};
  return kinds;
}
#define PARAMETERS(k) extern "C" const char* parameters_##k() { return shim_parameters(k); }
"""


@functools.cache
def card() -> Path:
    """The library that gives a CPU build of torch a CUDA device."""
    root, folder = Path(torch.__file__).parent, HERE / "card"
    flags = ["-std=c++20", "-O1", "-fPIC", "-w", f"-I{root / 'include'}"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")

    def compiled(source: Path) -> Path:
        inputs = [source, folder / "card.h", torch.__version__, torch.version.git_version, *flags]
        return _cached(f"{source.stem}.o", inputs, lambda to: _gxx(*flags, "-c", source, "-o", to))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        largest_first = sorted(folder.glob("*.cpp"), key=lambda file: -file.stat().st_size)
        objects = list(threads.map(compiled, largest_first))
    link = ["-shared", *map(str, objects), f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    return _cached("card.so", link, lambda to: _gxx(*link, "-o", to))


@functools.cache
def runtime() -> Path:
    """The library that runs a kernel's threads, and has NVSHMEM's symbols."""
    sources = [SHIM / "runtime.cpp", HERE / "doorbell.cpp", HERE / "host_library.cpp"]
    inputs = [*sources, *_headers(SHIM), *_KERNEL_FLAGS]
    return _cached("runtime.so", inputs, lambda to: _gxx(*_KERNEL_FLAGS, *sources, "-o", to))


def kernels(unit: "Unit", edit: tuple[str, str] | None = None) -> Path:
    """A unit's library. `edit` is a pattern in its text and the replacement, to plant a fault."""
    from gnnscatter._kernels.cuda._compile import source_folder

    text = (source_folder() / unit.source).read_text()
    if edit:
        text, count = re.subn(*edit, text)
        if not count:
            raise ValueError(f"{unit} has nothing that matches {edit[0]!r}")
    text = f'#include "shim.h"\n{text}{_PARAMETERS}'
    flags = [*_KERNEL_FLAGS, _WATCHED, *unit.defines(), f"-I{source_folder()}", "-xc++", "-"]

    def build(target: Path) -> None:
        names = re.findall(r'extern "C"\s+void\s+(\w+)\(', _gxx(*flags, "-E", text=text))
        exports = "".join(f"EXPORT({name})\nPARAMETERS({name})\n" for name in names)
        _gxx(*flags, "-o", target, text=text + exports)

    inputs = [text, *flags, *_headers(SHIM), *_headers(source_folder())]
    return _cached(f"{Path(unit.source).stem}.so", inputs, build)


def everything() -> None:
    """Fill the cache, so that no rank compiles while another one waits with a deadline."""
    from gnnscatter._kernels.cuda._compile import UNITS

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs = [threads.submit(card), threads.submit(runtime)]
        for job in jobs + [threads.submit(kernels, unit) for unit in UNITS]:
            job.result()


def _headers(folder: Path) -> list[Path]:
    return sorted([*folder.rglob("*.h"), *folder.rglob("*.cuh")])


def _cached(name: str, inputs: Iterable[Path | str], build: Callable[[Path], object]) -> Path:
    """A file among the `inputs` counts by its contents, and a folder of headers not by its path."""
    key = hashlib.sha256(_compiler().encode())
    for each in inputs:
        if isinstance(each, Path):
            key.update(each.read_bytes())
        elif not each.startswith("-I"):
            key.update(each.encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    file = home / "gnnscatter" / "emulator" / f"{key.hexdigest()[:24]}-{name}"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{file}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                build(draft := Path(f"{file}.draft"))
                draft.replace(file)
    return file


@functools.cache
def _compiler() -> str:
    return _gxx("--version")


def _gxx(*args: str | Path, text: str = "") -> str:
    done = subprocess.run(["g++", *args], input=text, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr[:8000]}")
    return done.stdout
