"""Finding the other ranks of a job, and opening a socket between each and its partners."""

import contextlib
import ipaddress
import os
import resource
import secrets
import selectors
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ..errors import RankFailure
from ._clock import RunningClock
from ._news import name_ranks
from ._sockets import HELLO, Listener, SocketNetwork
from ._transfers import MAIL_DISTANCE

_LOOPBACK = "127.0.0.1"
_SPARE_DESCRIPTORS = 40


def unused_store(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Collective. A part of `store` that holds nothing from an earlier job.

    torchrun keeps its store over restarts, and each host counts those differently. So rank 0 names
    the job, in answer to a greeting that each rank makes up anew.
    """
    store, name = dist.PrefixStore("gnnscatter", store), secrets.token_hex(8)
    clock = RunningClock()
    deadline = clock() + timeout
    missing = {0} if rank else set(range(1, size))
    store.set(f"greeting/{rank}", name)
    while missing:
        if rank and store.check([f"answer/{name}"]):
            name, missing = store.get(f"answer/{name}").decode(), set()
            store.set(f"joined/{name}/{rank}", "")
        elif not rank:
            missing = {peer for peer in missing if not store.check([f"joined/{name}/{peer}"])}
            for key in (f"greeting/{peer}" for peer in missing):
                if store.check([key]):
                    store.set(f"answer/{store.get(key).decode()}", name)
        if missing and clock() > deadline:
            raise RankFailure(
                f"{name_ranks(missing)} did not arrive at gs.init within {timeout:g} s; "
                "if one is only slow, raise gs.init(timeout=...)"
            )
        time.sleep(0.01 if missing else 0)
    return dist.PrefixStore(name, store)


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """Round torch's calls in `gs.init`, which come before our own connections exist."""
    try:
        yield
    except RankFailure:
        raise
    except RuntimeError as error:
        raise RankFailure(
            f"a rank died or could not be reached in gs.init: {error}. On several hosts, name the "
            "network interface in GLOO_SOCKET_IFNAME."
        ) from error


@joining()
def gather_objects(value: Any, process_group: dist.ProcessGroup) -> list[Any]:
    """Collective. Every rank's `value`, for use before our own connections exist."""
    values = [None] * process_group.size()
    dist.all_gather_object(values, value, group=process_group)
    return values


def network() -> tuple[str, int]:
    """Equal for ranks that share a loopback interface."""
    namespace = "/proc/self/ns/net"
    return socket.gethostname(), os.stat(namespace).st_ino if os.path.exists(namespace) else 0


def _own_address(master: str) -> str:
    """This host's address on its route to the job's master."""
    family, kind, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # chooses a route and sends nothing
        return probe.getsockname()[0]


def connect(
    process_group: dist.ProcessGroup,
    networks: Sequence[object],
    partners: Collection[int],
    timeout: float,
    master: str | None = None,
) -> SocketNetwork:
    """Collective. Each rank dials its partners below it, and accepts those above.

    Between hosts, they use the network that leads to `master`.
    """
    rank, one_host = process_group.rank(), len(set(networks)) == 1
    address = _LOOPBACK if one_host else _own_address(master or socket.gethostname())
    # A master whose own name resolves to loopback must still be reachable from other hosts.
    everywhere = not one_host and ipaddress.ip_address(address).is_loopback
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sockets: dict[int, socket.socket] = {}
    bound = ("" if everywhere else address, 0)
    with contextlib.ExitStack() as cleanup:
        server = socket.create_server(bound, family=family, backlog=socket.SOMAXCONN)
        cleanup.enter_context(server)
        mine = Listener(address, server.getsockname()[1], secrets.token_bytes(16))
        listeners = gather_objects(mine, process_group)
        for peer, (host, port, token) in enumerate(listeners):
            if networks[peer] != networks[rank] and ipaddress.ip_address(host).is_loopback:
                listeners[peer] = Listener(master or host, port, token)
        try:
            for peer in sorted(peer for peer in partners if peer < rank):
                host, port, token = listeners[peer]
                sockets[peer] = cleanup.enter_context(
                    socket.create_connection((host, port), timeout)
                )
                sockets[peer].sendall(HELLO.pack(token, rank, True))
            callers = _calling_partners(server, mine.token, len(partners) - len(sockets), timeout)
            for partner, caller in callers:
                sockets[partner] = cleanup.enter_context(caller)
        except OSError as error:
            raise RankFailure(
                f"rank {rank} at {address} could not connect with ranks "
                f"{sorted(set(partners) - sockets.keys())}: {error}. "
                "Ranks must reach each other on the network that leads to MASTER_ADDR."
            ) from error
        cleanup.pop_all()
    return SocketNetwork(rank, server, listeners, sockets)


def _calling_partners(
    server: socket.socket, token: bytes, count: int, timeout: float
) -> Iterator[tuple[int, socket.socket]]:
    """Their ranks and sockets. A stranger that connects and says nothing delays none of them."""
    clock, hellos = RunningClock(), dict[socket.socket, bytes]()
    deadline = clock() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        while count:
            if clock() > deadline:
                raise TimeoutError("timed out")
            for ready, _ in selector.select(0.1):
                caller: Any = ready.fileobj
                if caller is server:
                    hellos[caller := server.accept()[0]] = b""
                    selector.register(caller, selectors.EVENT_READ)
                    continue
                more = b""
                with contextlib.suppress(OSError):
                    more = caller.recv(HELLO.size - len(hellos[caller]))
                hellos[caller] += more
                if more and len(hellos[caller]) < HELLO.size:
                    continue
                selector.unregister(caller)
                theirs, rank, is_partner = HELLO.unpack(hellos.pop(caller).ljust(HELLO.size, b"\0"))
                # A rank that is no partner only looks whether this one is alive.
                if more and is_partner and secrets.compare_digest(theirs, token):
                    count -= 1
                    yield rank, caller
                else:
                    caller.close()
    for stranger in hellos:
        stranger.close()


def reserve_descriptors(ranks: int) -> None:
    """Not collective. Let this process open enough files for a job, or say how many it needs.

    gloo may end the process when it runs out, so this comes first.
    """
    in_use = len(os.listdir("/dev/fd"))
    # Five process groups, of which three reach every rank; our own sockets, and the heap.
    needed = in_use + _SPARE_DESCRIPTORS + 4 * ranks
    needed += 2 * min(ranks, 3 * 2 * MAIL_DISTANCE)  # small parts, both ways along each axis
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if resource.RLIM_INFINITY != hard < needed:
        raise OSError(
            f"each process of a job of {ranks} ranks needs up to {needed} file descriptors, but "
            f"the limit is {hard}; raise it with `ulimit -n {needed}`, or more"
        )
    if resource.RLIM_INFINITY != soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
