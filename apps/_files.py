"""The options of every command that takes a graph file."""

import argparse
from pathlib import Path
from typing import Any

import gnnscatter as gs

from ._job import count

_ROLES = ("id", "label", "split", "owner")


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
    if nodes:
        add(
            "--node-data",
            metavar="FILE",
            help="a CSV or Parquet table with id, label, split and features; or an .npz",
        )
        for role in _ROLES[:3]:
            add(f"--{role}-column", metavar="NAME", help=f"in that table (default: {role})")
        add("--feature-columns", type=_names, metavar="A,B,...", help="default: all other numbers")


def file_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `gs.read_graph`."""
    given = vars(args)
    named = {role: given.get(f"{role}_column") for role in _ROLES}
    named["features"] = given.get("feature_columns")
    options = {
        name: given.get(name)
        for name in ("columns", "relabel", "undirected", "num_nodes", "node_data")
    }
    return options | {"node_columns": gs.io.NodeColumns(**named) if any(named.values()) else None}


def read_file(path: str | Path, args: argparse.Namespace) -> gs.io.GraphData:
    return gs.read_graph(path, **file_options(args))


def check_options_for_shards(path: str | Path, args: argparse.Namespace) -> None:
    for name, value in file_options(args).items():
        if value and name != "node_data":
            flag = "the columns' names" if name == "node_columns" else f"--{name.replace('_', '-')}"
            raise ValueError(
                f"shards are loaded as they were written, and {path} holds shards; pass {flag} to "
                "`gnnscatter partition`, and leave it out here"
            )


def _names(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _columns(text: str) -> list[int | str]:
    return [int(word) if word.isdecimal() else word for word in _names(text)]
