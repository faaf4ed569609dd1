"""A GPU and NVSHMEM for ranks that have neither, under the product's own Python and .cu files.

g++ builds the sources against the headers in tests/cuda. `install` puts stand-ins for CuPy,
`nvshmem.bindings` and `torch.cuda` into a rank's process, and CPU tensors play device memory.
Launches run at once, so streams are checked by rule: a side stream must fork and be joined.
"""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import re
import secrets
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from gnnscatter.kernels import cpu as cpu_kernels
from gnnscatter.kernels import cuda as cuda_kernels
from gnnscatter.kernels.cuda import _compile, _launch
from gnnscatter.transport import _nvshmem_world

HEADERS = Path(__file__).parents[1] / "ci" / "emulator" / "shim"
HEAP_BYTES, FRONT = 1 << 28, 4096
_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-shared"]
_FLAGS += ["-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]
# A misaligned load traps, as it does on a GPU.
_FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", f"-I{HEADERS}"]


@dataclasses.dataclass
class Machine:
    """What is emulated. Ranks that share a card get barriers, and the others signals."""

    mapped: str = "all"  # which pairs of PEs reach each other's memory: all, none or neighbours
    shared_card: bool = False
    free_bytes: int = 1 << 40
    heap_bytes: int = HEAP_BYTES  # what malloc may hand out
    broken_rank: int | None = None  # its NVSHMEM set-up fails
    rma: str = "rma"  # the build of rma.cu to load


def library_name(unit):
    return re.sub(r"\W+", "_", str(unit).replace(".cu", "")).strip("_")


def build(folder, unit, name=None, edit=None):
    """Build a unit into `folder`. `edit` is a pattern in its text, and the replacement."""
    text = (_compile.source_folder() / unit.source).read_text()
    if edit:
        text, count = re.subn(*edit, text)
        assert count
    text = '#include "shim.h"\n' + text
    command = ["g++", *_FLAGS, *unit.defines(), f"-I{_compile.source_folder()}", "-xc++", "-"]
    expanded = subprocess.check_output([*command, "-E"], input=text, text=True)
    for kernel in re.findall(r'extern "C" void (\w+)\(', expanded):
        text += f"EXPORT({kernel})\n"
    target = folder / f"{name or library_name(unit)}.so"
    subprocess.run([*command, "-o", target], input=text, text=True, check=True)


def build_all(folder):
    command = ["g++", *_FLAGS, HEADERS / "runtime.cpp", "-o", folder / "runtime.so"]
    subprocess.run(command, check=True)
    for unit in _compile.UNITS:
        build(folder, unit)


state = SimpleNamespace(calls=[], launches=[])


def recorded(name):
    """Note each call of a stand-in, so that a test can hold it against the real `name`."""

    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            state.calls.append((name, len(args), tuple(kwargs)))
            return function(*args, **kwargs)

        return wrapper

    return decorate


class Stream:
    def __init__(self):
        self.cuda_stream, self.launched, self.seen = id(self), 0, {}

    def wait_stream(self, other):
        self.seen[other] = other.launched

    def synchronize(self):
        state.calls.append(("torch.cuda.Stream.synchronize", 1, ()))

    def is_behind(self, other):
        return other is not self and self.seen.get(other, 0) < other.launched


class TorchCuda:
    """The calls of `torch.cuda` that the product makes."""

    def __init__(self):
        self.main = self.current = Stream()
        self.side = None

    def Stream(self, device, priority):
        self.side = Stream()
        return self.side

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def device(self, device):
        return contextlib.nullcontext()

    def get_device_capability(self, device):
        return 9, 0

    def get_device_properties(self, device):
        return SimpleNamespace(uuid=0 if state.machine.shared_card else state.rank)

    def mem_get_info(self, device):
        return state.machine.free_bytes, 1 << 40

    def is_current_stream_capturing(self):
        return False

    def set_device(self, device):
        pass

    def synchronize(self, device):
        pass

    def empty_cache(self):
        pass


class Module:
    @recorded("cupy.cuda.function.Module.load")
    def load(self, cubin):
        self.name = cubin.decode()
        self.library = ctypes.CDLL(str(state.folder / f"{self.name}.so"))
        self.ptr = id(self)

    @recorded("cupy.cuda.function.Module.get_function")
    def get_function(self, name):
        entry = getattr(self.library, f"launch_{name}")
        entry.restype = ctypes.c_char_p

        def launch(grid, block, args, *, stream):
            assert type(grid) is type(block) is tuple
            assert all(type(arg) is int for arg in args), "CuPy would not pass 8 bytes"
            self.check_order(name, args, stream)
            sizes = map(ctypes.c_longlong, (len(args), *grid, *block))
            if fault := entry((ctypes.c_longlong * len(args))(*args), *sizes):
                raise RuntimeError(f"{name}: {fault.decode()}")

        return launch

    def check_order(self, name, args, stream):
        cuda, nvshmem = state.cuda, state.nvshmem
        assert stream is cuda.current
        if self.name.startswith("rma"):
            assert self.ptr in nvshmem.modules, "the module is not registered"
        assert name != "meet" or nvshmem.status != 3, "a kernel waits on a shared card"
        if stream is cuda.side:
            assert not stream.is_behind(cuda.main), f"{name} runs before its inputs are made"
        elif cuda.side and any(nvshmem.holds(arg) for arg in args):
            assert not stream.is_behind(cuda.side), f"{name} reads the inbox before it has arrived"
        stream.launched += 1
        state.launches.append((name, "side" if stream is cuda.side else "current"))


def _cupy():
    def ndarray(shape, dtype, memptr):
        return np.frombuffer((ctypes.c_char * shape[0]).from_address(memptr), dtype)

    stream = SimpleNamespace(from_external=recorded("cupy.cuda.Stream.from_external")(lambda s: s))
    cuda = SimpleNamespace(
        function=SimpleNamespace(Module=recorded("cupy.cuda.function.Module")(lambda: Module())),
        Stream=stream,
        UnownedMemory=recorded("cupy.cuda.UnownedMemory")(lambda address, *_: address),
        MemoryPointer=recorded("cupy.cuda.MemoryPointer")(lambda address, at: address + at),
    )
    return SimpleNamespace(cuda=cuda, ndarray=recorded("cupy.ndarray")(ndarray))


class Struct:
    def __init__(self, size):
        self.bytes = ctypes.create_string_buffer(size)
        self.ptr = ctypes.addressof(self.bytes)


class Nvshmem:
    """`nvshmem.bindings`, on a file per PE. A heap's front holds its PE's barrier counter."""

    Flags = SimpleNamespace(INIT_WITH_UNIQUEID=8)

    def __init__(self):
        self.status, self.modules, self.blocks, self.bases = 0, set(), {}, []

    def uniqueid(self):
        return Struct(128)

    def InitAttr(self):
        return Struct(144)

    def init_status(self):
        return self.status

    def my_pe(self):
        return self.pe

    def n_pes(self):
        return self.count

    def get_uniqueid(self, address):
        ctypes.memmove(address, secrets.token_hex(8).encode(), 16)

    def set_attr_uniqueid_args(self, pe, count, unique_id, attributes):
        self.pe, self.count, self.job = pe, count, ctypes.string_at(unique_id, 16).decode()

    def hostlib_init_attr(self, flags, attributes):
        self.status, self.maps, self.rounds = 1, [], 0
        if state.rank == state.machine.broken_rank:
            return
        for pe in range(self.count):
            with open(state.folder / f"heap-{self.job}-{pe}", "a+b") as file:
                file.truncate(HEAP_BYTES)
                self.maps.append(mmap.mmap(file.fileno(), HEAP_BYTES))
        self.bases = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in self.maps]
        gaps = {"all": self.count, "none": 0, "neighbours": 1}[state.machine.mapped]
        self.reachable = [abs(pe - self.pe) <= gaps for pe in range(self.count)]
        bases, reachable = ctypes.c_void_p * self.count, ctypes.c_bool * self.count
        state.runtime.shim_join(
            self.pe, self.count, bases(*self.bases), reachable(*self.reachable),
            ctypes.c_size_t(HEAP_BYTES),
        )  # fmt: skip
        self.meet("init")
        (state.folder / f"heap-{self.job}-{self.pe}").unlink()
        self.status = 3 if state.machine.shared_card and self.count > 1 else 2

    def cumodule_init(self, module):
        assert self.status >= 2, "NVSHMEM would end the process"
        self.modules.add(module)
        return 0

    def cumodule_finalize(self, module):
        self.modules.remove(module)
        return 0

    def malloc(self, size):
        assert size > 0
        self.meet("malloc", size)
        start = FRONT
        for begin, end in sorted(self.blocks.items()):
            if start + size > begin:
                start = -(-end // 512) * 512
        if start + size > state.machine.heap_bytes:
            return 0
        self.blocks[start] = start + size
        ctypes.memset(self.bases[self.pe] + start, 0xAB, size)
        self.meet("malloc")
        return self.bases[self.pe] + start

    def free(self, address):
        self.meet("free", address - self.bases[self.pe])
        del self.blocks[address - self.bases[self.pe]]

    def ptr(self, address, pe):
        return (address - self.bases[self.pe] + self.bases[pe]) * self.reachable[pe]

    def barrier_all_on_stream(self, stream):
        assert stream == state.cuda.current.cuda_stream
        state.runtime.nvshmem_quiet()
        state.cuda.current.launched += 1
        self.meet("barrier")

    def hostlib_finalize(self):
        assert not self.modules and not self.blocks, "something was not released"
        self.meet("finalize")
        self.status, self.bases = 0, []

    def holds(self, address):
        return any(0 <= address - base < HEAP_BYTES for base in self.bases)

    def meet(self, call, value=0):
        """Like the real one, it waits for ever, and all PEs must be in the same call."""
        self.rounds += 1
        fronts = [np.frombuffer(each, np.int64, 3) for each in self.maps]
        slot, word = 1 + self.rounds % 2, value * 1000 + sum(call.encode())
        fronts[self.pe][slot], fronts[self.pe][0] = word, self.rounds
        while any(front[0] < self.rounds for front in fronts):
            time.sleep(0.0002)
        assert all(front[slot] == word for front in fronts), f"PEs differ in {call}"


def _recording(prefix, target):
    names = [name for name in vars(type(target)) if not name.startswith("_")]
    members = {name: getattr(target, name) for name in names}
    return {k: recorded(f"{prefix}.{k}")(v) if callable(v) else v for k, v in members.items()}


def install(mesh, folder, machine):
    """Emulate `machine` in this process, from its next job on."""
    state.folder, state.machine, state.rank = folder, machine, mesh.rank
    if hasattr(state, "cuda"):
        return
    state.runtime = ctypes.CDLL(str(folder / "runtime.so"), ctypes.RTLD_GLOBAL)
    state.cuda, state.nvshmem = TorchCuda(), Nvshmem()
    bindings = SimpleNamespace(**_recording("nvshmem.bindings", state.nvshmem))
    sys.modules.update(cupy=_cupy(), nvshmem=SimpleNamespace(bindings=bindings))
    vars(torch.cuda).update(_recording("torch.cuda", state.cuda))
    torch.Tensor.pin_memory = lambda tensor: tensor
    vars(cpu_kernels).update({name: getattr(cuda_kernels, name) for name in cuda_kernels.__all__})
    _launch.loaded.cache_clear()
    _compile.cubin = lambda unit, arch: (
        state.machine.rma if unit == _compile.RMA else library_name(unit)
    ).encode()
    _nvshmem_world.lacks = lambda device: None
    _nvshmem_world._BARRIER_FOLDER = str(folder)
