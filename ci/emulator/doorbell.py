"""How a rank's card asks those of its peers for work that it is waiting for.

A late stream runs only when it must. A peer's host may be blocked for as long as we wait, so a
thread of the peer answers instead.
"""

import contextlib
import socket
import threading
from collections.abc import Callable


class Doorbell:
    """One per member of a group, whose `name` no other group on the machine has."""

    def __init__(self, name: str, rank: int, size: int, answer: Callable[[bytes], None]) -> None:
        # Abstract sockets, which leave no file behind.
        self._addresses = [f"\0gnnscatter-emulator-{name}-{each}" for each in range(size)]
        self._own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._own.bind(self._addresses.pop(rank))
        self.peers: list[socket.socket] = []
        self._closing = threading.Lock()
        threading.Thread(target=self._listen, args=(answer,), name="doorbell", daemon=True).start()

    def connect(self) -> None:
        """Once all members have made theirs."""
        for address in self._addresses:
            self.peers.append(peer := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            peer.setblocking(False)
            with contextlib.suppress(ConnectionRefusedError):  # it has left already
                peer.connect(address)

    def ring(self, wish: bytes) -> None:
        """A ring may be lost, or come too early. So ring until the wish is met."""
        for peer in self.peers:
            with contextlib.suppress(OSError):
                peer.send(wish)

    def close(self) -> None:
        """An abort wakes the thread that waits in a shutdown, and then both call this."""
        if not self._closing.acquire(blocking=False):
            return
        self._own.shutdown(socket.SHUT_RDWR)
        for peer in self.peers:
            peer.close()

    def _listen(self, answer: Callable[[bytes], None]) -> None:
        with self._own:
            while wish := self._own.recv(4096):
                answer(wish)
