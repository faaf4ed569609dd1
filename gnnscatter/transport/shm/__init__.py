"""A symmetric heap in the shared memory of one Linux host."""

from ._across import ShmAndTorchTransport
from ._headers import share_headers, shared_memory_id
from ._signals import FUTEX
from ._transport import FOLDER, ShmTransport

__all__ = [
    "FOLDER",
    "FUTEX",
    "ShmAndTorchTransport",
    "ShmTransport",
    "share_headers",
    "shared_memory_id",
]
