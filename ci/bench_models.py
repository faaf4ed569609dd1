"""Unchanged models under gs.parallelize, beside the same model in one process with all the cores.

torchrun --nproc-per-node 2 ci/bench_models.py [--cases edges,mesh,sevennet,forces,pair] [--cells 5]

edges     a training step of two edge MLPs, written with x[source] and index_add
mesh      a training step of four MeshGraphNet blocks, which keep a state on each edge
sevennet  energy and forces of 8 x cells**3 silicon atoms by SevenNet-0 (`pip install sevenn`)
forces    a training step of that model on its forces
pair      its energy and forces of two atoms, where the cost of each call decides

Results are compared first. Memory is the extra peak of the process, or of all ranks together.
"""

import argparse
import copy
import ctypes
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from scipy.spatial import cKDTree
from torch import Tensor, nn

import gnnscatter as gs

Run = Callable[[], Any]


def mlp(inputs: int, width: int, *more: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), *more)


class Edges(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(mlp(2 * width + 4, width) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        source, target = edge_index
        for layer in self.layers:
            messages = layer(torch.cat([x[source], x[target], edge_attr], 1))
            x = torch.zeros_like(x).index_add_(0, target, messages) / 16
        return x


class Mesh(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = mlp(4, width, nn.LayerNorm(width))
        self.blocks = nn.ModuleList(
            nn.ModuleList(mlp(n * width, width, nn.LayerNorm(width)) for n in (3, 2))
            for _ in range(4)
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        (source, target), state = edge_index, self.encoder(edge_attr)
        for of_edges, of_nodes in self.blocks:
            state = state + of_edges(torch.cat([x[source], x[target], state], 1))
            x = x + of_nodes(torch.cat([x, torch.zeros_like(x).index_add_(0, target, state)], 1))
        return x


def gradients(model: nn.Module, loss: Tensor) -> Tensor:
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def training(kind: type, width: int, nodes: int, degree: int) -> list[Run]:
    points = torch.rand(nodes, 3).numpy()
    points = points[cKDTree(points).indices]  # near ones get close numbers
    sources = torch.from_numpy(cKDTree(points).query(points, degree + 1)[1][:, 1:]).flatten()
    edges = torch.stack([sources, torch.arange(nodes).repeat_interleave(degree)])
    x, attributes, plain = torch.randn(nodes, width), torch.randn(len(sources), 4), kind(width)
    graph, model = gs.DistGraph.from_global(edges, nodes), gs.parallelize(copy.deepcopy(plain))
    ours = gs.DistTensor.from_global(x, graph.partition), graph.edge_index
    ours += (gs.DistTensor.from_global(attributes, graph.edge_index.partition),)
    return [
        lambda net=net, given=given: gradients(net, net(*given).sin().mean())
        for net, given in ((model, ours), (plain, (x, edges, attributes)))
    ]


def sevennet(cells: int, trains: bool = False) -> list[Run]:
    from ase.build import bulk
    from ase.neighborlist import neighbor_list
    from sevenn.calculator import SevenNetCalculator

    atoms = bulk("Si", a=5.43, cubic=bool(cells)) * max(cells, 1)
    atoms.rattle(0.05, seed=0)
    calculators = [SevenNetCalculator("7net-0", device="cpu") for _ in range(2)]
    *ends, vectors = map(torch.tensor, neighbor_list("ijD", atoms, calculators[0].cutoff))
    graph = gs.DistGraph.from_global(edges := torch.stack(ends), len(atoms))
    plain = edges, vectors.float(), torch.tensor(atoms.numbers)
    ours = graph.edge_index, gs.DistTensor.from_global(plain[1], graph.edge_index.partition)
    ours += (gs.DistTensor.from_global(plain[2], graph.partition),)

    def step(model: nn.Module, edge_index: Tensor, vectors: Tensor, numbers: Tensor) -> Tensor:
        data = {"edge_index": edge_index, "edge_vec": vectors.clone(), "atomic_numbers": numbers}
        data |= {"num_atoms": torch.tensor(len(atoms)), "cell_volume": torch.tensor(1.0)}
        forces = model(data)["inferred_force"]
        if trains:
            return gradients(model, forces.square().mean())
        return forces.full() if isinstance(forces, gs.DistTensor) else forces

    model, alone = (calculator.model.train(trains) for calculator in calculators)
    gs.parallelize(model)
    return [lambda: step(model, *ours), lambda: step(alone, *plain)]


def peak_bytes(reset: bool = False) -> int:
    if reset:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measured(run: Run, calls: int) -> tuple[Any, float, int]:
    """Collective. A result, the median seconds of a call, and all ranks' extra peak."""
    before, times = peak_bytes(reset=True), []
    for _ in range(calls + 1):
        dist.barrier()
        began, result = time.perf_counter(), run()
        times.append(time.perf_counter() - began)
    dist.all_reduce(extra := torch.tensor(peak_bytes() - before))
    return result, statistics.median(times[-calls:]), int(extra)


def on_all_cores(run: Run) -> Run:
    def alone() -> Any:
        if dist.get_rank():
            return None
        torch.set_num_threads((threads := torch.get_num_threads()) * dist.get_world_size())
        result = run()
        torch.set_num_threads(threads)
        return result

    return alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default="edges,mesh,sevennet,forces,pair")
    parser.add_argument("--cells", type=int, default=5)
    parser.add_argument("--calls", type=int, default=3, help="that are timed, after a first one")
    parser.add_argument("--ours-alone", action="store_true", help="for what one process cannot fit")
    args, mesh = parser.parse_args(), gs.init(device="cpu")
    warnings.simplefilter("ignore")
    cases = {  # each at a size that only warms the compilers up, and at its own
        "edges": lambda small: training(Edges, 64, 1024 if small else 32768, 32),
        "mesh": lambda small: training(Mesh, 128, 2048 if small else 16384, 8),
        "sevennet": lambda small: sevennet(2 if small else args.cells),
        "forces": lambda small: sevennet(2 if small else args.cells, trains=True),
        "pair": lambda _: sevennet(0),
    }
    for name in args.cases.split(","):
        torch.manual_seed(0)
        for run in cases[name](True):
            run()
        (ours, plain), calls = cases[name](False), args.calls * (10 if name == "pair" else 1)
        got, seconds, extra = measured(ours, calls)
        line = f"{name:10}{seconds * 1e3:9.0f} ms {extra >> 20:6} MiB"
        if not args.ours_alone:
            want, theirs, their_extra = measured(on_all_cores(plain), calls)
            if mesh.rank == 0:
                torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-3 * want.abs().max())
            line += f"   one process {theirs * 1e3:7.0f} ms {their_extra >> 20:6} MiB"
            line += f"   {theirs / seconds:5.2f}x speed {their_extra / max(extra, 1):5.1f}x memory"
        if mesh.rank == 0:
            print(line, flush=True)
    gs.shutdown()


if __name__ == "__main__":
    main()
