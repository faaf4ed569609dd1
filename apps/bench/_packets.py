"""Counting the TCP packets that this process sends, as the kernel does. Linux only."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable

_SEGMENTS_OUT = struct.Struct("136xI")  # tcpi_segs_out in struct tcp_info; bare ACKs count too


def _sent_by_socket() -> dict[str, int]:
    sent = {}
    for file in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile, or not TCP
            if (name := os.readlink(f"/proc/self/fd/{file}")).startswith("socket:"):
                borrowed = socket.socket(fileno=int(file))
                try:
                    info = borrowed.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _SEGMENTS_OUT.size)
                finally:
                    borrowed.detach()
                sent[name] = _SEGMENTS_OUT.unpack(info)[0]
    return sent


def packets_of(work: Callable[[], object]) -> int | None:
    """Not collective. The packets that sockets still open after `work` sent during it."""
    if sys.platform != "linux":
        work()
        return None
    before = _sent_by_socket()
    work()
    return sum((sent - before.get(name, 0)) % 2**32 for name, sent in _sent_by_socket().items())
