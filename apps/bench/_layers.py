"""The cases of users' own layers: an edge MLP, a continuous filter, and attention."""

import argparse
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import gnnscatter as gs

from . import _synthetic
from ._baselines import Exchange, mapped
from ._case import Case, Step

KINDS = ("mlp", "filter", "attention")
_HEADS, _EDGE_WIDTH = 4, 16


def _summed(rows: Tensor, index: Tensor, count: int) -> Tensor:
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))  # halves would lose a hub's sum
    return wide.new_zeros(count, *rows.shape[1:]).index_add(0, index, wide)


class Layer(Case):
    """One layer's forward and backward, a sample at a time.

    Attention takes a node's row as its query, key and value.
    """

    def __init__(self, mesh: gs.Mesh, args: argparse.Namespace) -> None:
        super().__init__(mesh, args)
        self.kind, self.width = args.case, args.num_features
        if self.kind == "attention" and self.width % _HEADS:
            raise ValueError(
                f"attention has {_HEADS} heads, so --num-features must be a multiple of that, but "
                f"is {self.width}"
            )
        self.share = self.edge_share(args.num_vertices, args.num_edges or 16 * args.num_vertices)
        torch.manual_seed(args.seed)
        width, layers = self.width, list[nn.Module]()
        if self.kind == "mlp":
            layers = [nn.Linear(2 * width + _EDGE_WIDTH, width), nn.SiLU(), nn.Linear(width, width)]
        elif self.kind == "filter":
            layers = [nn.Linear(_EDGE_WIDTH, width)]
        self.model = nn.Sequential(*layers).to(mesh.device, self.dtype)

    def plan(self) -> None:
        self.graph = graph = gs.DistGraph(self.share, self.nodes, partitioner=self.partitioner)
        self.x = [x.requires_grad_() for x in self.features(graph.node_ids)]
        width = 0 if self.kind == "attention" else _EDGE_WIDTH
        (self.e,) = _synthetic.features(graph.edge_ids, range(1), width, self.args.seed, self.dtype)

    def step(self) -> list[Tensor]:
        if self.kind == "attention":
            return self._step(lambda x: gs.dist_attention(h := self._heads(x), h, h, self.graph))
        return self._step(lambda x: gs.dist_message(self._message, x, self.graph, self.e))

    def check(self) -> float:
        graph, got = self.graph, self.step()[: len(self.x)]
        ends = (graph.src_node_ids, graph.src), (graph.node_ids, graph.dst)
        sources, targets = (gs.dist_gather(ids, plan) for ids, plan in ends)
        probed = torch.isin(graph.node_ids, self.probes())
        nodes, order = graph.node_ids[probed].sort()
        chosen = torch.isin(targets, nodes)
        src, dst = (
            torch.arange(int(chosen.sum())).to(nodes),
            torch.searchsorted(nodes, targets[chosen]),
        )
        samples = zip(self.features(sources[chosen]), self.features(nodes), strict=True)
        with torch.no_grad():
            want = [self._plainly(*rows, src, dst, self.e[chosen]) for rows in samples]
        found = [y[probed][order] for y in got]
        return self.error(self._flat(found), self._flat(want), f"the {self.kind} layer")

    def baselines(self) -> dict[str, Step]:
        graph, first = self.graph, self.graph.partition.offsets[self.mesh.graph_rank]
        numbers = torch.arange(first, first + len(graph.node_ids), device=self.mesh.device)
        exchange = Exchange(self.mesh, gs.dist_gather(numbers, graph.src), graph.partition, True)
        dst = gs.dist_gather(numbers, graph.dst) - first

        def with_halo(local: Callable[..., Tensor], x: Tensor) -> Tensor:
            halo = mapped(x[None], exchange.pull, lambda g: exchange.push(g.clone()))[0]
            return local(halo, x, exchange.slots, dst, self.e)

        layers: dict[str, Callable[..., Tensor]] = {
            "gather, scatter": self._with_operations,
            "eager": functools.partial(with_halo, self._plainly),
            "compiled": functools.partial(with_halo, torch.compile(self._plainly, dynamic=False)),
        }
        return {name: functools.partial(self._step, layer) for name, layer in layers.items()}

    def rows_touched(self) -> float:
        return (5 if self.kind == "attention" else 3) * self.edges + 4 * self.nodes

    def _step(self, layer: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The results, then the gradients. Those of the parameters are this rank's share."""
        results, grads = [], list[Tensor]()
        for x in self.x:
            y = layer(x).flatten(1)
            results.append(y.detach())
            grads += torch.autograd.grad(y, [x, *self.model.parameters()], x.detach())
        return results + grads

    def _message(self, u: Tensor, v: Tensor, e: Tensor) -> Tensor:
        return self.model(torch.cat([u, v, e], 1)) if self.kind == "mlp" else u * self.model(e)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (_HEADS, self.width // _HEADS))

    def _logits(self, u: Tensor, v: Tensor) -> Tensor:
        return self._heads(u * v).sum(2) * (self.width // _HEADS) ** -0.5

    def _with_operations(self, x: Tensor) -> Tensor:
        graph = self.graph
        u, v = gs.dist_gather(x, graph.src), gs.dist_gather(x, graph.dst)
        if self.kind != "attention":
            return gs.dist_scatter(self._message(u, v, self.e), graph.dst)
        weights = gs.dist_softmax(self._logits(u, v), graph.dst)
        return gs.dist_aggregate(self._heads(x), graph, weights)

    def _plainly(self, halo: Tensor, x: Tensor, src: Tensor, dst: Tensor, e: Tensor) -> Tensor:
        u, v = halo.index_select(0, src), x.index_select(0, dst)
        if self.kind != "attention":
            return _summed(self._message(u, v, e), dst, len(x)).to(x.dtype)
        logits = self._logits(u, v)
        peaks = logits.new_zeros(len(x), _HEADS).scatter_reduce(
            0, dst[:, None].expand_as(logits), logits.detach(), "amax", include_self=False
        )
        weights = (logits - peaks.index_select(0, dst)).exp()
        weights = weights / _summed(weights, dst, len(x)).index_select(0, dst)
        return _summed(weights[..., None] * self._heads(u), dst, len(x)).flatten(1).to(x.dtype)

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([self.e.new_zeros(0), *(t.flatten() for t in tensors)])
