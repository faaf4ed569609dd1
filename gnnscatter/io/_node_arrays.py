"""Features, labels and splits from an `.npz` archive, matched to a graph's nodes by id."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._data import SPLITS
from .formats import NODE_ARRAYS, load_arrays, node_fields


def rows_in(path: Path) -> int:
    """How many nodes it has by position, or 0."""
    arrays = load_arrays(path, ("y", "id")) or load_arrays(path, ("x",))
    return 0 if "id" in arrays else next((len(a) for a in arrays.values() if a.ndim), 0)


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
    ids = numbers if ids is None else np.asarray(ids)
    if "id" in arrays:
        import pandas as pd

        if not (index := pd.Index(arrays["id"].ravel().astype(str))).is_unique:
            raise ValueError(
                f"{path}: each id must have one row, but {index[index.duplicated()][0]!r} has two"
            )
        ids = numbers + first_id if ids is numbers else ids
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
            f"{ids[places.argmin()]} has none among the {rows:,}"
        )
    fields, mine = node_fields(str(path), arrays, rows), torch.from_numpy(places)
    return {
        name: torch.isin(mine, value).nonzero().view(-1) if name in SPLITS else value[mine]
        for name, value in fields.items()
    }
