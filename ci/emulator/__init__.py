"""A GPU, NVSHMEM and NCCL for ranks that have none, as strict as the real ones.

`python ci/emulate.py` runs a script on it, and `install` puts it into this process. The product
runs unchanged: its tensors are torch's own CUDA tensors, and g++ builds its .cu files.

    card/              the CUDA device of a CPU build of torch: streams, graphs, memory, operators
    shim/              CUDA C++ and NVSHMEM's device calls, for g++
    torch_cuda.py      torch.cuda
    cupy.py            loading and launching kernels
    nvshmem.py         NVSHMEM's host library, on heap.py
    process_groups.py  gloo on the card's tensors, and nccl.py
    doorbell.*         how one rank's wait makes another rank's streams run
"""

import torch  # noqa: F401  (first, since startup/ installs the card as soon as torch is there)

from .activation import environment, install
from .counters import counting, totals
from .machine import Machine
from .native import host_view

__all__ = ["Machine", "counting", "environment", "host_view", "install", "totals"]
