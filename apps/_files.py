"""The options of every command that takes a graph file."""

import argparse
import csv
import re
from pathlib import Path
from typing import Any

import gnnscatter as gs

from ._job import count

_ROLES = ("id", "label", "split", "owner")
_NO_EDGE_LISTS = {".npz", ".mtx", ".mm", ".graph", ".metis", ".gr"}


def add_file_options(parser: argparse.ArgumentParser, nodes: bool = True) -> None:
    add = parser.add_argument_group("reading a graph file").add_argument
    add(
        "--columns",
        type=_columns,
        metavar="SRC,DST[,WEIGHT]",
        help="an edge list's columns, by name or by position from 0",
    )
    add("--relabel", action="store_true", help="number an edge list's nodes without gaps")
    add("--undirected", action="store_true", help="add the reverse of each edge that has none")
    add("--num-nodes", type=count, metavar="N", help="if the last nodes have no edges")
    add("--encoding", help='of text files (default: utf-8); Excel\'s "Unicode text" is utf-16')
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , if 1.125 leaves it in doubt")
    if nodes:
        add(
            "--node-data",
            metavar="FILE",
            help="a CSV or Parquet table with id, label, split and features; or an .npz",
        )
        for role in _ROLES[:3]:
            add(f"--{role}-column", metavar="NAME", help=f"in that table (default: {role})")
        add("--feature-columns", type=_names, metavar="A,B,...", help="default: all other numbers")
        add(
            "--unlabelled",
            type=_names,
            metavar="A,B,...",
            help="the labels that mean none, besides an empty cell (default: NA, NaN and the like)",
        )
        add("--classes", type=_names, metavar="A,B,...", help="all classes, exactly as written")


def file_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `gs.read_graph`."""
    given = vars(args)
    named = {role: given.get(f"{role}_column") for role in _ROLES}
    named["features"] = given.get("feature_columns")
    named |= {name: given.get(name) for name in ("unlabelled", "classes")}
    options = {
        name: given.get(name)
        for name in ("columns", "relabel", "undirected", "num_nodes", "node_data", "decimal")
    }
    if given.get("encoding"):
        options["encoding"] = given["encoding"]
    has_names = any(value is not None for value in named.values())
    return options | {"node_columns": gs.io.NodeColumns(**named) if has_names else None}


def read_file(path: str | Path, args: argparse.Namespace) -> gs.io.GraphData:
    return gs.read_graph(path, **file_options(args))


def has_node_table(args: argparse.Namespace) -> bool:
    is_table = args.node_data and not str(args.node_data).lower().endswith(".npz")
    return bool(is_table) and not gs.io.is_sharded(args.file)


def is_edge_list(path: str | Path) -> bool:
    name = Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", str(path).lower()))
    return name.suffix not in _NO_EDGE_LISTS and not Path(path).is_dir()


def check_options_for_shards(path: str | Path, args: argparse.Namespace) -> None:
    for name, value in file_options(args).items():
        if value and name != "node_data":
            flag = "the table's flags" if name == "node_columns" else f"--{name.replace('_', '-')}"
            raise ValueError(
                f"shards are loaded as they were written, and {path} holds shards; pass {flag} to "
                "`gnnscatter partition`, and leave it out here"
            )


def _names(text: str) -> list[str]:
    """As in a row of CSV, so that a name with a comma can be quoted."""
    return [word.strip() for word in next(csv.reader([text], skipinitialspace=True))]


def _columns(text: str) -> list[int | str]:
    return [int(word) if word.isdecimal() else word for word in _names(text)]
