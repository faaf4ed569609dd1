"""Frames of bytes between ranks, over TCP, without ever blocking on one peer.

A rank keeps a socket to each of its few partners for the whole job. The kernel closes a dead
process's sockets, so its partners know at once, with no heartbeat for a busy rank to miss. To any
other rank it dials a one-way socket when it has a frame for it, and hangs up when that falls idle.
"""

import contextlib
import enum
import errno
import fcntl
import ipaddress
import math
import secrets
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

#: What a caller sends first: the listener's token, its own rank, and whether it is a partner.
HELLO = struct.Struct("<16sI?")
_LENGTH = struct.Struct("<Q")
_IDLE_SECONDS, _HELLO_SECONDS, _TIDY_SECONDS = 2.0, 60.0, 0.25
_CALLERS_AT_ONCE = 16
_UNACKNOWLEDGED, _NOT_YET_SENT = 0x5411, 0x894B  # Linux's SIOCOUTQ and SIOCOUTQNSD


class Listener(NamedTuple):
    host: str
    port: int
    token: bytes  # only the job's own ranks know it


class Loss(enum.Enum):
    ENDED = "a partner's socket was closed, and all its frames have been read"
    REFUSED = "a rank that was dialled no longer listens"


class Network(Protocol):
    """What `PeerConnections` needs of the sockets, so that a simulation can stand in for them."""

    #: Those that are still connected. Frames to and from a partner keep their order.
    partners: set[int]

    def send(self, peer: int, frame: bytes, keep: bool = True) -> None:
        """Never blocks. Unless `keep`, a socket that is dialled for this frame closes after it."""

    def poll(self, seconds: float) -> Sequence[tuple[int, bytes | Loss]]:
        """Move bytes, blocking for at most `seconds`, and return what came from which rank."""

    def is_sending(self, peer: int) -> bool:
        """Whether a frame for `peer` has yet to be handed to the kernel."""

    def is_flushed(self) -> bool:
        """Whether closing now would lose nothing that was sent."""

    def close(self) -> None:
        """Tells the peers nothing, so a forked child may call it on its copies."""


class _Channel:
    """One socket and its buffers. `peer` is None until a caller has said who it is."""

    def __init__(self, peer: int | None, expires: float = math.inf) -> None:
        self.peer, self.expires = peer, expires
        self.socket: socket.socket | None = None
        self.unread, self.unsent = bytearray(), bytearray()
        self.dialling = False


