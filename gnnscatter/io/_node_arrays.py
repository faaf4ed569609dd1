"""Features, labels and splits from an `.npz` archive, matched to a graph's nodes by id."""

from __future__ import annotations

import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._data import SPLITS, GraphData
from .formats import NODE_ARRAYS, load_arrays, node_fields


def rows_in(path: Path) -> int:
    """How many nodes it has, or 0."""
    arrays = load_arrays(path, ("y", "id")) or load_arrays(path, ("x",))
    return next((len(a) for a in arrays.values() if a.ndim), 0)


def with_lone_nodes(graph: GraphData, path: Path) -> GraphData:
    """A relabelled edge list, and in their places the nodes that only the array `id` names."""
    ids = graph.original_ids.tolist()
    listed = load_arrays(path, ("id",)).get("id", np.empty(0)).ravel().astype(str).tolist()
    if not (lone := set(listed) - set(map(str, ids))):
        return graph
    is_text = any(isinstance(each, str) for each in ids[:1]) or not all(
        re.fullmatch(r"0|-?[1-9][0-9]{0,19}", each) for each in lone
    )
    every = np.array(list(map(str if is_text else int, [*ids, *lone])), object)
    every, numbers = np.unique(every, return_inverse=True)
    fits = not is_text and -(2**63) <= every[0] <= every[-1] < 2**63
    return dataclasses.replace(
        graph,
        edge_index=torch.from_numpy(numbers)[graph.edge_index],
        num_nodes=len(every),
        original_ids=torch.from_numpy(every.astype(np.int64)) if fits else every,
    )


def read_node_arrays(
    path: Path, count: int, numbers: NDArray, ids: Any, first_id: int
) -> dict[str, Tensor]:
    """The rows of some of a graph's `count` nodes, and the splits as places among those.

    `numbers` are those nodes' numbers, and `ids` what the graph's file called them, or None
    if it counts them from `first_id`.
    """
    arrays = load_arrays(path, (*NODE_ARRAYS, "id"))
    for split in SPLITS:  # whole numbers may come as floats
        if split in arrays and arrays[split].dtype.kind == "f" and not (arrays[split] % 1).any():
            arrays[split] = arrays[split].astype(np.int64)
    per_node = (array for name, array in arrays.items() if name not in SPLITS and array.ndim)
    rows = next(map(len, per_node), count)
    numbered, fix = ids is None, "add its row"
    ids = numbers if ids is None else np.asarray(ids)
    if "id" in arrays:
        import pandas as pd

        if not (index := pd.Index(arrays["id"].ravel().astype(str))).is_unique:
            raise ValueError(
                f"{path}: each id must have one row, but {index[index.duplicated()][0]!r} has two"
            )
        if numbered:
            ids = numbers + first_id
            fix += ", or if an edge list's ids skip it, pass relabel=True or --relabel"
        places = index.get_indexer(ids.astype(str))
    elif rows != count and ids is not numbers and ids.dtype.kind == "i":
        places = np.where(ids < rows, ids, -1)
    else:
        places, rows = numbers, count
        if not np.array_equal(ids, numbers):
            raise ValueError(
                f"{path}: the nodes are relabelled, so its rows must say whose they are, but it "
                "has no array id; add one, as in numpy.savez(path, id=ids, x=x), or use a table"
            )
    if len(places) and places.min() < 0:
        raise ValueError(
            f"{path}: each node must have a row, by its id or in the array id, but "
            f"{ids[places.argmin()]} has none among the {rows:,}; {fix}"
        )
    if "id" in arrays and rows > count:
        warnings.warn(f"{path}: {rows - count:,} ids are no nodes, and are not read", stacklevel=1)
    fields, mine = node_fields(str(path), arrays, rows), torch.from_numpy(places)
    return {
        name: torch.isin(mine, value).nonzero().view(-1) if name in SPLITS else value[mine]
        for name, value in fields.items()
    }
