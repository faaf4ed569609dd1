"""`gnnscatter bench`: time an operation, a layer or a GCN, and check the result."""

import argparse
import json
from pathlib import Path

from gnnscatter.launch import rank_and_size

from .._files import add_file_options
from .._job import add_job_arguments, count, is_writer, launch
from ._layers import KINDS as LAYER_KINDS
from ._measure import measure

_FORMAT = {"format": "gnnscatter-bench", "version": 1}


def _counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("case", choices=["gather", "scatter", "gcn", "ring", *LAYER_KINDS])
    add("--graph", default="uniform", help="uniform, rmat, grid, a graph file or shards")
    add("--dtype", default="float32", choices=["float64", "float32", "bfloat16", "float16"])
    add("--mini-batch-size", type=count, help="samples per step (default: one per replica)")
    add("--num-epochs", type=count, default=10, help="timed steps, each forward and backward")
    add("--compare", action="store_true", help="time baselines in the same run")
    add("--json", type=Path, metavar="FILE", help="write the figures to this file")
    add("--plot", type=Path, metavar="FILE.png", help="draw the comparison and the scaling")
    add = parser.add_argument_group("gather and scatter").add_argument
    add("--num-rows", type=count, help="input rows (default: 131072; for scatter, 2097152)")
    add("--num-cols", type=count, default=64)
    add("--out-rows", type=count, help="output rows (default: 2097152; for scatter, 131072)")
    add = parser.add_argument_group("gcn, mlp, filter and attention").add_argument
    add("--num-vertices", type=count, default=1 << 17)
    add("--num-edges", type=count, help="default: 16 per vertex")
    add("--num-features", type=count, default=64)
    add("--num-layers", type=count, default=3, help="for gcn")
    add_file_options(parser, nodes=False)
    add_job_arguments(parser, ranks=_counts)
    add = parser.add_argument_group("as in LBANN").add_argument
    add("--nodes", type=count, help="hosts; more than one needs torchrun")
    add("--procs-per-node", type=count, help="ranks on each")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--enable-distconv", action="store_true", help="partition the graph (the default)")
    add("--disable-distconv", action="store_true", help="data parallel only")


def _ranks_as_in_lbann(args: argparse.Namespace) -> list[int]:
    hosts, (_, joined) = args.nodes or 1, rank_and_size() or (0, None)
    each = args.procs_per_node or (joined // hosts if joined else None)
    if hosts > 1 and not joined:
        raise ValueError(
            f"--nodes is {hosts}, but this command starts ranks on one host only; run it on each "
            f"under `torchrun --nnodes {hosts} --nproc-per-node {each or 1} --no-python`"
        )
    if each and args.ranks not in (None, [hosts * each]):
        raise ValueError(
            f"--nodes and --procs-per-node make {hosts * each} ranks; leave --ranks out"
        )
    return [hosts * each] if each else args.ranks


def run(args: argparse.Namespace) -> None:
    if args.nodes or args.procs_per_node:
        args.ranks = _ranks_as_in_lbann(args)
    if args.disable_distconv:
        if args.graph_parallel not in (None, 1):
            raise ValueError(
                f"--disable-distconv means --graph-parallel 1, but that is {args.graph_parallel}; "
                "give only one of them"
            )
        args.graph_parallel = 1
    for path in filter(None, (args.json, args.plot)):  # before minutes of work, not after
        if not path.parent.is_dir():
            raise ValueError(f"{path} must be in a folder that exists; create {path.parent}")
    if args.plot:
        from ._plot import plot
    sweep = args.ranks or [None]
    bind = not (args.compare and args.case == "gcn")  # one rank runs PyG on all ranks' cores
    runs = [launch(measure, args, ranks, apart=len(sweep) > 1, bind=bind) for ranks in sweep]
    if not is_writer():
        return
    if len(runs) > 1:
        ring = runs[0].get("packets_per_gather") is not None
        print(
            f"\n{'ranks':>5}{'ms':>10}{'M edges/s':>11}{'speed-up':>10}{'peak MiB':>10}"
            + f"{'packets':>9}" * ring
        )
        for one in runs:
            speed = one["edges_per_second"]
            print(
                f"{one['ranks']:5}{one['seconds'] * 1e3:10.1f}{speed / 1e6:11.1f}"
                f"{speed / runs[0]['edges_per_second']:10.2f}{max(one['peak_bytes']) / 2**20:10.0f}"
                + (f"{max(one['packets_per_gather']):9.1f}" if ring else "")
            )
    if args.json:
        args.json.write_text(json.dumps(_FORMAT | {"runs": runs}, indent=2) + "\n")
    if args.plot:
        plot(runs, args.plot)
