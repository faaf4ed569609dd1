"""Running a one-process script twice: alone, and with its two changed lines."""

import warnings
from types import SimpleNamespace

import torch
import torch_geometric.nn as G
from pyg_reference import doubles
from reference import close, full
from torch import nn
from torch.utils._pytree import tree_map
from torch_geometric import seed_everything
from torch_geometric.data import Data

import gnnscatter as gs

NODES, EDGES, WIDTH, CLASSES = 23, 70, 5, 3


def assert_same_script(mesh, script, partitioner="balanced", seed=0, **tolerances):
    """`script(lines)` yields what it finds. `lines` has `distribute`, `parallelize` and `device`.

    It must find the same with gnnscatter's two as with none, and get no warning from us.
    """

    def moved(x):
        return x.to(mesh.device)

    alone = SimpleNamespace(distribute=moved, parallelize=moved, device=mesh.device)
    ours = SimpleNamespace(
        distribute=lambda data: gs.distribute(data, partitioner),
        parallelize=lambda model: gs.parallelize(moved(model)),
        device=mesh.device,
    )
    found = []
    for lines in alone, ours:
        seed_everything(seed)
        with doubles(), warnings.catch_warnings():
            warnings.filterwarnings("error", module="gnnscatter")
            found.append([tree_map(_kept, each) for each in script(lines)])
    assert found[0], "a script must yield something"
    for turn, (want, got) in enumerate(zip(*found, strict=True)):
        close(got, want, msg=f"yield {turn}: {{}}".format, **tolerances)


def _kept(x):
    return full(x.detach()).to_dense().clone() if torch.is_tensor(x) else x


def citations(nodes=NODES, edges=EDGES):
    """The training nodes come first, as in Planetoid, so some ranks have none."""
    return Data(
        x=torch.randn(nodes, WIDTH),
        y=torch.randint(CLASSES, (nodes,)),
        edge_index=torch.randint(nodes - 1, (2, edges)),
        edge_weight=torch.rand(edges) + 0.5,
        train_mask=torch.arange(nodes) < nodes // 3,
        test_mask=torch.rand(nodes) < 0.5,
    )


class Net(nn.Module):
    def __init__(self, width=CLASSES):
        super().__init__()
        self.conv1, self.conv2 = G.GCNConv(WIDTH, 6), G.SAGEConv(6, width)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).tanh(), edge_index)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def gradients(*modules):
    return [p.grad for module in modules for p in module.parameters()]
