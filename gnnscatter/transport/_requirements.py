"""What the GPU path needs of a machine. Each check gives the problem with its fix, or None."""

import importlib

import torch

from .._kernels.cuda import device_library, headers


def _install() -> str:
    extra = "cu12" if (torch.version.cuda or "").startswith("12") else "cu13"
    return f'in gnnscatter\'s source folder, run pip install ".[{extra}]"'


def _lacks(*modules: str) -> str | None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            return f"{module} cannot be imported ({str(error).strip()[:200]}); {_install()}"
    return None


def lacks_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch"
    if not torch.cuda.is_available():
        return "torch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


def lacks_kernels() -> str | None:
    if problem := _lacks("cupy", "cuda.bindings.nvrtc", "cuda.pathfinder"):
        return problem
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        load_nvidia_dynamic_lib("nvrtc")
        headers("cudart"), headers("cccl")
    except (OSError, RuntimeError) as error:
        return f"{str(error).splitlines()[0][:200]}; {_install()}"
    return None


def lacks_nvshmem() -> str | None:
    """Loads the host library too, which the bindings would not find in its wheel."""
    if problem := lacks_kernels() or _lacks("nvshmem.bindings", "cuda.bindings.nvjitlink"):
        return problem
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        load_nvidia_dynamic_lib("nvshmem_host"), load_nvidia_dynamic_lib("nvJitLink")
        device_library()
    except (OSError, RuntimeError) as error:
        return f"{str(error).splitlines()[0][:200]}; {_install()}"
    return None
