"""Seeded random models against one process: rules x layers x checkpointing x shards x scripts."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as G
from pyg_reference import WIDTH as C
from pyg_reference import Sample, assert_exact, each_case
from scripts import NODES, assert_same_script, citations, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import degree, scatter

import gnnscatter as gs

STEPS = [
    lambda x, i: x - x.mean(0),
    lambda x, i: x / (x.std(0) + 1) + x.softmax(0),
    lambda x, i: scatter(x[i[0]], i[1], 0, x.size(0), "mean") + x,
    lambda x, i: torch.zeros(x.shape, device=x.device).index_add(0, i[0], x[i[1]]) / 4,
    lambda x, i: x * degree(i[0], len(x), x.dtype).add(1).rsqrt()[:, None],
    lambda x, i: x @ (x.T @ x).tanh() / 4,
    lambda x, i: torch.where(x > x.amax(0) / 2, x, x[x[:, 0] > x[:, 0].mean()].sum(0) / 9),
    lambda x, i: torch.cat([x[5:], x[:5]]).index_copy(0, i.new_tensor([3, 0]), x[[1, 2]]) + x,
    lambda x, i: x + x[i[0]].sum(0) / i.size(1),
]
LAYERS = [
    lambda: G.GCNConv(C, C),
    lambda: G.SAGEConv(C, C, "std"),
    lambda: G.GATConv(C, C // 2, 2),
    lambda: G.EdgeConv(nn.Linear(2 * C, C), "mean"),
    lambda: G.Sequential("x, i", [(G.GraphNorm(C), "x -> x")]),
    lambda: G.Sequential("x, i", [(nn.BatchNorm1d(C, track_running_stats=False), "x -> x")]),
]
WAYS = {
    "plain": lambda block, *args: block(*args),
    "checkpoint": lambda block, *args: checkpoint(block, *args, use_reentrant=False),
    "reentrant": lambda block, *args: checkpoint(block, *args, use_reentrant=True),
}


class Block(nn.Module):
    def __init__(self, choose, depth):
        super().__init__()
        self.way = choose(list(WAYS))
        kinds = [choose(["step", "step", "layer", *["block"] * 2 * (depth > 0)]) for _ in range(3)]
        self.plan = [choose(range(len(STEPS))) if kind == "step" else None for kind in kinds]
        self.parts = nn.ModuleList(
            Block(choose, depth - 1) if kind == "block" else choose(LAYERS)()
            for kind in kinds
            if kind != "step"
        )

    def _body(self, x, edge_index):
        parts = iter(self.parts)
        for step in self.plan:
            x = (next(parts) if step is None else STEPS[step])(x, edge_index).tanh()
        return x

    def forward(self, x, edge_index):
        return WAYS[self.way](self._body, x, edge_index)


class Around(nn.Module):
    """Checkpointing outside the parallelized model."""

    def __init__(self, model, way):
        super().__init__()
        self.model, self.way = model, way

    def forward(self, x, edge_index):
        return WAYS[self.way](lambda x: self.model(x.sin(), edge_index).sin(), x)


def parallelized(outer):
    gs.parallelize(outer.model)
    return outer


def models(mesh, seeds):
    def check(seed):
        torch.manual_seed(seed)
        choose = random.Random(seed).choice
        dealt = torch.randperm(12) % mesh.size
        s = Sample.make(mesh, 12, choose([12, 41]), choose([None, "even", dealt]))
        x, model = s.nodes(), Around(Block(choose, 2), choose(list(WAYS)))
        assert_exact(mesh, model, (x, s.index), x, prepare=parallelized)

    each_case({seed: seed for seed in seeds}, check)


SPLITS = [
    lambda data: data.train_mask,
    lambda data: ~data.test_mask & (data.y > 0),
    lambda data: data.test_mask.nonzero().view(-1),
    lambda data: torch.randint(data.num_nodes, (9,)).to(data.y.device),
    lambda data: slice(2, 15),
]
LOSSES = [
    F.cross_entropy,
    lambda out, y: F.cross_entropy(out, y, out.new_tensor([1, 2, 3, 4]), ignore_index=0),
    lambda out, y: F.nll_loss(out.log_softmax(1), y, reduction="sum"),
    lambda out, y: F.smooth_l1_loss(out[:, 0], y.double()),
    lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y + 1)).sum() / y.numel(),
]
PENALTIES = [
    lambda out, weights: 0,
    lambda out, weights: sum(w.square().sum() for w in weights),
    lambda out, weights: torch.stack([w.norm() for w in weights]).mean() * out.abs().mean(),
    lambda out, weights: (out.T @ out - torch.eye(C, device=out.device)).norm(),
]
METRICS = [
    lambda out, y: (out.argmax(1) == y).float().mean().item(),
    lambda out, y: int(out.max(dim=1)[1].eq(y).sum()) / len(y),
    lambda out, y: (out.topk(2).indices == y[:, None]).any(1).tolist(),
    lambda out, y: [bool((out[y == label] > 0).any()) for label in range(3)],
    lambda out, y: out.softmax(1).cpu().numpy().std(),
]


def random_script(seed, lines):
    choose = random.Random(seed).choice
    data = lines.distribute(citations())
    before, after = (nn.Linear(width, C).to(lines.device) for width in (data.num_features, C))
    model = nn.ModuleList([before, lines.parallelize(Block(choose, 1)), after])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        out, train = after(model[1](before(data.x), data.edge_index)), choose(SPLITS)(data)
        loss = choose(LOSSES)(out[train], data.y[train])
        (loss + 0.1 * choose(PENALTIES)(out, list(model.parameters()))).backward()
        yield loss, gradients(model), nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        test = choose(SPLITS)(data)
        yield choose(METRICS)(out.detach()[test], data.y[test])


def scripts(mesh, seeds):
    def check(seed):
        partitioner = random.Random(seed).choice(["balanced", torch.arange(NODES) % mesh.size])
        assert_same_script(mesh, functools.partial(random_script, seed), partitioner, seed)

    each_case({seed: seed for seed in seeds}, check)


# In batches, since the pool takes a call that outlasts its deadline for a hang.
SWEEP = [
    pytest.param(size, seeds[at : at + 20], marks=pytest.mark.slow)
    for size, seeds in [(3, range(6, 100)), (2, range(100, 160))]
    for at in range(0, len(seeds), 20)
]


@pytest.mark.parametrize(("size", "seeds"), [(3, range(6)), *SWEEP])
@pytest.mark.parametrize("check", [models, scripts])
def test_random_programs_are_exact(pool, check, size, seeds):
    pool.run(check, size, seeds)


def with_skewed_threads(mesh):
    """Autograd orders nodes by numbers that each thread counts for itself. A GPU has its own."""

    def make_nodes(_):
        with torch.enable_grad():
            for _ in range(30_000 * (mesh.rank == 2)):
                leaf.neg()

    leaf = torch.ones((), requires_grad=True)
    x = torch.ones((), device=mesh.device, requires_grad=True) * 1
    x.register_hook(make_nodes)
    x.neg().backward()
    scripts(mesh, range(4))


def test_ranks_order_a_checkpoints_backward_alike_whatever_they_have_differentiated_before(pool):
    pool.run(with_skewed_threads, 3)
