"""A reader for each format of graph file."""

from ._edge_list import read_edge_list
from ._matrix_market import BANNER, read_matrix_market
from ._metis import read_metis
from ._npz import check_ids, load_arrays, read_npz
from ._ogb import read_ogb
from ._text import OPENERS, open_text

__all__ = [
    "BANNER",
    "OPENERS",
    "check_ids",
    "load_arrays",
    "open_text",
    "read_edge_list",
    "read_matrix_market",
    "read_metis",
    "read_npz",
    "read_ogb",
]
