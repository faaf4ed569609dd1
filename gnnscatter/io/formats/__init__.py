"""A reader for each format of graph file."""

import importlib
from typing import Any

from ._node_columns import NodeColumns
from ._npz import NODE_ARRAYS, check_ids, load_arrays, node_fields, read_npz

# These import pandas, which is slow, so each is loaded at its first use.
_LATER = {
    "_dimacs": ("read_dimacs",),
    "_edge_list": ("Block", "DoubtfulFile", "EdgeList", "read_edge_list"),
    "_matrix_market": ("BANNER", "read_matrix_market"),
    "_metis": ("read_metis",),
    "_node_table": ("NodeTable",),
    "_ogb": ("read_ogb",),
    "_text": ("OPENERS", "open_text"),
    "_tu": ("read_tu", "tu_prefix"),
}
__all__ = ["NODE_ARRAYS", "NodeColumns", "check_ids", "load_arrays", "node_fields", "read_npz"]


def __getattr__(name: str) -> Any:
    for module, names in _LATER.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(name)
