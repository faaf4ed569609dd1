"""What a file may make this process do. Each limit is checked before the work."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

MAX_NODES = 2**32
MAX_EDGES = 2**36
# A node costs memory even if no edge names it, so a short file must not imply billions of them.
FREE_NODES = 100_000_000
NODES_PER_EDGE = 16
# Real tables shrink to a tenth or so. Only one row repeated without end shrinks this much.
FREE_BYTES, MOST_EXPANSION = 1 << 24, 250
_CGROUPS = Path("/sys/fs/cgroup")


def node_limit(edges: int) -> int:
    """The most nodes that a file with so many edges, and no row per node, may have."""
    return min(max(FREE_NODES, NODES_PER_EDGE * edges), MAX_NODES)


def check_size(where: str, nodes: int, edges: int, rows_per_node: bool = False) -> None:
    """Refuse declared counts beyond the limits."""
    if not 0 <= edges <= MAX_EDGES:
        raise ValueError(
            f"{where}: the limit is 0 to {MAX_EDGES:,} edges, but {edges:,} are declared; "
            "correct the count, or give each rank's share to gs.DistGraph"
        )
    limit = MAX_NODES if rows_per_node else node_limit(edges)
    if not 0 <= nodes <= limit:
        raise ValueError(
            f"{where}: the limit for {edges:,} edges is 0 to {limit:,} nodes, but {nodes:,} are "
            "declared; correct the count, or number the nodes without gaps"
        )
    check_memory(where, f"{edges:,} edges", 16 * edges)


def check_sparse_ids(where: str, nodes: int | tuple[int, int], edges: int) -> None:
    """Before work for each node. Reading alone does none, and so has a higher limit."""
    count = nodes if isinstance(nodes, int) else max(nodes)
    if count > (limit := max(FREE_NODES // 10, NODES_PER_EDGE * edges)):
        raise ValueError(
            f"{where}: the limit for {edges:,} edges is {limit:,} nodes, but the ids imply "
            f"{count:,}; pass --relabel to number them without gaps, or confirm with --num-nodes"
        )


def check_expansion(where: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_BYTES, MOST_EXPANSION * packed):
        raise ValueError(
            f"{where}: the limit is {MOST_EXPANSION} times a compressed file's size, but "
            f"{packed:,} bytes give {unpacked:,}; if the file is sound, unpack it first"
        )


def check_memory(where: str, what: str, size: int, fix: str | None = None) -> None:
    """Refuse to take `size` more bytes than this process may."""
    if size > (memory := usable_memory()):
        fix = fix or "correct the size, or let `gnnscatter partition` split an edge list on disk"
        raise ValueError(
            f"{where}: the limit is this process's {memory / 2**30:,.2f} GiB of free memory, but "
            f"{what} would take {size / 2**30:,.2f} GiB; {fix}"
        )


def usable_memory() -> int:
    """The least of what the machine, this process's cgroups and its rlimits have left."""
    page = os.sysconf("SC_PAGE_SIZE")
    left = [os.sysconf("SC_PHYS_PAGES") * page]
    with contextlib.suppress(OSError):  # only Linux has the rest
        mapped, resident, *_, data, _ = (
            int(n) * page for n in Path("/proc/self/statm").read_text().split()
        )
        for kind, used in (resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left.append(limit - used)
        left += [limit - resident for limit in _cgroup_limits()]
    return max(min(left), 0)


def _cgroup_limits() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (
            (_CGROUPS / "memory", "memory.limit_in_bytes")
            if controllers
            else (_CGROUPS, "memory.max")
        )
        own = Path(group.lstrip("/"))
        for file in (root / folder / name for folder in (own, *own.parents)):
            if file.is_file() and (text := file.read_text().strip()).isdecimal():
                yield int(text)
