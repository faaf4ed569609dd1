"""Mixed operations with random delays and changing sizes, on more ranks than cores.

Every result is compared bit for bit with plain torch: rows hold small integers, so sums are exact.
All ranks draw all ranks' data from one seed. Memory and file descriptors must stay flat.
"""

import argparse
import contextlib
import gc
import itertools
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import gnnscatter as gs

_ROWS = [(torch.float32, 16), (torch.float64, 1), (torch.float32, 45), (torch.bfloat16, 16)]
_MOST_ROWS = [400, 3, 40, 12, 150]
_OPERATIONS_PER_SCENE = 40
_SLACK_MIB = 8.0


class Usage(NamedTuple):
    mebibytes: float
    descriptors: int


class Scene:
    """A partition, an index and a graph, which serve some operations and are then dropped."""

    def __init__(self, mesh: gs.Mesh, number: int, seed: int) -> None:
        self.mesh, self.dice = mesh, random.Random(f"{seed} {number}")
        self.own_dice = random.Random(f"{seed} {number} {mesh.rank}")
        self.generator = torch.Generator().manual_seed(self.dice.getrandbits(63))
        self.dtype, self.width = _ROWS[number % len(_ROWS)]
        most = _MOST_ROWS[number % len(_MOST_ROWS)]
        self.rows, self.entries = self.split(most), self.split(3 * most)
        self.index = self.draw(0, self.rows.total, self.entries.total)
        self.own_index = self.index.split(self.entries.sizes)[mesh.graph_rank]
        self.plan = gs.Plan(self.own_index, self.rows)
        self.edges = self.draw(0, self.rows.total, 2, self.entries.total)
        self.graph = gs.DistGraph.from_global(self.edges, self.rows.total, partitioner=self.rows)

    def split(self, most: int) -> gs.Partition:
        sizes = [self.dice.randint(0, most) for _ in range(self.mesh.graph_size)]
        sizes[self.dice.randrange(len(sizes))] += 1
        return gs.Partition(sizes)

    def draw(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def mine(self, whole: Tensor, partition: gs.Partition) -> Tensor:
        return self.cast(whole.split(partition.sizes)[self.mesh.graph_rank])

    def cast(self, whole: Tensor) -> Tensor:
        return whole.to(self.mesh.device, self.dtype)

    def operate(self, kind: str) -> tuple[object, object]:
        """What the operation gives, and what it should."""
        rows, entries, index, plan = self.rows, self.entries, self.index, self.plan
        rank, size = self.mesh.graph_rank, self.mesh.graph_size
        x, src = (self.draw(-4, 5, side.total, self.width) for side in (rows, entries))
        own_x, own_src, zeros = self.mine(x, rows), self.mine(src, entries), torch.zeros_like(x)
        match kind:
            case "gather":
                return gs.dist_gather(own_x, plan), self.mine(x[index], entries)
            case "unplanned gather":
                return gs.dist_gather(own_x, self.own_index), self.mine(x[index], entries)
            case "sum" | "amax":
                where = index[:, None].expand_as(src)
                want = zeros.scatter_reduce(0, where, src, kind, include_self=False)
                got = gs.dist_scatter(own_src, plan, reduce=kind.removeprefix("a"))
                return got, self.mine(want, rows)
            case "aggregate and backward":
                y = gs.dist_aggregate(own_x.requires_grad_(), self.graph)
                y.backward(own_x.detach())
                want = [zeros.index_add(0, b, x[a]) for a, b in (self.edges, self.edges.flip(0))]
                return [y, own_x.grad], [self.mine(each, rows) for each in want]
            case "two in flight":
                picked = gs.dist_gather(own_x, plan, async_op=True)
                joined = gs.comm.all_gather(own_x, async_op=True)
                return [joined.wait(), picked.wait()], [self.cast(x), self.mine(x[index], entries)]
            case "many in flight":  # each rank ends them in its own order, and the last one never
                summed = self.mine(zeros.index_add(0, index, src), rows)
                begun = []
                for sign in self.dice.choices((1, -1), k=self.dice.randint(1, 6)):
                    picked = gs.dist_gather(sign * own_x, plan, async_op=True)
                    begun.append((picked, sign * self.mine(x[index], entries)))
                    begun.append(
                        (gs.dist_scatter(sign * own_src, plan, async_op=True), sign * summed)
                    )
                self.own_dice.shuffle(begun)
                return [handle.wait() for handle, _ in begun[:-1]], [want for _, want in begun[:-1]]
            case "all_reduce":
                total = gs.comm.all_reduce(self.cast(x * (rank == 0) + 1))
                return total, self.cast(x + size)
            case "reduce_scatter":
                return gs.comm.reduce_scatter(self.cast(x), rows.sizes), self.mine(x * size, rows)
            case "ring":
                got = gs.comm.sendrecv({"x": own_x}, (rank + 1) % size, (rank - 1) % size)
                return got, {"x": self.cast(x.split(rows.sizes)[rank - 1])}
            case _:
                refused = True
                with contextlib.suppress(IndexError):
                    gs.dist_gather(own_x, torch.tensor([rows.total * (rank == size - 1)]))
                    refused = False
                return refused, True


_KINDS = ["gather", "sum", "amax", "aggregate and backward"] * 2
_KINDS += ["unplanned gather", "two in flight", "many in flight"]
_KINDS += ["all_reduce", "reduce_scatter", "ring", "bad index"]


def _operations(mesh: gs.Mesh, seed: int) -> Iterator[None]:
    delays = random.Random(f"{seed} {mesh.rank}")
    for number in itertools.count():
        scene = Scene(mesh, number, seed)
        for kind in scene.dice.choices(_KINDS, k=_OPERATIONS_PER_SCENE):
            if delays.random() < 0.02:
                time.sleep(delays.expovariate(500))
            explain = f"{kind} in scene {number} of seed {seed}: {{}}".format
            torch.testing.assert_close(*scene.operate(kind), rtol=0, atol=0, msg=explain)
            yield


def _usage(mesh: gs.Mesh) -> Usage:
    if mesh.size > 4:  # then some ranks dial each other for small parts, and hang up when idle
        gs.comm.barrier()
        time.sleep(3)
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Usage(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir("/proc/self/fd")))


def soak(mesh: gs.Mesh, operations: int, seed: int) -> tuple[Usage, Usage]:
    """This rank's usage after a warm-up, and at the end."""
    for number in range(len(_ROWS)):  # loading a kernel takes memory, once
        scene = Scene(mesh, number * len(_MOST_ROWS), seed)
        for kind in dict.fromkeys(_KINDS):
            scene.operate(kind)
    for done, _ in enumerate(itertools.islice(_operations(mesh, seed), operations)):
        if done == operations // 4:  # the caches of headers, which are bounded, fill meanwhile
            before = _usage(mesh)
    after = _usage(mesh)
    if after.mebibytes > before.mebibytes + _SLACK_MIB or after.descriptors > before.descriptors:
        raise AssertionError(f"rank {mesh.rank} grew from {before} to {after}")
    return before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=len(os.sched_getaffinity(0)) + 1)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    usages = gs.spawn(soak, args.ranks, args.operations, args.seed, backend=args.backend)
    print(f"{args.operations:,} operations on {args.backend} gave the right bits")
    for rank, (before, after) in enumerate(usages):
        print(
            f"rank {rank}: {before.mebibytes:.1f} -> {after.mebibytes:.1f} MiB, "
            f"{before.descriptors} -> {after.descriptors} file descriptors"
        )


if __name__ == "__main__":
    main()
