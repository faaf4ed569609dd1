"""`gnnscatter predict`: apply the model that `train --checkpoint` saved, at any rank count."""

import argparse
import re
from pathlib import Path
from typing import Any

from torch import Tensor

import gnnscatter as gs

from ._dataset import Nodes, is_weighted, load_nodes
from ._files import add_file_options, has_node_table
from ._fingerprint import is_symmetric
from ._job import add_job_arguments, launch
from ._network import Network
from ._outputs import add_output_options, check_outputs, write_outputs
from ._scaling import Scaling
from ._settings import load_settings, reading_as_saved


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
    args = _as_trained(reading_as_saved(mesh, args, settings, labelled=False), settings)
    nodes, symmetric = load_nodes(args, labelled=False), settings["symmetric"]
    if gs.io.is_sharded(args.file) and symmetric not in (None, is_symmetric(nodes)):
        raise ValueError(
            f"the model was trained on {'an undirected' if symmetric else 'a directed'} graph, but "
            f"the one in {args.file} is not; partition it {'with' if symmetric else 'without'} "
            "--undirected, or pass its files"
        )
    if args.model == "gcn" and settings["weighted"] not in (None, is_weighted(nodes)):
        raise ValueError(
            f"the model was trained {'with' if settings['weighted'] else 'without'} edge weights, "
            f"but {args.file} is read the other way; name the same columns in --columns"
        )
    x = _in_order(args, nodes, settings.get("features"))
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
    if has_node_table(args):
        given["feature_columns"] = args.feature_columns or settings.get("features")
        given["precise"] = settings.get("precise")
        given |= {"classes": [], "split_column": ""}  # not needed, and so never in doubt
    return argparse.Namespace(**vars(args) | given)


def _in_order(args: argparse.Namespace, nodes: Nodes, trained_on: list[str] | None) -> Tensor:
    """The features. As in the reader, a name's case and punctuation may differ."""
    if not trained_on or not nodes.feature_names:
        return nodes.x
    known = {_plain(name): name for name in trained_on}
    names = [n if n in trained_on else known.get(_plain(n), n) for n in nodes.feature_names]
    if names == trained_on:
        return nodes.x
    if sorted(names) != sorted(trained_on) or nodes.x.shape[1] != len(trained_on):
        raise ValueError(
            f"the model takes the features {trained_on}, but {args.node_data or args.file} gives "
            f"{list(nodes.feature_names)}; give the columns those names, and read or partition "
            "the table with those as --feature-columns"
        )
    return nodes.x[:, [names.index(name) for name in trained_on]]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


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
