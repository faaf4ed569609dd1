"""`gnnscatter train`: node classification with a GCN. The defaults are Kipf and Welling's."""

import argparse
import contextlib
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gnnscatter as gs

from ._dataset import Dataset, load_dataset
from ._job import add_job_arguments, count, launch, say
from .partition import add_file_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a graph file, or a folder that `gnnscatter partition` wrote")
    add("--node-data", metavar="FILE.npz", help="x, y and splits, for a graph file without them")
    add("--epochs", type=count, default=200)
    add("--layers", type=count, default=2)
    add("--hidden", type=count, default=16)
    add("--dropout", type=float, default=0.5)
    add("--lr", type=float, default=0.01)
    add("--weight-decay", type=float, default=5e-4, help="on the first layer")
    add("--raw-features", action="store_true", help="don't scale each node's features to sum to 1")
    add("--runs", type=count, default=1, help="train with this many seeds, and give the mean")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from what is here")
    add("--checkpoint-every", type=count, default=10, metavar="EPOCHS")
    add_file_options(parser)
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> None:
    launch(_train, args, args.ranks)


class GCN(nn.Module):
    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(gs.nn.GCNConv(*pair) for pair in pairwise(widths))
        self.dropout = gs.nn.Dropout(dropout)

    def forward(self, x: Tensor, graph: gs.DistGraph) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(self.dropout(x.relu() if depth else x, graph), graph)
        return x


def _train(mesh: gs.Mesh, args: argparse.Namespace) -> float:
    data = load_dataset(mesh, args)
    if not args.raw_features:
        data = data._replace(x=F.normalize(data.x, p=1, dim=1))
    say(
        mesh,
        f"{args.file}: {data.graph.num_nodes:,} nodes, {data.graph.num_edges:,} edges, "
        f"{data.x.shape[1]:,} features, {data.classes} classes; "
        f"{mesh.data_size} x {mesh.graph_size} ranks on {mesh.backend}",
    )
    scores = []
    for seed in range(args.seed, args.seed + args.runs):
        scores.append(_train_once(mesh, args, data, seed))
        if args.runs > 1:
            say(mesh, f"seed {seed}: {scores[-1]:.4f}")
    say(mesh, f"test accuracy: {statistics.mean(scores):.4f}")
    return statistics.mean(scores)


def _train_once(mesh: gs.Mesh, args: argparse.Namespace, data: Dataset, seed: int) -> float:
    torch.manual_seed(seed)
    widths = [data.x.shape[1], *[args.hidden] * (args.layers - 1), data.classes]
    gcn = GCN(widths, args.dropout).to(mesh.device)
    model = gs.DataParallel(gcn)
    groups = [
        {"params": list(layer.parameters()), "weight_decay": 0 if depth else args.weight_decay}
        for depth, layer in enumerate(gcn.layers)
    ]
    optimizer = torch.optim.Adam(groups, lr=args.lr)
    state = {"model": model, "optimizer": optimizer, "epoch": 0, "settings": _settings(args, data)}
    # The first run keeps the folder itself, so that --runs can be raised later.
    folder = args.checkpoint and args.checkpoint / ("" if seed == args.seed else f"seed-{seed}")
    train = data.train.nonzero().view(-1)  # selecting by the mask would wait for a GPU in each step
    labels = data.y[train]
    for epoch in range(_resume(mesh, args, folder, state) + 1, args.epochs + 1):
        model.train()
        optimizer.zero_grad()
        logits = model(data.x, data.graph).index_select(0, train)
        loss = gs.mean_loss(F.cross_entropy(logits, labels, reduction="none"))
        loss.backward()
        optimizer.step()
        if folder and (epoch % args.checkpoint_every == 0 or epoch == args.epochs):
            gs.save(folder, state | {"epoch": epoch})
        if args.runs == 1 and epoch % max(args.epochs // 10, 1) == 0:
            score = _accuracy(gcn, data, data.val)
            say(mesh, f"epoch {epoch:4}  loss {loss.item():.4f}  validation {score:.4f}")
    return _accuracy(gcn, data, data.test)


def _settings(args: argparse.Namespace, data: Dataset) -> dict[str, Any]:
    """What a resumed run must share with the saved one. The job's shape may change."""
    flags = ("layers", "hidden", "dropout", "lr", "weight_decay", "raw_features", "seed")
    sizes = {"nodes": data.graph.num_nodes, "edges": data.graph.num_edges}
    return {f"--{name.replace('_', '-')}": vars(args)[name] for name in flags} | sizes


def _resume(mesh: gs.Mesh, args: argparse.Namespace, folder: Path | None, state: dict) -> int:
    """Load the checkpoint, if there is one, and return the number of epochs that are done."""
    if folder is None:
        return 0
    with contextlib.suppress(FileNotFoundError):
        saved = gs.load(folder, {"settings": None, "epoch": None})
        for name, value in state["settings"].items():
            if saved["settings"][name] != value:
                raise ValueError(
                    f"{folder} holds a run with {name} {saved['settings'][name]}, but this one has "
                    f"{value}; repeat that run's arguments, or choose another --checkpoint"
                )
        if saved["epoch"] > args.epochs:
            raise ValueError(
                f"{folder} holds a run at epoch {saved['epoch']}, but --epochs is {args.epochs}; "
                "raise it, or choose another --checkpoint"
            )
        gs.load(folder, state)
        say(mesh, f"resuming from {folder} after epoch {state['epoch']}")
    return state["epoch"]


@torch.no_grad()
def _accuracy(gcn: GCN, data: Dataset, nodes: Tensor) -> float:
    right = gcn.eval()(data.x, data.graph).argmax(1) == data.y
    return gs.mean_loss(right[nodes].float()).item()
