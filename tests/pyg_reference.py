"""Comparing a parallelized model with plain PyG in one process."""

import contextlib
import copy
import warnings
from typing import NamedTuple

import torch
from reference import close
from torch.utils._pytree import tree_leaves, tree_map

import gnnscatter as gs

NODES, EDGES, WIDTH = 13, 41, 4


class Arg:
    """A whole argument, and what a rank passes for it."""

    def __init__(self, whole, part, learned=True):
        self.whole, self.part, self.learned = whole, part, learned and whole.is_floating_point()


def constant(arg):
    return Arg(arg.whole.detach(), arg.part, False)


class Sample(NamedTuple):
    """A directed graph with repeated edges, self loops and an isolated node."""

    edge_index: torch.Tensor
    graph: gs.DistGraph
    counts: tuple[int, int]

    @classmethod
    def make(cls, mesh, nodes=NODES, edges=EDGES, owners=None):
        """With three ranks, the owners are random and one rank is empty."""
        counts = nodes if isinstance(nodes, tuple) else (nodes, nodes)
        index = torch.stack([torch.randint(count - 1, (edges,)) for count in counts])
        if edges > 5:
            index[:, :5] = torch.tensor([[0, 0, 1, 2, 2], [1, 1, 1, 2, 2]])
        if owners is None and mesh.graph_size == 3:
            owners = tuple(torch.randint(2, (count,)) * 2 for count in counts)
            owners = owners if isinstance(nodes, tuple) else owners[0]
        way = "balanced" if owners is None else owners
        return cls(index, gs.DistGraph.from_global(index, nodes, partitioner=way), counts)

    @property
    def index(self):
        return Arg(self.edge_index, lambda _: self.graph)

    def nodes(self, whole=None, side="dst", dim=0):
        whole = torch.randn(self.counts[side == "dst"], WIDTH) if whole is None else whole
        return Arg(whole, lambda x: self.graph.shard(x, dim, side))

    def pair(self):
        return self.nodes(side="src"), self.nodes()

    def edges(self, whole=None):
        whole = torch.randn(self.edge_index.shape[1], WIDTH) if whole is None else whole
        return Arg(whole, lambda x: x.to(self.graph.edge_ids.device)[self.graph.edge_ids])

    def edge_columns(self):
        return Arg(self.edge_index, lambda index: self.edges().part(index.T).T)

    def weights(self):
        return self.edges(torch.rand(self.edge_index.shape[1]) + 0.5)

    def edge_types(self):
        return self.edges(torch.randint(3, self.edge_index.shape[1:]))

    def batch(self):
        return self.nodes(torch.arange(self.counts[1]) * 3 // self.counts[1])


@contextlib.contextmanager
def _ignoring_scale():
    """For a check that divides by the number of ranks itself."""
    with warnings.catch_warnings(action="ignore", category=gs.GradientScaleWarning):
        yield


@contextlib.contextmanager
def doubles():
    """PyG makes some tensors in the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@_ignoring_scale()
def assert_exact(
    mesh, model, args, out, *, prepare=gs.parallelize, buffers=True, calls=2, **kwargs
):
    """Outputs, buffers, and the gradients of parameters and inputs, over several calls.

    `out` has an `Arg` for each result that comes back as rows, and None for a whole one.
    """
    ours = prepare(copy.deepcopy(model).to(mesh.device))
    assert list(ours.state_dict()) == list(model.state_dict())
    given = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, Arg)]
    inputs = [arg.whole.requires_grad_() for arg in given if arg.learned]

    def call(model, pick):
        a, k = tree_map(lambda arg: pick(arg) if isinstance(arg, Arg) else arg, (args, kwargs))
        return [y for y in tree_leaves(model(*a, **k)) if y is not None]

    def gradients(model, loss):
        wrt = [*inputs, *(p for p in model.parameters() if p.requires_grad)]
        for each in wrt:
            each.grad = None
        if loss.requires_grad:
            loss.backward()  # a reentrant checkpoint allows no autograd.grad
        return [torch.zeros_like(each) if each.grad is None else each.grad for each in wrt]

    for _ in range(calls):  # the second call finds what the first has planned
        got = call(ours, lambda arg: arg.part(arg.whole))
        want = call(model, lambda arg: arg.whole)
        mine = total = torch.zeros(())
        for y, whole, rows in zip(got, want, tree_leaves(out), strict=True):
            assert type(y) is torch.Tensor
            part = rows.part if rows else lambda x: x.to(mesh.device)
            close(y, part(whole))
            factors = torch.randn(whole.shape)
            total = total + (whole * factors).sum()
            mine = mine + (y * part(factors)).sum() / (1 if rows else mesh.graph_size)
        for a, b in zip(gradients(ours, mine), gradients(model, total), strict=True):
            close(gs.comm.all_reduce(a.to(mesh.device)), b)
        if buffers:
            close(dict(ours.named_buffers()), dict(model.named_buffers()))


def each_case(cases, check):
    """Run `check(case)` for each item of a dict, and name the one that fails."""
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            with doubles():
                check(case)
        except Exception as error:
            error.add_note(f"in the case {name}")
            raise
