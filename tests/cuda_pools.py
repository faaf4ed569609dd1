"""Fixtures for tests of the GPU path, which run on the shim and, where there is one, on a GPU."""

import functools
import shutil
import tempfile
from pathlib import Path

import cuda_shim
import pytest
import torch
from pool import Pool

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@functools.cache
def _builds():
    if shutil.which("g++") is None:
        pytest.skip("needs g++ to emulate the kernels")
    folder = tempfile.TemporaryDirectory()
    cuda_shim.build_all(Path(folder.name))
    return folder


class Emulated(Pool):
    """Ranks of their own, since the shim stays in a process. `run` takes a `machine` too."""

    def __init__(self):
        super().__init__()
        self.builds, self.installed = Path(_builds().name), None

    def run(self, fn, size, *args, machine=None, **options):
        machine = machine or cuda_shim.Machine()
        if self.installed != machine or len(self.workers) < size:
            ranks = max(size, len(self.workers))
            super().run(
                cuda_shim.install, ranks, self.builds, machine, backend="torch", device="cpu"
            )
            self.installed, self.job = machine, None
        return super().run(fn, size, *args, **{"backend": "nvshmem", "device": "cpu"} | options)


class Real(Pool):
    def run(self, fn, size, *args, **options):
        return super().run(fn, size, *args, **{"backend": "nvshmem", "device": "cuda"} | options)


def _closing(ranks):
    yield ranks
    ranks.close()


@pytest.fixture(scope="module")
def emulated():
    yield from _closing(Emulated())


@pytest.fixture
def disposable():
    """For a test whose job fails, after which NVSHMEM cannot start again in a process."""
    yield from _closing(Emulated())


@pytest.fixture(scope="module", params=["emulated", pytest.param("hardware", marks=no_gpu)])
def gpu(request):
    yield from _closing(Emulated() if request.param == "emulated" else Real())
