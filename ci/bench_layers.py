"""Time and memory of SAGEConv and GATConv, as ratios against PyG's on the same cores.

    python ci/bench_layers.py [--graph FILE] [--check]

A step is one layer's forward and backward, with a gradient for its input. Both libraries run in
one process with all of its threads, taking turns. Memory is how far the peak resident size rises
over two steps, in a fresh process that already holds the graph and the input. That needs Linux.
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch_geometric

import gnnscatter as gs

SPEED_TARGET, MEMORY_TARGET = 2.0, 1 / 3
M_MMAP_THRESHOLD = -3
LAYERS = {
    "SAGEConv(128, 128)": ("SAGEConv", (128, 128), {}),
    "SAGEConv(64, 256)": ("SAGEConv", (64, 256), {}),
    "SAGEConv(64, 64, max)": ("SAGEConv", (64, 64), {"aggr": "max"}),
    "GATConv(64, 8, heads=8)": ("GATConv", (64, 8), {"heads": 8}),
    "GATConv(128, 32, heads=4)": ("GATConv", (128, 32), {"heads": 4}),
    "GATConv(64, 16)": ("GATConv", (64, 16), {}),
}
Step = Callable[[], list[torch.Tensor]]


def make_steps(label: str, edge_index: torch.Tensor, nodes: int) -> dict[str, Step]:
    name, sizes, options = LAYERS[label]
    theirs = getattr(torch_geometric.nn, name)(*sizes, **options)
    ours = getattr(gs.nn, name)(*sizes, **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(nodes, sizes[0], requires_grad=True)
    probe = torch.randn(nodes, sizes[1] * options.get("heads", 1))

    def step_of(layer: torch.nn.Module, graph: object) -> Step:
        def step() -> list[torch.Tensor]:
            y = layer(x, graph)
            return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], probe)][:2]

        return step

    return {
        "pyg": step_of(theirs, edge_index),
        "gnnscatter": step_of(ours, gs.DistGraph(edge_index, nodes)),
    }


def load_graph(args: argparse.Namespace) -> tuple[torch.Tensor, int]:
    if args.graph:
        data = gs.read_graph(args.graph)
        return data.edge_index, data.num_nodes
    return torch.randint(args.nodes, (2, args.nodes * args.degree)), args.nodes


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_mib(label: str, library: str, args: argparse.Namespace) -> float:
    """What the layer keeps with the graph counts, and so does building that in the first step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)  # so that freed tensors leave, as huge ones do
    gs.init(device="cpu")
    torch.manual_seed(0)
    make_steps(label, torch.randint(500, (2, 10_000)), 500)[library]()  # load the kernels
    step = make_steps(label, *load_graph(args))[library]
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mib("VmRSS")
    for _ in range(2):
        step()
    return status_mib("VmHWM") - before


def median_seconds(steps: dict[str, Step], repeats: int) -> list[float]:
    for theirs, ours in zip(*(step() for step in steps.values()), strict=True):
        if not (ours - theirs).norm() <= 1e-3 * theirs.norm():
            sys.exit("gnnscatter's results differ from PyG's")
    times: dict[str, list[float]] = {library: [] for library in steps}
    for _ in range(repeats):
        for library, step in steps.items():
            began = time.perf_counter()
            step()
            times[library].append(time.perf_counter() - began)
    return [statistics.median(each) for each in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graph", help="a graph file; default: uniformly random edges")
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--degree", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="run the layers whose name contains this")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    fresh = multiprocessing.get_context("forkserver")
    fresh.set_forkserver_preload(["gnnscatter._kernels.cpu", "torch_geometric"])
    gs.init(device="cpu")
    torch.manual_seed(0)
    edge_index, nodes = load_graph(args)
    print(f"{nodes:,} nodes, {edge_index.shape[1]:,} edges, {torch.get_num_threads()} threads")
    print(f"{'':27}{'PyG ms':>8}{'ours':>7}{'speed':>8}{'PyG MiB':>10}{'ours':>7}{'memory':>8}")
    missed = []
    for label in (label for label in LAYERS if args.only in label):
        steps = make_steps(label, edge_index, nodes)
        slow, fast = median_seconds(steps, args.repeats)
        with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
            large, small = (pool.submit(peak_mib, label, each, args).result() for each in steps)
        print(
            f"{label:27}{slow * 1e3:8.0f}{fast * 1e3:7.0f}{slow / fast:7.1f}x"
            f"{large:10.0f}{small:7.0f}{small / large:8.2f}",
            flush=True,
        )
        if slow / fast < SPEED_TARGET or small / large > MEMORY_TARGET:
            missed.append(label)
    if args.check and missed:
        sys.exit(f"under {SPEED_TARGET:g}x PyG's speed or over a third of its memory: {missed}")


if __name__ == "__main__":
    main()
