"""How near the CPU's sum over edges comes to its limit, on a graph whose rows fit the last cache.

torchrun --nproc-per-node 2 ci/bench_cache.py GRAPH [--width 64]

Each rank sums the edges into its nodes from each rank's nodes, as an aggregation does, but nothing
is sent. For a limit, the same edges read from so few rows that these stay in one of the core's
own caches. No order of the edges can do better than that.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array

import gnnscatter as gs
from gnnscatter._kernels import Csr, Like, Sparse, kernels_for

FIRST_CACHE, SECOND_CACHE = 1 << 14, 1 << 18  # bytes of rows; half of each cache on Zen 3


def by_shared_sources(matrix: csr_array) -> csr_array:
    """The rows in an order in which neighbours share many columns, by a few steps of diffusion."""
    forth, back = (diags_array(1 / np.maximum(m.sum(1), 1)) @ m for m in (matrix, matrix.T))
    signal = np.random.default_rng(0).normal(size=(matrix.shape[0], 6))
    for _ in range(3):
        signal = forth @ (back @ signal)
        signal = np.linalg.qr(signal - signal.mean(0))[0]
    return matrix[np.argsort((signal > 0) @ (1 << np.arange(6)), kind="stable")]


def summing(blocks: list[csr_array], width: int, rows_read: int = 2**31 - 1) -> Callable[[], None]:
    y, launches = torch.zeros(blocks[0].shape[0], width), []
    for block in blocks:
        x = torch.randn(block.shape[1], width)
        csr = Csr(torch.tensor(block.indptr).long(), torch.tensor(block.indices % rows_read).int())
        likes = (Like(tuple(t.shape), t.dtype) for t in (y, x))
        matrix = Sparse(csr, torch.rand(block.nnz))
        launches.append((kernels_for(x.device).prepare_reduce(next(likes), [matrix], *likes), x))

    def run() -> None:
        for number, (launch, x) in enumerate(launches):
            launch(y, x, None, y if number else None)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph")
    parser.add_argument("--width", type=int, default=64)
    args, mesh = parser.parse_args(), gs.init(device="cpu")
    data = gs.read_graph(args.graph)
    nodes, (source, target) = data.num_nodes, data.edge_index.numpy()
    matrix = csr_array((np.ones(len(source)), (target, source)), (nodes, nodes))
    ends = gs.Partition.even(nodes, mesh.size).offsets
    spans = [slice(ends[rank], ends[rank + 1]) for rank in range(mesh.size)]
    blocks, row_bytes = [matrix[spans[mesh.rank], span] for span in spans], 4 * args.width
    cases = {
        "as it is": summing(blocks, args.width),
        "reordered": summing(list(map(by_shared_sources, blocks)), args.width),
        "all from L2": summing(blocks, args.width, SECOND_CACHE // row_bytes),
        "all from L1": summing(blocks, args.width, FIRST_CACHE // row_bytes),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(200):
        for name, run in cases.items():
            run()  # so that the caches hold what they do in a loop of steps
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    for name, spent in times.items() if mesh.rank == 0 else ():
        ratio = statistics.median(np.divide(times["as it is"], spent))
        print(f"{name:<14}{statistics.median(spent) * 1e3:6.2f} ms  {ratio:.2f}x")
    gs.shutdown()


if __name__ == "__main__":
    main()
