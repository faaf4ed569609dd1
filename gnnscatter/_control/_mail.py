"""Messages between two ranks, sorted by sender and topic and kept in the order of sending."""

import struct
from collections import Counter, deque
from collections.abc import Callable

_FRONT = struct.Struct("<QB")  # the message's number between the two ranks; the topic's length


class Mail:
    """Numbers the messages, since two that took different sockets may arrive in either order."""

    def __init__(self) -> None:
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self._early: dict[tuple[int, int], bytes] = {}
        self._boxes: dict[tuple[int, str], deque[bytes]] = {}
        self._handlers: list[tuple[deque[bytes], Callable[[bytes], None]]] = []

    def frame(self, peer: int, topic: str, message: bytes) -> bytes:
        """The next message to `peer`, for its `deliver`."""
        self.sent[peer] += 1
        return _FRONT.pack(self.sent[peer], len(topic)) + topic.encode() + message

    def deliver(self, peer: int, frame: bytes) -> None:
        self._early[peer, _FRONT.unpack_from(frame)[0]] = frame
        while frame := self._early.pop((peer, self.received[peer] + 1), b""):
            self.received[peer] += 1
            end = _FRONT.size + frame[_FRONT.size - 1]
            self.box(peer, frame[_FRONT.size : end].decode()).append(frame[end:])

    def box(self, peer: int, topic: str) -> deque[bytes]:
        if (box := self._boxes.get((peer, topic))) is None:
            box = self._boxes[peer, topic] = deque()
        return box

    def expect(self, peer: int, topic: str, handler: Callable[[bytes], None]) -> None:
        self._handlers.append((self.box(peer, topic), handler))

    def run_handlers(self) -> None:
        """Give the messages that were expected to their handlers, first come first served."""
        while self._handlers and (due := next((h for h in self._handlers if h[0]), None)):
            self._handlers = [each for each in self._handlers if each is not due]
            due[1](due[0].popleft())