class SocketNetwork:
    """The `Network` of a real job. Not thread-safe."""

    def __init__(
        self,
        rank: int,
        server: socket.socket,
        listeners: Sequence[Listener],
        sockets: dict[int, socket.socket],
    ) -> None:
        self.partners = set(sockets)
        self._rank, self._server, self._listeners = rank, server, listeners
        self._poller = select.poll()  # unlike epoll, it shares no state with a forked child
        self._by_file: dict[int, _Channel] = {}
        self._to = {peer: _Channel(peer) for peer in sockets}
        self._events: list[tuple[int, bytes | Loss]] = []
        self._next_tidy = 0.0
        server.setblocking(False)
        self._poller.register(server, select.POLLIN)
        for peer, connection in sockets.items():
            self._attach(self._to[peer], connection)

    def send(self, peer: int, frame: bytes, keep: bool = True) -> None:
        if (channel := self._to.get(peer)) is None:
            channel = self._to[peer] = _Channel(peer, expires=0.0)
            channel.unsent += HELLO.pack(self._listeners[peer].token, self._rank, False)
            self._dial(channel)
        if keep and peer not in self.partners:
            channel.expires = time.monotonic() + _IDLE_SECONDS
        waiting = bool(channel.unsent)
        channel.unsent += _LENGTH.pack(len(frame)) + frame
        if not waiting:
            self._write(channel)
            if channel.unsent:
                self._watch(channel)

    def poll(self, seconds: float) -> list[tuple[int, bytes | Loss]]:
        for file, state in self._poller.poll(0 if self._events else seconds * 1e3):
            if (channel := self._by_file.get(file)) is None:
                self._accept()
            elif channel.dialling:
                assert channel.socket is not None
                self._dialled(
                    channel, channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                )
            else:
                if state & select.POLLOUT:
                    self._write(channel)
                    self._watch(channel)
                if state & ~select.POLLOUT:
                    self._read(channel)
        if (now := time.monotonic()) > self._next_tidy:
            self._tidy(now)
        events, self._events = self._events, []
        return events

    def is_sending(self, peer: int) -> bool:
        return peer in self._to and bool(self._to[peer].unsent)

    def is_flushed(self) -> bool:
        """A socket that is closed while data comes in is reset, which drops what is on its way."""
        channels = [each for each in self._to.values() if each.expires]
        return not any(each.unsent or _in_the_kernel(each.socket) for each in channels)

    def close(self) -> None:
        self._server.close()
        for channel in self._by_file.values():
            assert channel.socket is not None
            channel.socket.close()
        self._poller = select.poll()
        self._by_file, self._to, self.partners = {}, {}, set()

    def _attach(self, channel: _Channel, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel.socket, self._by_file[connection.fileno()] = connection, channel
        self._watch(channel)

    def _watch(self, channel: _Channel) -> None:
        assert channel.socket is not None
        self._poller.register(channel.socket, select.POLLIN | select.POLLOUT * bool(channel.unsent))

    def _detach(self, channel: _Channel) -> None:
        if channel.socket is not None:
            self._poller.unregister(channel.socket)
            del self._by_file[channel.socket.fileno()]
            channel.socket.close()
            channel.socket = None

    def _drop(self, channel: _Channel) -> None:
        self._detach(channel)
        if channel.peer is not None and self._to.get(channel.peer) is channel:
            del self._to[channel.peer]
            if channel.peer in self.partners:
                self.partners.remove(channel.peer)
                self._events.append((channel.peer, Loss.ENDED))

    def _dial(self, channel: _Channel) -> None:
        """If it fails for any reason but a refusal, `_tidy` tries again."""
        assert channel.peer is not None
        host, port, _ = self._listeners[channel.peer]
        channel.dialling = True
        try:
            connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
            self._attach(channel, connection)
            status = connection.connect_ex((host, port))
        except OSError:
            return self._detach(channel)
        if status not in (0, errno.EINPROGRESS):
            self._dialled(channel, status)

    def _dialled(self, channel: _Channel, status: int) -> None:
        if not status:
            channel.dialling = False
            self._write(channel)
            self._watch(channel)
        elif status == errno.ECONNREFUSED:
            assert channel.peer is not None
            self._drop(channel)
            self._events.append((channel.peer, Loss.REFUSED))
        else:
            self._detach(channel)

    def _accept(self) -> None:
        """A few at a time, or the callers that pile up while this rank holds the GIL, to see if it
        is alive, would use up its file descriptors."""
        with contextlib.suppress(OSError):  # no caller is left
            for _ in range(_CALLERS_AT_ONCE):
                caller = self._server.accept()[0]
                self._attach(_Channel(None, time.monotonic() + _HELLO_SECONDS), caller)

    def _write(self, channel: _Channel) -> None:
        assert channel.socket is not None
        try:
            del channel.unsent[: channel.socket.send(channel.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # reading reports the loss, after what the peer sent before it
            channel.unsent.clear()

    def _read(self, channel: _Channel) -> None:
        assert channel.socket is not None
        try:
            data = channel.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self._drop(channel)
        unread = channel.unread
        unread += data
        if channel.peer is None:
            if len(unread) < HELLO.size:
                return
            token, peer, _ = HELLO.unpack_from(unread)
            if not secrets.compare_digest(token, self._listeners[self._rank].token):
                return self._drop(channel)
            channel.peer, channel.expires = peer, math.inf  # it is the caller who hangs up
            del unread[: HELLO.size]
        while len(unread) >= _LENGTH.size:
            if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                break
            self._events.append((channel.peer, bytes(unread[_LENGTH.size : end])))
            del unread[:end]

    def _tidy(self, now: float) -> None:
        self._next_tidy = now + _TIDY_SECONDS
        for channel in {*self._by_file.values(), *self._to.values()}:
            if now > channel.expires and not channel.unsent:
                self._drop(channel)
            elif channel.socket is None and channel.expires:
                self._dial(channel)
            elif channel.socket is None:  # nobody needs this frame
                self._drop(channel)


def _in_the_kernel(connection: socket.socket | None) -> bool:
    """Whether bytes may not have arrived. Loopback loses none, so it need not acknowledge them."""
    if connection is not None:
        with contextlib.suppress(OSError):
            local = ipaddress.ip_address(connection.getpeername()[0]).is_loopback
            return any(
                fcntl.ioctl(connection, _NOT_YET_SENT if local else _UNACKNOWLEDGED, b"0000")
            )
    return False
