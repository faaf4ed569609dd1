"""What a checkpoint of `train` records besides the model, for resuming and for `predict`."""

import argparse
from pathlib import Path
from typing import Any

import gnnscatter as gs

from ._dataset import is_weighted
from ._problem import Dataset

_FLAGS = ("model", "layers", "hidden", "dropout", "lr", "weight_decay", "seed", "undirected")
# The direction shows in the edges, and shards have no flag. The others show in the data.
_NOT_COMPARED = (
    "--undirected",
    "--classes",
    "--feature-columns",
    "data",
    "weighted",
    "scaling",
    "target",
)


def settings_of(args: argparse.Namespace, data: Dataset) -> dict[str, Any]:
    """What a resumed run must share with the saved one. The job's shape may change."""
    labels, features = data.nodes.label_names, data.nodes.feature_names
    return {f"--{name.replace('_', '-')}": vars(args)[name] for name in _FLAGS} | {
        "--classes": args.classes,
        "--feature-columns": args.feature_columns,
        "--task": data.task.name,
        "--scaling": data.scaling.kind,
        "nodes": len(data.nodes.x),
        "edges": int(data.nodes.edge_index.size(1)),
        "labels": labels and list(labels),
        "features": features and list(features),
        "data": data.fingerprints,
        "weighted": is_weighted(data.nodes),
        "scaling": list(data.scaling),
        "target": data.task.scaling and list(data.task.scaling),
    }


def load_settings(folder: Path) -> dict[str, Any]:
    """Collective. The first checkpoints lack some, which are filled in as those runs had them."""
    saved = gs.load(folder, {"settings": None})["settings"]
    kind = "none" if saved.get("--raw-features") else "rows"
    first: dict[str, Any] = {
        "--model": "gcn",
        "--task": "classification",
        "--scaling": kind,
        "scaling": [kind],
    }
    first |= {"--classes": saved.get("labels"), "--feature-columns": saved.get("features")}
    return first | {"data": {}, "weighted": None, "target": None} | saved


def check_same_run(folder: Path, saved: dict[str, Any], settings: dict[str, Any]) -> None:
    fix = "or choose another --checkpoint"
    for name, value in settings.items():
        if name not in _NOT_COMPARED and saved.get(name, value) != value:
            raise ValueError(
                f"{folder} holds a run with {name} {saved[name]}, but this one has {value}; "
                f"repeat that run's arguments, {fix}"
            )
    if other := [name for name, mark in saved["data"].items() if mark != settings["data"][name]]:
        raise ValueError(
            f"a run resumes only on the data that made it, but the one in {folder} had other "
            f"{' and '.join(other)}; pass that run's files, {fix}, or apply it with `predict`"
        )


def reading_as_saved(args: argparse.Namespace, saved: dict[str, Any]) -> argparse.Namespace:
    """So that the run's own files give the same classes, features and weights as they did."""
    if not saved:
        return args
    # Without fingerprints, nothing else would show that a column is no longer the weight.
    given = {"weight_must_be_clear": saved["--model"] == "gcn" and not saved["data"]}
    if has_node_table(args):
        given["classes"] = args.classes or saved["--classes"]
        given["feature_columns"] = args.feature_columns or saved["--feature-columns"]
    return argparse.Namespace(**vars(args) | given)


def has_node_table(args: argparse.Namespace) -> bool:
    is_table = args.node_data and not args.node_data.lower().endswith(".npz")
    return bool(is_table) and not gs.io.is_sharded(args.file)
