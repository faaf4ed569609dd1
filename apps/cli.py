"""The `gnnscatter` command. A subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "bench": "time gather, scatter or a GCN, and check the result",
    "train": "learn to predict a class or a number for each node",
    "predict": "apply a trained model to a graph",
    "partition": "split a graph file into a shard per rank",
    "doctor": "list the backends that can run here, and check them",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser("gnnscatter", description="Distributed graph neural networks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # importing torch takes seconds, which --help shouldn't
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    try:
        return args.run(args) or 0
    except (
        ValueError,
        TypeError,
        IndexError,
        OSError,
        ImportError,
        RuntimeError,
        MemoryError,
    ) as error:
        print(f"gnnscatter: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
