"""Choosing the reader for a graph file."""

import os
from pathlib import Path

from ._data import GraphData
from ._npz import read_npz


def read_graph(path: str | os.PathLike[str]) -> GraphData:
    """Read a whole graph into this process. Not collective."""
    return read_npz(Path(path))
