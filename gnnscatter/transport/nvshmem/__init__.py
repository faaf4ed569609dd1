"""NVSHMEM's symmetric heap, on GPUs."""

from ._transport import nvshmem_transport

__all__ = ["nvshmem_transport"]
