"""`gnnscatter partition`: split a graph file into a shard per rank."""

import argparse
from pathlib import Path

import gnnscatter as gs

from ._job import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a graph file or an OGB folder")
    parser.add_argument(
        "--parts", type=count, required=True, metavar="N", help="the size of a graph group"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="a folder that is new, empty or holds shards to replace",
    )
    parser.add_argument(
        "--partitioner", choices=("metis", "balanced", "even"), default="metis", help="(metis)"
    )
    add_file_options(parser)


def add_file_options(parser: argparse.ArgumentParser) -> None:
    """The options of `read_file`, for every command that takes a graph file."""
    options = parser.add_argument_group("reading a graph file")
    options.add_argument(
        "--columns",
        type=_columns,
        metavar="SRC,DST[,WEIGHT]",
        help="an edge list's columns, by name or by position from 0",
    )
    options.add_argument(
        "--relabel", action="store_true", help="number an edge list's nodes without gaps"
    )
    options.add_argument(
        "--undirected", action="store_true", help="add the reverse of each edge that has none"
    )


def read_file(path: str | Path, args: argparse.Namespace) -> gs.io.GraphData:
    return gs.read_graph(
        path, columns=args.columns, relabel=args.relabel, undirected=args.undirected
    )


def run(args: argparse.Namespace) -> None:
    made = gs.io.write_shards(read_file(args.file, args), args.out, args.parts, args.partitioner)
    print(f"{'part':>6}{'nodes':>15}{'edges':>15}{'cut':>15}{'halo':>15}")
    for part, counts in enumerate(zip(made.nodes, made.edges, made.cut, made.halo, strict=True)):
        print(f"{part:6}" + "".join(f"{count:15,}" for count in counts))
    cut, edges = sum(made.cut), sum(made.edges)
    print(f"cut: {cut:,} of {edges:,} edges ({cut / max(edges, 1):.2%})")
    print(f"halo: {sum(made.halo):,} rows, at most {max(made.halo):,} in one part")
    print(f"balance: {made.balance:.3f} (the largest part's nodes + edges, over the mean)")
    print(f"wrote {args.out}")


def _columns(text: str) -> list[int | str]:
    return [int(word) if word.isdecimal() else word for word in map(str.strip, text.split(","))]
