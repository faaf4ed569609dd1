"""The gather and scatter cases. Each is the other's backward, so they share their data."""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor

import gnnscatter as gs

from ._baselines import Exchange, Product, mapped
from ._case import Case, Step, share_of


class Indexed(Case):
    """`nodes` rows in the table, and `edges` entries in the index: a graph's sources."""

    def __init__(self, mesh: gs.Mesh, args: argparse.Namespace) -> None:
        super().__init__(mesh, args)
        self.gathers, self.width = args.case == "gather", args.num_cols
        table, entries = (args.num_rows, args.out_rows)[:: 1 if self.gathers else -1]
        self.index = self.edge_share(table or 1 << 17, entries or 1 << 21)[0].clone()
        self.partition = gs.Partition.even(self.nodes, mesh.graph_size)
        own, items = (
            share_of(n, mesh.graph_size, mesh.graph_rank) for n in (self.nodes, self.edges)
        )
        self.own = torch.arange(own.start, own.stop, device=mesh.device)
        self.table = self.features(self.own)
        self.items = self.features(torch.arange(items.start, items.stop, device=mesh.device))
        self.x, self.grad = (self.table, self.items)[:: 1 if self.gathers else -1]
        self.x = self.x.detach().requires_grad_()

    def plan(self) -> None:
        self.routes = gs.Plan(self.index, self.partition)

    def step(self) -> list[Tensor]:
        op = gs.dist_gather if self.gathers else gs.dist_scatter
        return self._with_gradient(op(self.x, self.routes, dim=1))

    def check(self) -> float:
        gathered, summed = self.step()[:: 1 if self.gathers else -1]
        some = slice(None, None, max(len(self.index) // 4096, 1))
        error = self.error(gathered[:, some], self.features(self.index[some]), "the gather")
        probes = self.probes()
        hits, mine = torch.isin(self.index, probes), torch.isin(probes, self.own)
        want = summed.new_zeros(len(self.samples), len(probes), self.width, dtype=torch.float64)
        want.index_add_(
            1, torch.searchsorted(probes, self.index[hits]), self.items[:, hits].double()
        )
        dist.all_reduce(want, group=self.mesh.graph_group)
        got = summed[:, torch.isin(self.own, probes)]
        return max(error, self.error(got, want[:, mine], "the scatter"))

    def baselines(self) -> dict[str, Step]:
        def baseline(distinct: bool) -> Step:
            exchange = Exchange(self.mesh, self.index, self.partition, distinct)
            entries = torch.arange(len(self.index), device=self.index.device)
            add = Product(exchange.slots, entries, None, (exchange.rows, len(entries)), distinct)
            maps = (
                lambda x: exchange.pull(x).index_select(0, exchange.slots),
                lambda x: exchange.push(add(x)),
            )[:: 1 if self.gathers else -1]
            return lambda: self._with_gradient(mapped(self.x, *maps))

        return {"per-edge": baseline(False), "de-duplicated": baseline(True)}

    def rows_touched(self) -> float:
        return 2 * (self.edges + self.nodes)

    def _with_gradient(self, y: Tensor) -> list[Tensor]:
        return [y.detach(), *torch.autograd.grad(y, self.x, self.grad)]
