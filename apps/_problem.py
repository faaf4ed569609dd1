"""What `train` learns from: the scaled features, the task and the split."""

import argparse
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gnnscatter as gs

from ._dataset import Nodes, load_nodes, mask_of
from ._files import has_node_table
from ._fingerprint import fingerprints, is_symmetric
from ._job import say
from ._scaling import Scaling, fit_scaling
from ._tasks import Classification, Regression, Task, choose_task, numbers_of, targets_of


class Dataset(NamedTuple):
    nodes: Nodes
    scaling: Scaling  # which `nodes.x` has had
    task: Task
    train: Tensor  # masks over the nodes
    val: Tensor
    test: Tensor
    fingerprints: dict[str, int]  # only for a checkpoint
    facts: dict[str, bool]  # likewise: what `predict` must know of the data


def load_dataset(
    mesh: gs.Mesh, args: argparse.Namespace, saved: dict[str, Any] | None = None
) -> Dataset:
    """Collective. What the flags leave open is as in the `saved` settings, if a run resumes."""
    nodes, saved = load_nodes(args, labelled=True), saved or {}
    assert nodes.y is not None
    if (columns := nodes.y.shape[1:].numel()) != 1:
        raise ValueError(f"y must hold one label per node, but has {columns} columns; keep one")
    y = nodes.y.flatten()
    values = numbers_of(y, nodes.label_names)
    if not (y >= 0 if values is None else ~values.isnan()).any():
        raise ValueError("training needs labels, but no node has one; check --label-column")
    name = args.task or saved.get("--task") or choose_task(nodes, y, values)
    task: Task
    if name == Classification.name:
        masks = _split(mesh, args, nodes, y >= 0)
        task = Classification(y, masks[0], nodes.label_names)
    elif values is None:
        raise ValueError(
            f"a regression needs numbers as labels, but these are text: {nodes.label_names!s:.80}; "
            "write plain numbers, and name those that mean no label in --unlabelled"
        )
    else:
        from_arrays = nodes.feature_names is None or (args.node_data and not has_node_table(args))
        values = targets_of(y, values, bool(nodes.label_names) or not from_arrays)
        masks = _split(mesh, args, nodes, ~values.isnan())
        task = Regression(values, masks[0], saved.get("target") and Scaling(*saved["target"]))
    marks = fingerprints(nodes, masks) if args.checkpoint else {}
    # Sums round differently on other ranks, so a resumed run keeps its own statistics.
    if saved and args.scaling in ("auto", saved["--scaling"]) and saved["data"] in ({}, marks):
        scaling = Scaling(*saved["scaling"])
    else:
        measured = args.scaling == "auto" and name == Regression.name
        scaling = fit_scaling("columns" if measured else args.scaling, nodes.x, masks[0])
    precise = nodes.x.dtype == torch.float64
    facts = {"symmetric": is_symmetric(nodes), "precise": precise} if args.checkpoint else {}
    train, val, test = masks
    nodes = nodes._replace(x=scaling.apply(nodes.x))
    return Dataset(nodes, scaling, task, train, val, test, marks, facts)


def _split(mesh: gs.Mesh, args: argparse.Namespace, nodes: Nodes, labelled: Tensor) -> list[Tensor]:
    """Collective. The masks of the labelled nodes for training, validation and the test."""
    masks, count = nodes.splits, len(nodes.x)
    if masks is None:
        say(mesh, "the file has no split: taking 60%, 20% and 20% of the nodes at random")
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        lists = order.tensor_split([count * 3 // 5, count * 4 // 5])
        masks = [mask_of(nodes.x, each) for each in lists]
    train, val, test = (mask & labelled for mask in masks)
    if not train.any() or not (test.any() or args.predictions or args.embeddings):
        raise ValueError(
            "the train and the test split must each have a labelled node, but have "
            f"{int(train.sum()):,} and {int(test.sum()):,}; complete the split, or leave it out"
        )
    if shared := int((train & test).sum()):
        raise ValueError(
            f"no test node may be trained on, but {shared:,} are in both splits; take them from one"
        )
    return [train, val, test]
