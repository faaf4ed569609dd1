"""What the subcommands share: flags for the job's shape, and starting or joining it."""

import argparse
import contextlib
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import gnnscatter as gs
from gnnscatter.launch import rank_and_size

_T = TypeVar("_T")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(text)


def add_job_arguments(parser: argparse.ArgumentParser, ranks: Callable[[str], Any] = count) -> None:
    add = parser.add_argument_group("the job").add_argument
    add("--ranks", type=ranks, help="local ranks to start (default: 1, or the launcher's)")
    add("--graph-parallel", type=count, help="ranks that share a graph (default: all)")
    add("--backend", default="auto", help="auto, nvshmem, shm, shm+torch or torch")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--timeout", type=float, default=600.0, help="seconds that a rank waits for another")
    add("--partitioner", default="balanced", choices=["even", "balanced", "metis"])
    add("--seed", type=int, default=0)


def is_writer() -> bool:
    """Not collective. Whether this process is the one that writes the command's files."""
    rank, _ = rank_and_size() or (0, None)
    return rank == 0


def launch(
    fn: Callable[[gs.Mesh, Any], _T],
    args: argparse.Namespace,
    ranks: int | None,
    apart: bool = False,
    bind: bool = True,
) -> _T:
    """This process's result of `fn(mesh, args)`, or rank 0's if the ranks are started here.

    One rank runs in this process, unless it must be `apart` from other runs.
    `bind` is as in `gs.spawn`.
    """
    options = {
        name: vars(args)[name] for name in ("graph_parallel", "backend", "device", "timeout")
    }
    _, joined = rank_and_size() or (0, None)
    if joined and ranks not in (None, joined):
        raise ValueError(
            f"--ranks is {ranks}, but the launcher started {joined}; leave --ranks out"
        )
    if not joined and (apart or ranks not in (None, 1)):
        return gs.spawn(fn, ranks or 1, args, bind=bind, **options)[0]
    mesh = gs.init(**options)
    try:
        result = fn(mesh, args)
    except BaseException:
        if mesh.size == 1:  # among others, exit at once: a shutdown would wait for them
            gs.shutdown()
        raise
    gs.shutdown()
    return result


@contextlib.contextmanager
def noting_sigterm(wanted: bool) -> Iterator[list[int]]:
    """Within it, a SIGTERM is only added to the list, and passed on to the ranks started here."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        for rank in multiprocessing.active_children():
            rank.terminate()

    if not wanted or threading.current_thread() is not threading.main_thread():
        yield received
        return
    before = signal.signal(signal.SIGTERM, note)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before)


def say(mesh: gs.Mesh, text: str) -> None:
    if mesh.rank == 0:
        print(text, flush=True)
