"""A symmetric heap in the shared memory of one Linux host."""

from ._headers import share_headers, shared_memory_id
from ._signals import FUTEX
from ._transport import _FOLDER, ShmTransport

__all__ = ["FUTEX", "_FOLDER", "ShmTransport", "share_headers", "shared_memory_id"]
