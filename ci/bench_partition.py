"""Time and memory of `gnnscatter partition`, for an input and for a tenth of it, in one run.

python ci/bench_partition.py [--edges 30000000] [--cases numbers,relabel,table,streaming,metis-file]

The edges are uniformly random, with 10 for each node. Times leave out the start of Python, and
memory is the peak above that of a process that has imported everything.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas  # noqa: F401

import gnnscatter as gs


def inputs(case: str, edges: int, folder: Path) -> tuple[Path, str, dict[str, Any]]:
    duckdb.sql("SET enable_progress_bar = false")
    nodes, path = edges // 10, folder / "edges.csv"
    spelled = {"relabel": "({}) * 1000003", "table": "'user' || ({})"}.get(case, "{}")
    src, dst = (spelled.format(f"hash(range, {end}) % {nodes}") for end in (1, 2))
    if case == "metis-file":  # each node is joined to five offsets, both ways
        steps = np.random.default_rng(0).integers(1, nodes, 5)
        with (path := folder / "g.graph").open("w") as file:
            file.write(f"{nodes} {5 * nodes}\n")
            np.savetxt(file, (np.arange(nodes)[:, None] + np.r_[steps, -steps]) % nodes + 1, "%d")
        return path, "balanced", {}
    duckdb.sql(f"COPY (SELECT {src} AS src, {dst} AS dst FROM range({edges})) TO '{path}'")
    options: dict[str, Any] = {"relabel": case == "relabel"}
    if case == "table":
        options["node_data"] = table = folder / "nodes.parquet"
        features = ", ".join(f"random()::FLOAT AS f{n}" for n in range(16))
        rows = f"SELECT {spelled.format('range')} AS id, range % 7 AS label, {features}"
        duckdb.sql(f"COPY ({rows} FROM range({nodes})) TO '{table}'")
    return path, "streaming" if case == "streaming" else "balanced", options


def measured(path: Path, partitioner: str, options: dict[str, Any]) -> tuple[float, float]:
    idle, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    gs.io.partition_file(path, path.with_name("shards"), 8, partitioner, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - began, (peak - idle) / 1024


def apart(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=30_000_000)
    parser.add_argument("--cases", default="numbers,relabel,table,streaming,metis-file")
    args = parser.parse_args()
    for case in args.cases.split(","):
        figures = []
        for edges in args.edges // 10, args.edges:
            with tempfile.TemporaryDirectory() as folder:
                figures.append(apart(measured, *apart(inputs, case, edges, Path(folder))))
        (tenth, _), (seconds, memory) = figures
        print(
            f"{case:<11}{seconds:5.1f} s, {seconds / tenth:4.1f} x a tenth; {memory:5.0f} MiB",
            flush=True,
        )
