"""What the benchmark's cases have in common."""

import abc
import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import gnnscatter as gs

from .._files import check_options_for_shards, read_file
from . import _synthetic

Step = Callable[[], list[Tensor]]
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def share_of(total: int, parts: int, part: int) -> range:
    return range(*gs.Partition.even(total, parts).offsets[part : part + 2])


class Case(abc.ABC):
    """One piece of work. Every method is collective."""

    nodes: int
    edges: int
    width: int

    def __init__(self, mesh: gs.Mesh, args: argparse.Namespace) -> None:
        self.mesh, self.args, self.dtype = mesh, args, getattr(torch, args.dtype)
        self.partitioner = args.partitioner
        self.batch = args.mini_batch_size or mesh.data_size
        self.samples = share_of(self.batch, mesh.data_size, mesh.data_rank)

    @abc.abstractmethod
    def plan(self) -> None:
        """Build the graph or the routes. This is the timed set-up."""

    @abc.abstractmethod
    def step(self) -> list[Tensor]:
        """Forward and backward. Returns the results that a baseline must reproduce."""

    @abc.abstractmethod
    def check(self) -> float:
        """The relative error against plain torch, on a sample of the rows."""

    @abc.abstractmethod
    def baselines(self) -> dict[str, Step]:
        """Other ways to do `step`."""

    @abc.abstractmethod
    def rows_touched(self) -> float:
        """How many rows of `width` a step reads and writes for one sample, at the least."""

    def update(self) -> str:
        """What follows a step but is not timed. Returns words for the progress line."""
        return ""

    def edge_share(self, nodes: int, edges: int) -> Tensor:
        """This rank's share of the edges. Sets `nodes` and `edges`, which a file overrides."""
        mesh, name = self.mesh, self.args.graph
        if name in _synthetic.KINDS:
            self.nodes, self.edges = nodes, edges
            share = share_of(edges, mesh.graph_size, mesh.graph_rank)
            return _synthetic.edges(name, nodes, edges, share, self.args.seed).to(mesh.device)
        if gs.io.is_sharded(name):
            return self._edges_of_shards(name)
        file = read_file(name, self.args)
        self.nodes = file.num_nodes if isinstance(file.num_nodes, int) else max(file.num_nodes)
        self.edges = file.edge_index.shape[1]
        if (
            self.args.num_nodes is None
            and file.x is None
            and self.nodes > max(10**7, 16 * self.edges)
        ):
            raise ValueError(
                f"{name}: {self.edges:,} edges imply {self.nodes:,} nodes; pass --relabel to "
                "number them without gaps, or confirm with --num-nodes"
            )
        share = share_of(self.edges, mesh.graph_size, mesh.graph_rank)
        return file.edge_index[:, share.start : share.stop].to(mesh.device, copy=True)

    def _edges_of_shards(self, folder: str) -> Tensor:
        """In row numbers, so that the nodes stay where the shards have them."""
        check_options_for_shards(folder, self.args)
        graph, rank = gs.io.load_shard(folder).graph, self.mesh.graph_rank
        self.nodes, self.edges = (
            max(graph.src_partition.total, graph.partition.total),
            graph.num_edges,
        )
        if not graph.is_bipartite:
            self.partitioner = gs.Partition(graph.partition.sizes)
        rows = (
            torch.arange(*end.partition.offsets[rank : rank + 2], device=self.mesh.device)
            for end in (graph.src, graph.dst)
        )
        return torch.stack(list(map(gs.dist_gather, rows, (graph.src, graph.dst))))

    def features(self, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return _synthetic.features(
            ids, self.samples, self.width, self.args.seed, dtype or self.dtype
        )

    def probes(self) -> Tensor:
        """The nodes whose rows are checked, in ascending order."""
        draws = torch.arange(256, device=self.mesh.device)
        return _synthetic.integers(draws, self.nodes, self.args.seed, 2).unique()

    def error(self, got: Tensor, want: Tensor, what: str) -> float:
        """Over all ranks; raises if rounding cannot explain it."""
        squares = torch.stack([(got - want).double().square().sum(), want.double().square().sum()])
        dist.all_reduce(squares)
        error = (squares[0] / squares[1].clamp(min=1e-300)).sqrt().item()
        if not error <= _TOLERANCE[self.dtype]:
            raise RuntimeError(f"the result is wrong: {what} has a relative error of {error:.1e}")
        return error
