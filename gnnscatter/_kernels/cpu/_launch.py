"""Compiling a kernel's variants, and running one on torch's number of threads."""

import contextlib
import functools
import logging
import os
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from .._interface import Csr

Kernel = Callable[..., None]
_log = logging.getLogger("gnnscatter.compile")

# Below this many elements a call is over before a second thread has woken.
_WORK_PER_THREAD = 1 << 18
# Numba notices a change in a kernel's own file only, and kernels inline the intrinsics.
_INTRINSICS = zlib.crc32(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in ("_llvm.py", "_vectors.py"))
)


def compiled(function: Callable[..., Any], *variant: object) -> Any:
    """Compile a function of int64 arguments (counts and addresses), or load it from disk.

    Each variant gets a cache file of its own. Numba numbers the variants within one file without a
    lock, so ranks that compile different ones at once could load each other's code.
    """
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _INTRINSICS)))
    signature = (numba.int64,) * function.__code__.co_argcount
    jit = functools.partial(numba.njit, [signature], nogil=True, error_model="numpy")
    began = time.monotonic()
    try:
        kernel = jit(cache=True)(function)
    except Exception as error:  # a damaged file fails in any way, and a real fault comes again
        _log.info("not caching %s: %r", function.__qualname__, error)
        _drop_cached(function)
        kernel = jit()(function)
    if kernel.stats.cache_misses:
        _log.info("compiled %s in %.1f s", function.__qualname__, time.monotonic() - began)
    else:
        _log.debug("loaded %s from %s", function.__qualname__, kernel.stats.cache_path)
    # The entry point skips the dispatcher's type matching.
    return kernel.overloads[signature].entry_point


def _drop_cached(function: Callable[..., Any]) -> None:
    """So that the next process can cache it anew. There may be no cache, or a read-only one."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
        for file in folder.glob(f"*.{function.__qualname__}-*.nb[ic]"):
            file.unlink()


def inlined(function: Callable[..., Any], *variant: object) -> Callable[..., Any]:
    """Make a variant of a helper that kernels call.

    It is given a name in this module because Numba's cache key pickles a kernel's closure, and
    only a function that pickles by name does so alike in every process.
    """
    function.__module__ = __name__
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant)))
    globals()[function.__qualname__] = function
    return register_jitable(forceinline=True, error_model="numpy")(function)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _workers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="gnnscatter")


os.register_at_fork(after_in_child=_workers.cache_clear)


def is_small(work: int) -> bool:
    """Whether `run` would use one thread, however many there are."""
    return work < 2 * _WORK_PER_THREAD


def do_nothing(*_: object) -> None:
    """The launch for an output without elements."""


def run(
    kernel: Kernel, first: int, last: int, work: int, csr: Csr | None, args: tuple[int, ...]
) -> None:
    """Call `kernel(begin, end, *args)` over the rows `first` to `last`.

    Threads take whole rows, in ranges with about equal numbers of the entries of `csr`.
    """
    if is_small(work) or torch.get_num_threads() == 1:
        kernel(first, last, *args)
        return
    threads = min(torch.get_num_threads(), work // _WORK_PER_THREAD)
    cuts = np.linspace(first, last, 4 * threads + 1).astype(np.int64)
    if csr is not None:
        ptr = csr.ptr.numpy()[first : last + 1]
        cuts = np.union1d(cuts, first + ptr.searchsorted(np.linspace(ptr[0], ptr[-1], len(cuts))))
    ranges = iter(list(pairwise(cuts.tolist())))

    def drain() -> None:
        for begin, end in ranges:
            kernel(begin, end, *args)

    helpers = [_workers(torch.get_num_threads() - 1).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        wait(helpers)  # even on Ctrl-C: they write to memory that the caller is about to free
