"""`gnnscatter predict`: apply the model that `train --checkpoint` saved, at any rank count."""

import argparse
from pathlib import Path
from typing import Any

import gnnscatter as gs

from ._dataset import is_weighted, load_nodes
from ._files import add_file_options
from ._job import add_job_arguments, launch
from ._network import Network
from ._outputs import add_output_options, check_outputs, write_outputs
from ._scaling import Scaling
from ._settings import has_node_table, load_settings, reading_as_saved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a graph file, or a folder that `gnnscatter partition` wrote")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", required=True, help="of `train`")
    add_output_options(parser)
    add_file_options(parser)
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not args.predictions and not args.embeddings:
        raise ValueError("predict has nothing to write; pass --predictions or --embeddings")
    check_outputs(args)
    launch(_predict, args, args.ranks)


def _predict(mesh: gs.Mesh, args: argparse.Namespace) -> None:
    settings = load_settings(args.checkpoint)
    weights = gs.load(args.checkpoint, {"model": None})["model"]
    args = _as_trained(reading_as_saved(args, settings), settings)
    nodes, trained_on = load_nodes(args, labelled=False), settings.get("features")
    if args.model == "gcn" and settings["weighted"] not in (None, is_weighted(nodes)):
        raise ValueError(
            f"the model was trained {'with' if settings['weighted'] else 'without'} edge weights, "
            f"but {args.file} is read the other way; name the same columns in --columns"
        )
    x = nodes.x
    if trained_on and nodes.feature_names and list(nodes.feature_names) != trained_on:
        if sorted(nodes.feature_names) != sorted(trained_on) or x.shape[1] != len(trained_on):
            raise ValueError(
                f"the model takes the features {trained_on}, but {args.file} has "
                f"{list(nodes.feature_names)}; partition it with those as --feature-columns"
            )
        x = x[:, [nodes.feature_names.index(name) for name in trained_on]]
    widths = _widths(weights, settings["--layers"])
    if x.shape[1] != widths[0]:
        raise ValueError(f"the model takes {widths[0]} features, but the nodes have {x.shape[1]}")
    model = Network(args.model, widths, 0.0)
    model.load_state_dict(weights)
    gs.parallelize(model.to(mesh.device))
    nodes = nodes._replace(x=Scaling(*settings["scaling"]).apply(x))
    target = settings["target"] and Scaling(*settings["target"])
    write_outputs(mesh, args, model, nodes, settings.get("labels"), target)


def _as_trained(args: argparse.Namespace, settings: dict[str, Any]) -> argparse.Namespace:
    """The file is read as the one that the model was trained on."""
    given = {"model": settings["--model"]}
    if not gs.io.is_sharded(args.file):
        given["undirected"] = args.undirected or settings.get("--undirected", False)
    if has_node_table(args):
        given["feature_columns"] = args.feature_columns or settings.get("features")
        given["classes"] = []  # its labels are not needed, and so cannot be in doubt
    return argparse.Namespace(**vars(args) | given)


def _widths(weights: dict[str, Any], layers: int) -> list[int]:
    shapes = [
        next(
            t.shape
            for name, t in weights.items()
            if name.startswith(f"layers.{depth}.lin") and t.dim() == 2
        )
        for depth in range(layers)
    ]
    return [shapes[0][1], *(shape[0] for shape in shapes)]
