"""`gnnscatter partition`: split a graph file into a shard per rank."""

import argparse
from pathlib import Path

import gnnscatter as gs

from ._files import add_file_options, file_options
from ._job import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a graph file or a dataset's folder"
    )
    parser.add_argument(
        "--parts", type=count, required=True, metavar="N", help="the size of a graph group"
    )
    parser.add_argument(
        "--ranks-per-host",
        type=count,
        metavar="N",
        help="with metis or streaming, cut between the hosts first; default: one host",
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="a folder that is new, empty or holds shards to replace",
    )
    parser.add_argument(
        "--partitioner",
        choices=("metis", "streaming", "balanced", "even"),
        default="metis",
        help="default: metis, which alone holds the edges in memory",
    )
    parser.add_argument(
        "--owner-column",
        metavar="NAME",
        help="the node table's column with each node's part, in place of a partitioner",
    )
    add_file_options(parser)


def run(args: argparse.Namespace) -> None:
    options = file_options(args) | {"ranks_per_host": args.ranks_per_host}
    made = gs.io.partition_file(
        args.file, args.out, args.parts, args.partitioner, progress=True, **options
    )
    print(f"{'part':>6}{'nodes':>15}{'edges':>15}{'cut':>15}{'halo':>15}")
    for part, counts in enumerate(zip(made.nodes, made.edges, made.cut, made.halo, strict=True)):
        print(f"{part:6}" + "".join(f"{count:15,}" for count in counts))
    cut, edges = sum(made.cut), sum(made.edges)
    print(f"cut: {cut:,} of {edges:,} edges ({cut / max(edges, 1):.2%})")
    print(f"halo: {sum(made.halo):,} rows, at most {max(made.halo):,} in one part")
    print(f"balance: {made.balance:.3f} (the largest part's nodes + edges, over the mean)")
    print(f"wrote {args.out}")
