"""The folder of a TUDataset: many small graphs, which are read as one."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
import torch

from .._data import GraphData
from ._fields import INT64, float_dtype
from ._npz import from_arrays
from ._text import read_numbers, real_numbers, whole_numbers


def tu_prefix(folder: Path) -> str | None:
    """The start of its files' paths, if it is such a folder or has one as `raw`."""
    found = [*folder.glob("*_graph_indicator.txt"), *folder.glob("raw/*_graph_indicator.txt")]
    return str(found[0]).removesuffix("graph_indicator.txt") if len(found) == 1 else None


def read_tu(prefix: str) -> GraphData:
    def path(name: str) -> Path:
        return Path(f"{prefix}{name}.txt")

    batch = read_numbers(path("graph_indicator"), whole_numbers("a graph", 1, INT64), np.int64, 1)
    nodes = len(batch)
    edges = read_numbers(path("A"), whole_numbers("a node", 1, nodes), np.int64, 2).T - 1
    arrays = {"edge_index": edges, "num_nodes": np.array(nodes)}
    if path("node_attributes").exists():
        arrays["x"] = read_numbers(
            path("node_attributes"), real_numbers, float_dtype(), None, nodes
        )
    if path("node_labels").exists():
        label = whole_numbers("a label", -INT64, INT64)
        arrays["y"] = read_numbers(path("node_labels"), label, np.int64, None, nodes)
    data = from_arrays(prefix, arrays)
    return dataclasses.replace(data, batch=torch.from_numpy(batch[:, 0] - 1), first_id=1)
