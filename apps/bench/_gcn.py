"""The GCN case: a training step of node classification, on a mini-batch over one graph."""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import gnnscatter as gs

from . import _synthetic
from ._baselines import Exchange, Product, mapped
from ._case import Case, Step

_CLASSES = 16


class _Model(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(gs.nn.GCNConv(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor, convolve: Callable[..., Tensor]) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = convolve(layer, x.relu_() if depth else x)
        return x


def _gradients(model: nn.Module, loss: Tensor) -> Tensor:
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels.flatten(), reduction="none")


class Gcn(Case):
    def __init__(self, mesh: gs.Mesh, args: argparse.Namespace) -> None:
        super().__init__(mesh, args)
        self.width = args.num_features
        self.share = self.edge_share(args.num_vertices, args.num_edges or 16 * args.num_vertices)
        self.widths = [self.width] * args.num_layers + [_CLASSES]
        torch.manual_seed(args.seed)
        self.model = _Model(self.widths).to(mesh.device, self.dtype)
        self.wrapped = gs.DataParallel(self.model)

    def plan(self) -> None:
        self.graph = gs.DistGraph(self.share, self.nodes, partitioner=self.partitioner)
        self.x, self.labels = self._samples(self.graph.node_ids)

    def step(self) -> list[Tensor]:
        logits = self.wrapped(self.x, lambda layer, x: layer(x, self.graph))
        self.loss = gs.mean_loss(_losses(logits, self.labels))
        return [_gradients(self.model, self.loss)]

    @torch.no_grad()
    def update(self) -> str:
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.1)
        return f"loss {self.loss.item():.4f}"

    @torch.no_grad()
    def check(self) -> float:
        """The first layer at some nodes, worked out from the shares of the edges."""
        group, probes, layer = self.mesh.graph_group, self.probes(), self.model.layers[0]
        src, dst = self.share
        proper = src != dst
        found = [self.share] * self.mesh.graph_size
        dist.all_gather_object(found, self.share[:, torch.isin(dst, probes) & proper].cpu(), group)
        edges = torch.cat([*found, probes.cpu().expand(2, -1)], dim=1).to(probes.device)
        near, (u, v) = edges.unique(return_inverse=True)
        arriving = dst[torch.isin(dst, near) & proper]
        degree = torch.searchsorted(near, arriving).bincount(minlength=len(near))
        dist.all_reduce(degree, group=group)
        scale = (degree[:, None] + 1).double().rsqrt()
        scaled = self.features(near, torch.float64) * scale
        sums = torch.zeros_like(scaled).index_add_(1, v, scaled[:, u]) * scale
        mine = torch.isin(self.graph.node_ids, probes)
        sums = sums[:, torch.searchsorted(near, self.graph.node_ids[mine])]
        weight, bias = (layer.get_parameter(name).double() for name in ("lin.weight", "bias"))
        got = layer(self.x, self.graph)[:, mine]
        return self.error(got, F.linear(sums, weight, bias), "the first layer")

    def baselines(self) -> dict[str, Step]:
        graph, mesh = self.graph, self.mesh
        first = graph.partition.offsets[mesh.graph_rank]
        own = torch.arange(first, first + len(graph.node_ids), device=mesh.device)
        src, dst = gs.dist_gather(own, graph.src), gs.dist_gather(own, graph.dst)
        src, dst = torch.cat([src[src != dst], own]), torch.cat([dst[src != dst], own])
        scale = (dst - first).bincount(minlength=len(own)).double().rsqrt()
        weight = (gs.dist_gather(scale, src) * scale[dst - first]).to(self.dtype)
        model = copy.deepcopy(self.model)

        def baseline(distinct: bool) -> Step:
            exchange = Exchange(mesh, src, graph.partition, distinct)
            shape = (len(own), exchange.rows)
            there = Product(dst - first, exchange.slots, weight, shape, distinct)
            back = Product(exchange.slots, dst - first, weight, (shape[1], shape[0]), distinct)
            maps = (lambda x: there(exchange.pull(x)), lambda grad: exchange.push(back(grad)))

            def step() -> list[Tensor]:
                logits = model(self.x, lambda layer, x: mapped(layer.lin(x), *maps) + layer.bias)
                loss = _losses(logits, self.labels).sum() / (self.batch * self.nodes)
                gradients = _gradients(model, loss)
                dist.all_reduce(gradients)
                return [gradients]

            return step

        steps = {"per-edge": baseline(False), "de-duplicated": baseline(True)}
        # torch's CSR product on a CPU doesn't take halves.
        if importlib.util.find_spec("torch_geometric") and self.dtype.itemsize >= 4:
            edges = gs.DistTensor(torch.stack([dst, src]), dim=1).full()
            ids = gs.DistTensor(graph.node_ids).full()
            steps["PyG"] = self._one_process(edges, gs.DistTensor(weight).full(), ids)
        return steps

    def rows_touched(self) -> float:
        """Forward and backward: a row per edge and node to aggregate, two per node in a product."""
        pairs = list(pairwise(self.widths))
        passes = 2 * sum(map(min, pairs)) - (self.width if self.width <= self.widths[1] else 0)
        dense = 3 * sum(map(sum, pairs)) - sum(pairs[0])
        return (passes * (self.edges + 2 * self.nodes) + dense * self.nodes) / self.width

    def _samples(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        labels = _synthetic.integers(ids, _CLASSES, self.args.seed, 3)
        return self.features(ids), labels.repeat(len(self.samples), 1)

    def _one_process(self, edges: Tensor, weight: Tensor, ids: Tensor) -> Step:
        """PyG on a cached CSR matrix. Each replica's first rank runs it on the group's threads."""
        from torch_geometric.nn import GCNConv

        model, mesh, threads = copy.deepcopy(self.model), self.mesh, torch.get_num_threads()
        model.layers = nn.ModuleList(GCNConv(*p, normalize=False) for p in pairwise(self.widths))
        model.to(mesh.device, self.dtype).load_state_dict(self.model.state_dict())
        x, labels = self._samples(ids[: 0 if mesh.graph_rank else None])
        shape = (self.nodes, self.nodes)
        matrix = torch.sparse_coo_tensor(
            edges, weight, shape, check_invariants=True
        ).to_sparse_csr()

        def step() -> list[Tensor]:
            gradients = torch.cat([torch.zeros_like(p).flatten() for p in model.parameters()])
            torch.set_num_threads(threads * mesh.graph_size)
            for sample in range(0 if mesh.graph_rank else len(x)):
                logits = model(x[sample], lambda layer, x: layer(x, matrix))
                loss = _losses(logits, labels[sample]).sum() / (self.batch * self.nodes)
                gradients += _gradients(model, loss)
            torch.set_num_threads(threads)
            dist.all_reduce(gradients)
            return [gradients]

        return step
