"""Finding the other ranks of a job, and opening a socket between every two."""

import contextlib
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import RankFailure
from ._connections import name_ranks

_LOOPBACK = "127.0.0.1"


class _Listener(NamedTuple):
    address: str
    port: int
    token: bytes  # only the job's own ranks know it


def unused_store(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Collective. A part of `store` that holds nothing from an earlier job.

    torchrun keeps its store over restarts, and each host counts those differently. So rank 0 names
    the job, in answer to a greeting that each rank makes up anew.
    """
    store, name = dist.PrefixStore("gnnscatter", store), secrets.token_hex(8)
    deadline = time.monotonic() + timeout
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
        if missing and time.monotonic() > deadline:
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
    values = [None] * process_group.size()
    dist.all_gather_object(values, value, group=process_group)
    return values


def network() -> tuple[str, int]:
    """Equal for ranks that share a loopback interface."""
    namespace = "/proc/self/ns/net"
    return socket.gethostname(), os.stat(namespace).st_ino if os.path.exists(namespace) else 0


def _own_address() -> str:
    """This host's address on its route to the job's master."""
    master = os.environ.get("MASTER_ADDR", socket.gethostname())
    family, kind, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # chooses a route and sends nothing
        return probe.getsockname()[0]


def connect(
    process_group: dist.ProcessGroup, networks: Sequence[object], timeout: float
) -> dict[int, socket.socket]:
    """Collective. Each rank dials the ranks below it and accepts those above."""
    rank, size = process_group.rank(), process_group.size()
    if size == 1:
        return {}
    one_host = len(set(networks)) == 1
    address = _LOOPBACK if one_host else _own_address()
    # A master whose own name resolves to loopback must still be reachable from other hosts.
    everywhere = not one_host and ipaddress.ip_address(address).is_loopback
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sockets: dict[int, socket.socket] = {}
    deadline = time.monotonic() + timeout
    bound = ("" if everywhere else address, 0)
    with socket.create_server(bound, family=family, backlog=size) as server:
        mine = _Listener(address, server.getsockname()[1], secrets.token_bytes(16))
        try:
            for peer, listener in enumerate(gather_objects(mine, process_group)[:rank]):
                host = listener.address
                if networks[peer] != networks[rank] and ipaddress.ip_address(host).is_loopback:
                    host = os.environ.get("MASTER_ADDR", host)
                sockets[peer] = socket.create_connection((host, listener.port), timeout)
                sockets[peer].sendall(listener.token + rank.to_bytes(4))
            while len(sockets) < size - 1:
                server.settimeout(max(deadline - time.monotonic(), 1e-3))
                caller, hello = server.accept()[0], b""
                caller.settimeout(min(timeout, 10))
                with contextlib.suppress(OSError):
                    hello = caller.recv(20, socket.MSG_WAITALL)
                if secrets.compare_digest(hello[:16], mine.token):
                    sockets[int.from_bytes(hello[16:])] = caller
                else:
                    caller.close()
        except OSError as error:
            missing = sorted(set(range(size)) - {rank, *sockets})
            for connection in sockets.values():
                connection.close()
            raise RankFailure(
                f"rank {rank} at {address} could not connect with ranks {missing}: {error}. "
                "Ranks must reach each other on the network that leads to MASTER_ADDR."
            ) from error
    return sockets
