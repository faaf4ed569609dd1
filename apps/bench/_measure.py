"""One run of the benchmark, on every rank of a job."""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import gnnscatter as gs

from .._job import say
from ._case import Case
from ._gcn import Gcn
from ._indexed import Indexed
from ._layers import KINDS, Layer
from ._ring import Ring

_CASES: dict[str, Callable[..., Case]] = {"gcn": Gcn, "ring": Ring} | dict.fromkeys(KINDS, Layer)


def measure(mesh: gs.Mesh, args: argparse.Namespace) -> dict[str, Any]:
    """Collective. Print the figures, and return them as one entry of the JSON file's `runs`."""
    idle = _peak_bytes(mesh)
    case = _CASES.get(args.case, Indexed)(mesh, args)
    graph = "ring" if isinstance(case, Ring) else args.graph
    say(
        mesh,
        f"{args.case} on {graph}: {case.nodes:,} nodes, {case.edges:,} edges, width "
        f"{case.width}, batch {case.batch}, {args.dtype}; {mesh.data_size} x {mesh.graph_size} "
        f"ranks (data x graph) on {mesh.backend}, {mesh.device.type}",
    )
    with gs.profile() as setup:
        case.plan()
        say(mesh, "warming up (kernels are compiled once, then cached)")
        case.step()
    times = []
    with gs.profile() as profile:
        for epoch in range(1, args.num_epochs + 1):
            times.append(_timed(mesh, case.step))
            progress = case.update()
            if epoch % max(args.num_epochs // 10, 1) == 0:
                say(
                    mesh, f"epoch {epoch:4}/{args.num_epochs}{times[-1] * 1e3:10.2f} ms  {progress}"
                )
    planning = sum(record.seconds for record in setup.records if record.op == "plan")
    sent = sum(record.bytes_sent for record in profile.records) // args.num_epochs
    far = sum(record.bytes_between_hosts for record in profile.records) // args.num_epochs
    ranks: list[Any] = [None] * mesh.size
    dist.all_gather_object(ranks, (planning, sent, far, _peak_bytes(mesh), idle))
    plans, sends, between, peaks, idles = map(list, zip(*ranks, strict=True))
    seconds = statistics.median(times)
    run = {
        "case": args.case,
        "graph": graph,
        **{name: vars(args)[name] for name in ("dtype", "seed", "partitioner")},
        **{name: vars(case)[name] for name in ("nodes", "edges", "width", "batch")},
        "ranks": mesh.size,
        "graph_parallel": mesh.graph_size,
        "backend": mesh.backend,
        "device": mesh.device.type,
        "threads": torch.get_num_threads(),
        "loss": case.loss.item() if isinstance(case, Gcn) else None,
        "error": case.check(),
        "plan_seconds": max(plans),
        "epoch_seconds": times,
        "seconds": seconds,
        "edges_per_second": case.edges * case.batch / seconds,
        "bytes_sent": sends,
        "bytes_between_hosts": between,
        "peak_bytes": peaks,
        "idle_bytes": idles,
    }
    say(
        mesh,
        f"check passed: relative error {run['error']:.1e} against plain torch\n"
        f"planning: {max(plans):.2f} s\n"
        f"time per step: {seconds * 1e3:.2f} ms (median), {run['edges_per_second']:,.0f} edges/s",
    )
    for rank in range(mesh.size):
        say(
            mesh,
            f"rank {rank}: {sends[rank]:,} bytes sent per step, peak memory "
            f"{peaks[rank] / 2**20:,.0f} MiB ({idles[rank] / 2**20:,.0f} MiB before any work)",
        )
    if any(between):
        say(
            mesh,
            f"all ranks: {sum(sends) - sum(between):,} bytes per step within hosts, "
            f"{sum(between):,} between them",
        )
    if isinstance(case, Ring):
        run["packets_per_gather"] = packets = case.packets_per_gather()
        if packets is not None:
            mean, most = statistics.mean(packets), max(packets)
            say(mesh, f"TCP packets per rank and gather: {mean:.1f} on average, {most:.1f} at most")
    return run | (_compare(case, seconds) if args.compare else {})


def _compare(case: Case, seconds: float) -> dict[str, Any]:
    """Contenders take turns, so that a change in the machine's speed hits all of them."""
    mesh, rounds = case.mesh, min(case.args.num_epochs, 5)
    if case.batch < mesh.data_size:
        raise ValueError(
            f"--compare needs a sample for each of the {mesh.data_size} replicas, but "
            f"--mini-batch-size is {case.batch}; raise it"
        )
    baselines, ours = {}, case.step()
    for name, step in case.baselines().items():
        for theirs, mine in zip(step(), ours, strict=True):
            case.error(mine, theirs, f"compared with {name}, it")
        turns = [(_timed(mesh, case.step), _timed(mesh, step)) for _ in range(rounds)]
        spent = statistics.median(turn[1] for turn in turns)
        ratio = statistics.median(turn[1] / turn[0] for turn in turns)
        baselines[name] = {"seconds": spent, "ratio": ratio}
        say(mesh, f"{name:>15}:{spent * 1e3:10.2f} ms; gnnscatter is {ratio:.2f}x as fast")
    source, target = torch.ones(2, 1 << 26, dtype=torch.float32, device=mesh.device)
    copying = min(_timed(mesh, lambda: target.copy_(source)) for _ in range(5))
    bandwidth = 2 * source.nbytes * mesh.size / copying
    used = case.rows_touched() * case.batch * case.width * case.dtype.itemsize / seconds
    say(
        mesh,
        f"memory: {used / 1e9:.1f} GB/s, {used / bandwidth:.0%} of the {bandwidth / 1e9:.1f} GB/s "
        "measured for a copy",
    )
    return {"baselines": baselines, "bandwidth": bandwidth, "bandwidth_share": used / bandwidth}


def _timed(mesh: gs.Mesh, work: Callable[[], object]) -> float:
    """From when all ranks start until all are done."""

    def now() -> float:
        if mesh.device.type == "cuda":
            torch.cuda.synchronize()
        gs.comm.barrier("world")
        return time.perf_counter()

    began = now()
    work()
    return now() - began


def _peak_bytes(mesh: gs.Mesh) -> int:
    if mesh.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
