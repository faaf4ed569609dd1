"""`gnnscatter train`: a class or a number for each node. The defaults are Kipf and Welling's."""

import argparse
import contextlib
import signal
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gnnscatter as gs

from ._dataset import is_weighted
from ._files import add_file_options
from ._job import add_job_arguments, count, launch, noting_sigterm, say
from ._network import LAYERS, Network
from ._outputs import add_output_options, check_outputs, write_outputs
from ._problem import Dataset, load_dataset
from ._scaling import KINDS
from ._settings import check_same_run, load_settings, reading_as_saved, settings_of
from ._tasks import Classification, Regression

_FEW_FEATURES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="a graph file, or a folder that `gnnscatter partition` wrote")
    add("--task", choices=[Classification.name, Regression.name], help="default: by the labels")
    add("--model", choices=list(LAYERS), default="gcn")
    add("--epochs", type=count, default=200)
    add("--layers", type=count, default=2)
    add("--hidden", type=count, default=16)
    add("--dropout", type=float, help="default: 0.5, or 0 in a regression")
    add("--lr", type=float, default=0.01)
    add("--weight-decay", type=float, default=5e-4, help="on the first layer")
    add(
        "--scaling",
        choices=["auto", *KINDS],
        default="auto",
        help="of the features (default: counts by rows, and measurements by columns)",
    )
    add("--raw-features", action="store_const", dest="scaling", const="none", help="--scaling none")
    add("--runs", type=count, default=1, help="train with this many seeds, and give the mean")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from what is here")
    add("--checkpoint-every", type=count, default=10, metavar="EPOCHS")
    add_output_options(parser)
    add_file_options(parser)
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_outputs(args)
    with noting_sigterm(bool(args.checkpoint and args.ranks)):
        stopped = launch(_train, args, args.ranks) is None
    return 128 + signal.SIGTERM if stopped else 0


def _train(mesh: gs.Mesh, args: argparse.Namespace) -> float | None:
    """The mean test score; or None if a SIGTERM has ended it, with a checkpoint."""
    with noting_sigterm(bool(args.checkpoint)) as signals:
        saved = _saved_settings(args.checkpoint)
        args = reading_as_saved(mesh, args, saved, labelled=True)
        data = load_dataset(mesh, args, saved)
        task = data.task
        if args.dropout is None:  # noise in the hidden units would shrink a predicted number
            dropout = 0.5 if isinstance(task, Classification) else 0.0
            args = argparse.Namespace(**vars(args) | {"dropout": dropout})
        _describe(mesh, args, data)
        scores = []
        for seed in range(args.seed, args.seed + args.runs):
            if (model := _train_once(mesh, args, data, saved, seed, signals)) is None:
                return None
            scores.append(_score(model, data, data.test))
            if args.runs > 1:
                say(mesh, f"seed {seed}: {_shown(scores[-1])}")
            if seed == args.seed:  # the one whose checkpoint `predict` finds
                write_outputs(mesh, args, model, data.nodes, data.nodes.label_names, task.scaling)
    mean = sum(scores) / len(scores)
    if data.test.any():
        say(mesh, f"always guessing {task.guess}: {_shown(task.score(None, data.test))}")
        say(mesh, f"test {task.metric}: {_shown(mean)}")
    return mean


def _shown(score: float) -> str:
    return f"{score:.3e}" if 0 < score < 0.01 else f"{score:.4f}"


def _describe(mesh: gs.Mesh, args: argparse.Namespace, data: Dataset) -> None:
    nodes, features = data.nodes.x.shape
    say(
        mesh,
        f"{args.file}: {nodes:,} nodes, {data.nodes.edge_index.size(1):,} edges, "
        f"{features:,} features, {data.task.summary}; "
        f"{mesh.data_size} x {mesh.graph_size} ranks on {mesh.backend}",
    )
    if (names := data.nodes.feature_names) and len(names) <= _FEW_FEATURES:
        say(mesh, f"features: {', '.join(names)}")
    say(mesh, f"--task {data.task.name}, scored by {data.task.metric}")
    say(mesh, f"--scaling {data.scaling.kind}: features are scaled {KINDS[data.scaling.kind]}")
    if args.model != "gcn" and is_weighted(data.nodes):
        say(mesh, f"--model {args.model} leaves out the edges' weights, which only gcn uses")


def _train_once(
    mesh: gs.Mesh,
    args: argparse.Namespace,
    data: Dataset,
    saved: dict[str, Any],
    seed: int,
    signals: list[int],
) -> Network | None:
    torch.manual_seed(seed)
    widths = [data.nodes.x.shape[1], *[args.hidden] * (args.layers - 1), data.task.width]
    network = Network(args.model, widths, args.dropout, data.scaling.kind != "columns")
    network = gs.parallelize(network.to(mesh.device))
    model = gs.DataParallel(network) if mesh.data_size > 1 else network
    groups = [
        {"params": list(layer.parameters()), "weight_decay": 0 if depth else args.weight_decay}
        for depth, layer in enumerate(network.layers)
    ]
    optimizer = torch.optim.Adam(groups, lr=args.lr)
    state = {
        "model": model,
        "optimizer": optimizer,
        "epoch": 0,
        "settings": settings_of(args, data, saved),
    }
    # The first run keeps the folder itself, so that --runs can be raised later.
    folder = args.checkpoint and args.checkpoint / ("" if seed == args.seed else f"seed-{seed}")
    labels = data.task.y[data.train]
    for epoch in range(_resume(mesh, args, folder, state) + 1, args.epochs + 1):
        model.train()
        optimizer.zero_grad()
        loss = data.task.loss(model(data.nodes.x, data.nodes.edge_index)[data.train], labels)
        loss.backward()
        optimizer.step()
        stop = folder and bool(gs.comm.all_reduce(torch.tensor(len(signals)), "world"))
        if folder and (stop or epoch % args.checkpoint_every == 0 or epoch == args.epochs):
            gs.save(folder, state | {"epoch": epoch})
        if stop:
            say(
                mesh,
                f"stopped by SIGTERM after epoch {epoch}; the same command resumes from {folder}",
            )
            return None
        if args.runs == 1 and epoch % max(args.epochs // 10, 1) == 0:
            mean = gs.mean_loss(loss.detach())  # over the replicas
            line = f"epoch {epoch:4}  loss {mean.item():.4f}"
            if data.val.any():
                score, guess = _score(network, data, data.val), data.task.score(None, data.val)
                line += f"  validation {_shown(score)} (guessing: {_shown(guess)})"
            say(mesh, line)
    return network


def _saved_settings(folder: Path | None) -> dict[str, Any]:
    """Collective. Empty if there is no checkpoint yet."""
    with contextlib.suppress(FileNotFoundError):
        return load_settings(folder) if folder else {}
    return {}


def _resume(mesh: gs.Mesh, args: argparse.Namespace, folder: Path | None, state: dict) -> int:
    """Load the checkpoint, if there is one, and return the number of epochs that are done."""
    if folder is None or not (saved := _saved_settings(folder)):
        return 0
    check_same_run(folder, saved, state["settings"])
    epoch = gs.load(folder, {n: v for n, v in state.items() if n != "settings"})["epoch"]
    if epoch > args.epochs:
        raise ValueError(
            f"{folder} holds a run at epoch {epoch}, but --epochs is {args.epochs}; raise it, or "
            "choose another --checkpoint"
        )
    say(mesh, f"resuming from {folder} after epoch {epoch}")
    return epoch


@torch.no_grad()
def _score(model: Network, data: Dataset, nodes: Tensor) -> float:
    return data.task.score(model.eval()(data.nodes.x, data.nodes.edge_index), nodes)
