"""Which ranks of a group share a host, and so have faster links than the network."""

import contextlib
import itertools
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from ._schedule import split_by_host


def memory_id() -> str | None:
    """Not collective. Equal for ranks that see one /dev/shm; None if this one sees none."""
    with contextlib.suppress(OSError):
        boot, folder = Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/dev/shm")
        return f"{boot.strip()} {folder.st_dev} {folder.st_ino}"
    return None


def host_id() -> str:
    """Not collective. Equal for the ranks of one host."""
    return os.environ.get("GNNSCATTER_HOST") or memory_id() or socket.gethostname()


class Hosts:
    """All ranks are numbered within the group. No method is collective.

    Args:
        ids: each rank's `host_id`.

    Attributes:
        members: each host's ranks, which need not be consecutive.
        of: each rank's host.
        own: the ranks of this rank's host.
        is_far: for each rank, whether it is on another host than this one.
        has_two_levels: whether there are links both within a host and between hosts.
    """

    def __init__(self, ids: Sequence[object], rank: int) -> None:
        self.members = split_by_host(range(len(ids)), ids)
        numbers = {ids[ranks[0]]: host for host, ranks in enumerate(self.members)}
        self.of = [numbers[each] for each in ids]
        self.own = self.members[self.of[rank]]
        self.is_far = [host != self.of[rank] for host in self.of]
        self.has_two_levels = 1 < len(self.members) < len(ids)

    def far_total(self, counts: Sequence[int]) -> int:
        """The sum of those of the ranks' `counts` that belong to other hosts."""
        return sum(itertools.compress(counts, self.is_far))
