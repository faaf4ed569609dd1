"""A graph with its features and labels, spread over the graph group."""

import argparse
import dataclasses
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gnnscatter as gs

from ._files import check_options_for_shards, read_file

_SPLITS = ("train_idx", "val_idx", "test_idx")


class Nodes(NamedTuple):
    """DistTensors. `ids` are the file's: one too, or else this rank's in an array of objects."""

    edge_index: Tensor
    x: Tensor
    y: Tensor | None
    splits: list[Tensor] | None  # masks
    ids: Any
    label_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None


def load_nodes(args: argparse.Namespace, labelled: bool) -> Nodes:
    """Collective. The features are not yet scaled."""
    if sharded := gs.io.is_sharded(args.file):
        check_options_for_shards(args.file, args)
        data: Any = gs.io.load_shard(args.file, args.node_data)
        count = data.graph.num_nodes
    else:
        with gs.comm.checking():
            data = _read_precisely(args) if vars(args).get("precise") else _read(args)
        count = data.num_nodes
    if not isinstance(count, int):
        raise ValueError(f"a GCN needs one set of nodes, but {args.file} is bipartite: {count}")
    _check_has_rows(data, args, labelled)
    data = gs.distribute(data, args.partitioner)
    x, edge_index, ids = data.x, data.edge_index, data.original_ids
    if ids is None:
        ids = edge_index.node_ids + data.first_id
    elif not sharded and not isinstance(ids, Tensor):
        ids = ids[edge_index.node_ids.local.cpu().numpy()]
    weight = edge_index.edge_weight if args.model == "gcn" else None
    if weight is not None and (weight < 0).any():
        raise ValueError(
            f"a GCN needs weights of 0 or more, but {args.file} has negative ones; name only the "
            "source and the target in --columns, or pass --model sage, which uses no weights"
        )
    lists = [getattr(data, name) for name in _SPLITS]
    x = x.unsqueeze(-1).flatten(1)
    if not x.isfinite().all():
        raise ValueError(
            f"features must be finite, but {int((~x.isfinite()).sum()):,} are not; fill them in"
        )
    return Nodes(
        edge_index,
        x,
        data.y,
        None if all(each is None for each in lists) else [mask_of(x, each) for each in lists],
        ids,
        data.label_names,
        data.feature_names,
    )


def mask_of(x: Tensor, chosen: Tensor | None) -> Tensor:
    """Collective. Which rows of `x` are among the chosen ones."""
    mask = x.new_zeros(x.size(0), dtype=torch.bool)
    if chosen is not None:
        mask[chosen] = True
    return mask


def is_weighted(nodes: Nodes) -> bool:
    return nodes.edge_index.edge_weight is not None  # type: ignore[attr-defined]


def _read(args: argparse.Namespace) -> gs.io.GraphData:
    if not vars(args).get("weight_must_be_clear"):
        return read_file(args.file, args)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "no weight is read")
        try:
            return read_file(args.file, args)
        except UserWarning as warning:
            raise ValueError(f"the checkpoint may have used weights, but {warning}") from None


def _read_precisely(args: argparse.Namespace) -> gs.io.GraphData:
    """With float64 features, whether or not these nodes alone would call for them."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        data = _read(args)
    finally:
        torch.set_default_dtype(usual)
    weight = data.edge_weight
    return dataclasses.replace(data, edge_weight=None if weight is None else weight.to(usual))


def _check_has_rows(data: Any, args: argparse.Namespace, labelled: bool) -> None:
    where = args.node_data or args.file
    if data.x is None:
        fix = "pass --node-data with a table of id, label and features, or with an .npz"
        if args.node_data:
            fix = "add columns of numbers, such as 0 or 1 for each category; in an .npz, add x"
        raise ValueError(f"a model needs features, but {where} has no features; {fix}")
    if labelled and data.y is None:
        fix = "pass --node-data with a table that has a column label, or with an .npz that has y"
        if data.feature_names:
            fix = f"name one of {list(data.feature_names[:20])} in --label-column"
        raise ValueError(f"training needs labels, but {where} has none; {fix}")
