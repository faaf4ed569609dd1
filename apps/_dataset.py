"""This rank's part of a node classification task."""

import argparse
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import gnnscatter as gs

from ._job import say
from .partition import read_file

_SPLITS = ("train_idx", "val_idx", "test_idx")
_FIELDS = ("x", "y", *_SPLITS)


class Dataset(NamedTuple):
    graph: gs.DistGraph
    x: Tensor
    y: Tensor
    classes: int
    train: Tensor  # masks over this rank's nodes
    val: Tensor
    test: Tensor


def load_dataset(mesh: gs.Mesh, args: argparse.Namespace) -> Dataset:
    """Collective."""
    if gs.io.is_sharded(args.file):
        for flag in ("columns", "relabel", "undirected"):
            if vars(args)[flag]:
                raise ValueError(
                    f"shards are loaded as they were written, and {args.file} holds shards; "
                    f"pass --{flag} to `gnnscatter partition`, and leave it out here"
                )
        shard = gs.io.load_shard(args.file)
        graph, fields = shard.graph, {name: getattr(shard, name) for name in _FIELDS}
        for name in _SPLITS:
            fields[name] = None if fields[name] is None else graph.node_ids[fields[name]]
    else:
        file = read_file(args.file, args)
        graph = gs.DistGraph.from_global(
            file.edge_index, file.num_nodes, file.edge_weight, args.partitioner
        )
        fields = _own_rows(graph, {name: getattr(file, name) for name in _FIELDS})
    if not isinstance(nodes := graph.num_nodes, int):
        raise ValueError(f"a GCN needs one set of nodes, but {args.file} is bipartite: {nodes}")
    if graph.edge_weight is not None and gs.comm.all_reduce((graph.edge_weight < 0).sum()):
        raise ValueError(f"a GCN needs weights of 0 or more, but {args.file} has negative ones")
    if args.node_data:
        fields |= _own_rows(graph, _read_node_data(args.node_data, nodes))
    if missing := [name for name in ("x", "y") if fields[name] is None]:
        raise ValueError(
            f"training needs features x and labels y, but {args.file} has no "
            f"{' and no '.join(missing)}; pass them with --node-data FILE.npz, a row per node"
        )
    if all(fields[name] is None for name in _SPLITS):
        say(mesh, "the file has no split: taking 60%, 20% and 20% of the nodes at random")
        order = torch.randperm(nodes, generator=torch.Generator().manual_seed(0))
        fields |= zip(_SPLITS, order.tensor_split([nodes * 3 // 5, nodes * 4 // 5]), strict=True)
    own = graph.node_ids
    splits = [own[:0] if fields[name] is None else fields[name].to(own) for name in _SPLITS]
    return _labelled(graph, fields["x"], fields["y"], [torch.isin(own, s) for s in splits])


def _read_node_data(path: str, nodes: int) -> dict[str, Tensor]:
    """A split may be a mask, as in a graph's own archive."""
    with np.load(path) as arrays:
        given = {name: torch.from_numpy(arrays[name]) for name in ("x", "y") if name in arrays}
        for split in _SPLITS:
            name = split if split in arrays else split.replace("idx", "mask")
            if name in arrays:
                given[split] = _node_list(path, name, arrays[name], nodes)
    return given


def _node_list(path: str, name: str, array: np.ndarray, nodes: int) -> Tensor:
    if array.dtype == bool or name.endswith("mask"):
        if array.shape == (nodes,):
            return torch.from_numpy(np.flatnonzero(array))
    elif array.ndim == 1 and ((array >= 0) & (array < nodes) & (array % 1 == 0)).all():
        return torch.from_numpy(array.astype(np.int64))
    raise ValueError(
        f"{path}: {name} must list nodes from 0 to {nodes - 1} or be a mask of the shape "
        f"[{nodes}], but is {np.array2string(array, threshold=8)} of the shape "
        f"{list(array.shape)}; save one split, and number the nodes as the graph does"
    )


def _own_rows(graph: gs.DistGraph, fields: dict[str, Any]) -> dict[str, Any]:
    """Splits stay as they are: lists of the file's node ids."""
    return {
        name: value if value is None or name in _SPLITS else graph.shard(value)
        for name, value in fields.items()
    }


def _labelled(graph: gs.DistGraph, x: Tensor, y: Tensor, masks: list[Tensor]) -> Dataset:
    """Collective. Nodes whose label is negative or NaN are in no split."""
    if y.shape[1:].numel() != 1:
        raise ValueError(f"y must hold one class per node, but has {y.shape[1:].numel()} columns")
    y = y.flatten()
    train, val, test = (mask & (y >= 0) for mask in masks)
    fractional = (y.double().nan_to_num().frac() != 0).any()
    y = y.nan_to_num(-1).long()
    top = torch.cat([y, y.new_zeros(1)]).max()
    facts = torch.stack([top, fractional.long(), train.any().long(), test.any().long()])
    facts = gs.comm.all_reduce(facts, reduce="max")
    if facts[1]:
        raise ValueError("y must hold class numbers, but holds fractions; train only classifies")
    if not facts[2:].all():
        raise ValueError("train_idx and test_idx must each name a node that has a label, but don't")
    return Dataset(
        graph, x.float().unsqueeze(-1).flatten(1), y, int(facts[0]) + 1, train, val, test
    )
