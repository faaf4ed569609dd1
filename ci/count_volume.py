"""Count, without running the ranks, what one aggregation sends and stores on a large job.

    python ci/count_volume.py [--ranks 64,256,1024] [--graphs rmat,uniform,grid]

Nodes are split evenly. The cover is the library's own, so these are the rows that it would send.
"""

import argparse

import numpy as np
from gnnscatter_apps.bench._synthetic import edges
from numpy.typing import NDArray

import gnnscatter as gs
from gnnscatter.graph._cover import travelling_sources


def count(src: NDArray, dst: NDArray, nodes: int, ranks: int) -> dict[str, int]:
    """Rows sent by all ranks in each scheme; peers and plan entries of the rank with the most."""
    owner = np.repeat(np.arange(ranks), gs.Partition.even(nodes, ranks).sizes)
    crossing = owner[src] != owner[dst]
    entries = np.bincount(owner[dst[~crossing]], minlength=ranks)
    src, dst = src[crossing], dst[crossing]
    sender, receiver = owner[src], owner[dst]
    sources, left = np.unique(src * ranks + receiver, return_inverse=True)
    right = np.unique(dst * ranks + sender, return_inverse=True)[1]
    pulled = travelling_sources(left, right, owner[sources // ranks] * ranks + sources % ranks)[
        left
    ]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", default="2,64,256,1024")
    parser.add_argument("--graphs", default="rmat,uniform,grid")
    parser.add_argument("--nodes", type=int, default=1 << 20)
    parser.add_argument("--degree", type=int, default=8)
    args = parser.parse_args()
    total = args.nodes * args.degree
    print(f"counted, not timed: {args.nodes:,} nodes, {total:,} edges")
    for kind in args.graphs.split(","):
        src, dst = edges(kind, args.nodes, total, range(total), 0).numpy()
        for ranks in map(int, args.ranks.split(",")):
            figures = count(src, dst, args.nodes, ranks).items()
            print(
                f"{kind}, {ranks} ranks:", "; ".join(f"{k} {v:,}" for k, v in figures), flush=True
            )


if __name__ == "__main__":
    main()
