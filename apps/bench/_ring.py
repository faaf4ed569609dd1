"""The ring case: every rank has two neighbours, so its cost should not grow with the job."""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import gnnscatter as gs

from ._indexed import Indexed
from ._packets import packets_of

_ROWS_PER_RANK, _GATHERS = 8, 50


class Ring(Indexed):
    """Each rank gathers the nearest row of the rank before it, and of the one after it."""

    def __init__(self, mesh: gs.Mesh, args: argparse.Namespace) -> None:
        super().__init__(mesh, argparse.Namespace(**vars(args) | {"case": "gather"}))

    def edge_share(self, nodes: int, edges: int) -> Tensor:
        size, rank = self.mesh.graph_size, self.mesh.graph_rank
        self.nodes, self.edges = _ROWS_PER_RANK * size, 2 * size
        first, last = _ROWS_PER_RANK * rank, _ROWS_PER_RANK * (rank + 1) - 1
        ends = torch.tensor([[first - 1, last + 1], [first, last]], device=self.mesh.device)
        return ends % self.nodes

    def packets_per_gather(self) -> list[float] | None:
        """Collective. The TCP packets that each rank sends in a forward gather, if known."""

        def gathers() -> None:
            for _ in range(_GATHERS):
                gs.dist_gather(self.table, self.routes, dim=1)

        gs.comm.barrier("world")
        packets = packets_of(gathers)
        gs.comm.barrier("world")
        ranks: list[Any] = [None] * self.mesh.size
        dist.all_gather_object(ranks, packets and packets / _GATHERS)
        return None if None in ranks else ranks
