"""Count, without running the ranks, what one aggregation sends and stores on a large job.

    python ci/count_volume.py [--ranks 64,256,1024] [--per-host 8] [--graphs rmat,uniform,grid]

Nodes are split evenly. The cover is the library's own, so these are the rows that it would send.
With several hosts, it also counts the rows that cross the network.
"""

import argparse

import numpy as np
from gnnscatter_apps.bench._synthetic import edges
from numpy.typing import NDArray

import gnnscatter as gs
from gnnscatter._engine import FEWEST_SAVED, WORTH_RELAYING
from gnnscatter.graph._cover import travelling_sources


def count(src: NDArray, dst: NDArray, nodes: int, ranks: int) -> dict[str, int]:
    """Rows sent by all ranks in each scheme; peers and plan entries of the rank with the most."""
    owner = np.repeat(np.arange(ranks), gs.Partition.even(nodes, ranks).sizes)
    crossing = owner[src] != owner[dst]
    entries = np.bincount(owner[dst[~crossing]], minlength=ranks)
    src, dst = src[crossing], dst[crossing]
    sender, receiver = owner[src], owner[dst]
    sources, left, right, pulled = _cover(src, dst, owner)
    # One edge for each row that travels. The side without the edges has one entry per row.
    rows = np.unique(np.where(pulled, left, len(sources) + right), return_index=True)[1]
    entries += np.bincount(np.where(pulled, receiver, sender), minlength=ranks)
    entries += np.bincount(np.where(pulled, sender, receiver)[rows], minlength=ranks)
    return {
        "per edge": len(src),
        "de-duplicated": len(sources),
        "gnnscatter": len(rows),
        "most peers": int(np.bincount(np.unique(sender * ranks + receiver) % ranks).max()),
        "most plan entries": int(entries.max()),
    }


def count_between_hosts(
    src: NDArray, dst: NDArray, nodes: int, ranks: int, per_host: int
) -> dict[str, int]:
    """Rows on the network if they go from rank to rank, and as the library plans them."""
    owner = np.repeat(np.arange(ranks), gs.Partition.even(nodes, ranks).sizes)
    host = owner // per_host
    crossing, figures = host[src] != host[dst], {}
    src, dst = src[crossing], dst[crossing]
    by_ranks, by_hosts = (_rows(src, dst, place) for place in (owner, host))
    for name, direct, relayed in zip(("gather", "aggregation"), by_ranks, by_hosts, strict=True):
        pays = direct > WORTH_RELAYING * relayed
        pays &= direct - relayed >= FEWEST_SAVED * -(-ranks // per_host)
        figures |= {f"{name} by ranks": direct, f"{name} as planned": relayed if pays else direct}
    return figures


def _rows(src: NDArray, dst: NDArray, place: NDArray) -> tuple[int, int]:
    """What a gather and an aggregation send along edges that all go from one place to another."""
    if not len(src):
        return 0, 0
    sources, left, right, pulled = _cover(src, dst, place)
    return len(sources), len(np.unique(left[pulled])) + len(np.unique(right[~pulled]))


def _cover(src: NDArray, dst: NDArray, place: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """The distinct sources; each edge's source and destination among those; if it is pulled."""
    places = int(place.max()) + 1
    sources, left = np.unique(src * places + place[dst], return_inverse=True)
    right = np.unique(dst * places + place[src], return_inverse=True)[1]
    pairs = place[sources // places] * places + sources % places
    return sources, left, right, travelling_sources(left, right, pairs)[left]


def show(title: str, figures: dict[str, int]) -> None:
    print(f"{title}:", "; ".join(f"{name} {n:,}" for name, n in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="2,64,256,1024")
    parser.add_argument("--per-host", type=int, default=8, help="ranks on each host")
    parser.add_argument("--graphs", default="rmat,uniform,grid")
    parser.add_argument("--nodes", type=int, default=1 << 20)
    parser.add_argument("--degree", type=int, default=8)
    args = parser.parse_args()
    total = args.nodes * args.degree
    print(f"counted, not timed: {args.nodes:,} nodes, {total:,} edges")
    for kind in args.graphs.split(","):
        src, dst = edges(kind, args.nodes, total, range(total), 0).numpy()
        for ranks in map(int, args.ranks.split(",")):
            show(f"{kind}, {ranks} ranks", count(src, dst, args.nodes, ranks))
            if ranks > args.per_host:
                figures = count_between_hosts(src, dst, args.nodes, ranks, args.per_host)
                show(f"  between hosts of {args.per_host}", figures)


if __name__ == "__main__":
    main()
