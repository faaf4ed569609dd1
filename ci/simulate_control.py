"""How the check of a call, and the news of a failure, grow with the number of ranks.

    python ci/simulate_control.py --ranks 4,32,1000,1024

Every rank is a thread that runs the library's own `Group` and `PeerConnections`. Only the sockets
and the clock are made up: a frame takes one tick, and one thread runs at a time, so runs repeat.
"""

import argparse
import math
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gnnscatter import CollectiveMismatch, RankFailure
from gnnscatter._control import NAP_SECONDS, Grid, Group, Loss, PeerConnections, header

TICK_SECONDS = 1e-3
TIMEOUT = 1.0


class FakeNetwork:
    """One rank's end of the made-up sockets."""

    def __init__(self, job: "Job", rank: int, partners: set[int]) -> None:
        self.job, self.rank, self.partners = job, rank, partners
        self.inbox: list[tuple[int, bytes | Loss]] = []
        self.frames = self.bytes = 0
        self.wakes_at, self.closed = 0.0, False
        self.turn = threading.Semaphore(0)

    def send(self, peer: int, frame: bytes, keep: bool = True) -> None:
        self.frames, self.bytes = self.frames + 1, self.bytes + len(frame)
        if not self.job.networks[peer].closed:
            self.job.in_flight.append((peer, self.rank, frame))
        elif peer not in self.partners:
            self.job.in_flight.append((self.rank, peer, Loss.REFUSED))

    def poll(self, seconds: float) -> list[tuple[int, bytes | Loss]]:
        if seconds and not self.inbox:
            self.wakes_at = self.job.now + seconds
            self.job.idle.release()
            self.turn.acquire()
        events, self.inbox = self.inbox, []
        self.partners -= {peer for peer, event in events if event is Loss.ENDED}
        return events

    def is_sending(self, peer: int) -> bool:
        return False

    def is_flushed(self) -> bool:
        return True

    def close(self) -> None:
        self.job.in_flight += [(peer, self.rank, Loss.ENDED) for peer in self.partners]
        self.closed, self.partners = True, set()


class Outcome(NamedTuple):
    result: Any  # or the error
    ticks: int
    frames: int  # sent until then, as is the next
    bytes: int


class Job:
    """`size` ranks, each on a host of its own."""

    def __init__(self, size: int, columns: int | None = None, timeout: float = TIMEOUT) -> None:
        self.now, self.idle = 0.0, threading.Semaphore(0)
        self.in_flight: list[tuple[int, int, bytes | Loss]] = []
        self.grids = [Grid(rank, size, columns or size) for rank in range(size)]
        self.networks = [
            FakeNetwork(self, rank, grid.partners([None] * size))
            for rank, grid in enumerate(self.grids)
        ]
        self.most_partners = max(len(network.partners) for network in self.networks)
        self.timeout = timeout

    def run(self, program: Callable[[Group], Any], axis: str = "graph") -> dict[int, Outcome]:
        """Run `program` on every rank. A rank that returns None is frozen from then on.

        Any other goes on passing notices on, as the relay thread of a rank that computes does.
        """
        size, outcomes, over = len(self.networks), dict[int, Outcome](), set[int]()

        def live(network: FakeNetwork) -> None:
            network.turn.acquire()
            rank, cpu = network.rank, torch.device("cpu")
            connections = PeerConnections(rank, size, network, self.timeout, lambda: self.now)
            try:
                result = program(Group(axis, None, connections, cpu, self.grids[rank]))
            except Exception as error:
                result = error
            ticks = round(self.now / TICK_SECONDS)
            outcomes[rank] = Outcome(result, ticks, network.frames, network.bytes)
            while result is not None and not network.closed and len(outcomes) < size:
                connections.poll(NAP_SECONDS)
            over.add(rank)
            self.idle.release()

        for network in self.networks:
            threading.Thread(target=live, args=(network,), daemon=True).start()
        while True:
            for network in self.networks:
                if network.rank not in over and (network.inbox or network.wakes_at <= self.now):
                    network.turn.release()
                    self.idle.acquire()
            if len(over) == size:
                return outcomes
            naps = (network.wakes_at for network in self.networks if network.rank not in over)
            self.now = self.now + TICK_SECONDS if self.in_flight else min(naps)
            for receiver, sender, event in self.in_flight:
                self.networks[receiver].inbox.append((sender, event))
            self.in_flight = []


class Figures(NamedTuple):
    """Each is that of the rank for which it is largest."""

    ranks: int
    connections: int
    check_hops: int
    check_messages: int
    check_bytes: int
    mismatch_hops: int
    death_hops: int
    death_messages: int
    stall_messages: int


def simulate(size: int) -> Figures:
    """Raises unless every survivor names the rank at fault, and no other."""
    call, victim = header("barrier"), size // 3

    def survivors(job: Job, program: Callable[[Group], Any], kind: type, words: str) -> Outcome:
        outcomes = [each for rank, each in job.run(program).items() if rank != victim]
        for outcome in outcomes:
            assert isinstance(outcome.result, kind), outcome
            assert re.search(words, str(outcome.result)), outcome
        return Outcome(None, *map(max, list(zip(*outcomes, strict=True))[1:]))

    def differs(group: Group) -> int:
        return group.check_collective(header("other") if group.rank == victim else call)

    def dies(group: Group) -> None:
        if group.rank == victim:
            return group.connections.close()
        while True:  # computing: nobody waits for the dead rank
            group.connections.poll(NAP_SECONDS)
            group.connections.check("barrier")

    def stalls(group: Group) -> int | None:
        return None if group.rank == victim else group.check_collective(call)

    job = Job(size)
    _, *check = zip(*job.run(lambda group: group.check_collective(call)).values(), strict=True)
    mismatch = survivors(Job(size), differs, CollectiveMismatch, f"\n  rank {victim}: other")
    death = survivors(Job(size), dies, RankFailure, f"^rank {victim} died")
    stall = survivors(Job(size), stalls, RankFailure, f"^rank {victim} did not arrive at barrier")
    return Figures(
        size, job.most_partners, *map(max, check), mismatch.ticks, *death[1:3], stall.frames
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="4,16,32,100,256,1000,1024", help="each at least 3")
    print("  ".join(("log2", *Figures._fields)))
    for size in map(int, parser.parse_args().ranks.split(",")):
        cells = (f"{n:{len(name)}}" for name, n in simulate(size)._asdict().items())
        print("  ".join((f"{math.log2(size):4.1f}", *cells)), flush=True)


if __name__ == "__main__":
    main()
