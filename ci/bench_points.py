"""Times `DistGraph.from_points` against SciPy's own build and query in one process, in one run.

python ci/bench_points.py [--points 1000000] [--ranks 2]
"""

import argparse
import math
import time
from typing import Any

import torch
from scipy.spatial import cKDTree

import gnnscatter as gs

NEIGHBOURS = 16


def timed(mesh: gs.Mesh, points: int) -> dict[str, tuple[float, float]]:
    pos = torch.rand(points, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    share = pos.tensor_split(mesh.size)[mesh.rank]
    radius = (3 * NEIGHBOURS / (4 * math.pi * points)) ** (1 / 3)
    cases: dict[str, tuple[dict[str, Any], Any]] = {
        "k": ({"k": NEIGHBOURS}, lambda tree: tree.query(tree.data, NEIGHBOURS + 1)),
        "radius": (
            {"radius": radius},
            lambda tree: tree.query_pairs(radius, output_type="ndarray"),
        ),
    }
    for name, (options, query) in list(cases.items()):
        cases[f"{name}, periodic"] = options | {"cell": torch.eye(3)}, query
    gs.DistGraph.from_points(share[:50_000], k=NEIGHBOURS)  # compiles the kernels
    times = {}
    for name, (options, query) in cases.items():
        start = time.perf_counter()
        if mesh.rank == 0:
            query(cKDTree(pos.numpy(), boxsize=1 if "cell" in options else None))
        gs.comm.barrier()
        middle = time.perf_counter()
        gs.DistGraph.from_points(share, **options)
        gs.comm.barrier()
        times[name] = time.perf_counter() - middle, middle - start
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    for name, (ours, theirs) in gs.spawn(timed, args.ranks, args.points, device="cpu")[0].items():
        print(f"{name:<18}{ours:6.2f} s, {ours / theirs:.2f} times SciPy's {theirs:.2f} s")
