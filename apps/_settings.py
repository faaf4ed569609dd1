"""What a checkpoint of `train` records besides the model, for resuming and for `predict`."""

import argparse
from pathlib import Path
from typing import Any

import gnnscatter as gs

from ._dataset import is_weighted
from ._files import has_node_table, is_edge_list
from ._job import say
from ._problem import Dataset

_FLAGS = ("model", "layers", "hidden", "dropout", "lr", "weight_decay", "seed")
_OF_EDGES = ("columns", "relabel")
_OF_LABELS = ("label_column", "split_column", "unlabelled", "classes")
_OF_NODES = ("id_column", "feature_columns")
_READING = (*_OF_EDGES, *_OF_LABELS, *_OF_NODES, "encoding", "decimal", "undirected")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# How the files were read shows in the data, and shards have no such flags.
_NOT_COMPARED = (
    *map(_flag, _READING),
    *("data", "weighted", "symmetric", "precise", "scaling", "target"),
)


def settings_of(args: argparse.Namespace, data: Dataset, saved: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run must share with the saved one. The job's shape may change."""
    labels, features = data.nodes.label_names, data.nodes.feature_names
    flags = {_flag(name): vars(args)[name] for name in (*_FLAGS, *_READING)}
    if gs.io.is_sharded(args.file):
        flags |= {flag: saved[flag] for flag in map(_flag, _READING) if flag in saved}
    return {
        **flags,
        **data.facts,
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
    first["symmetric"] = saved.get("--undirected") or None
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


def reading_as_saved(
    mesh: gs.Mesh, args: argparse.Namespace, saved: dict[str, Any], labelled: bool
) -> argparse.Namespace:
    """The flags that are not given are the run's, so that its files are read as they were."""
    if not saved or gs.io.is_sharded(args.file):
        return args
    names = ["encoding", "decimal", "undirected"]
    if is_edge_list(args.file):
        names += _OF_EDGES if args.num_nodes is None else ["columns"]
    if has_node_table(args):
        names += _OF_NODES + _OF_LABELS * labelled
    flags = saved | {"--undirected": saved["symmetric"]}
    taken = {
        name: flags[_flag(name)]
        for name in names
        if vars(args)[name] in (None, False) and flags.get(_flag(name)) not in (None, False)
    }
    if taken:
        say(mesh, f"as in the checkpoint: {' '.join(_shown(*each) for each in taken.items())}")
    # Without fingerprints, nothing else would show that a column is no longer the weight.
    taken["weight_must_be_clear"] = saved["--model"] == "gcn" and not saved["data"]
    return argparse.Namespace(**vars(args) | taken)


def _shown(name: str, value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return _flag(name) if value is True else f"{_flag(name)}={text:.60}"
