"""The promises of docs/reference/faults.md, when a rank fails between the hops of a relay."""

import itertools
import re
import time
from functools import partial

import pytest
import torch
from fresh import Job, all_are_here, shared_memory
from relaying import name_host, run_on_hosts, skewed_edges
from test_faults import TIMEOUT, _strike, assert_refuses

import gnnscatter as gs

slow = partial(pytest.param, marks=pytest.mark.slow)


def _interrupt(folder):
    (folder / "struck").write_text(str(time.monotonic()))
    raise KeyboardInterrupt


def _struck(mesh, folder, how, method, hop):
    """The last rank fails as it enters a `method` of the transport, or a `header`, in one hop."""
    graph, job = gs.DistGraph.from_global(skewed_edges(), 600, partitioner="even"), mesh._job
    x = graph.shard(torch.ones(600, 4))
    gs.dist_aggregate(x, graph)
    all_are_here()
    if how == "stop":
        job.graph.connections.timeout = TIMEOUT
    if mesh.rank == 3:
        owner = job.graph if method == "check_collective" else job.transports.transport
        real, count = getattr(owner, method), itertools.count()

        def failing(*args):
            if next(count) == hop:
                _interrupt(folder) if how == "interrupt" else _strike(folder, how)
            return real(*args)

        setattr(owner, method, failing)
        with pytest.raises(KeyboardInterrupt):
            gs.dist_aggregate(x, graph)
        return time.sleep(10)  # alive, so only its notice can tell the others
    with pytest.raises(gs.RankFailure) as caught:
        gs.dist_aggregate(x, graph)
        gs.dist_aggregate(x, graph)
    when = time.monotonic()
    assert_refuses(gs.RankFailure)
    return str(caught.value), when


@pytest.mark.parametrize(
    ("transport", "how", "method", "hop"),
    [
        ("shm+torch", "kill", "start", 2),
        slow("shm+torch", "kill", "start", 1),
        slow("shm+torch", "kill", "wait", 0),
        slow("shm+torch", "stop", "start", 1),
        slow("shm+torch", "stop", "start", 2),
        slow("shm+torch", "interrupt", "check_collective", 2),
        slow("torch", "kill", "wait", 1),
        slow("torch", "stop", "check_collective", 2),
    ],
)
def test_a_rank_that_hands_rows_on_is_named(tmp_path, transport, how, method, hop):
    before, options = shared_memory(), {"prepare": partial(name_host, "aabb"), "device": "cpu"}
    with Job(_struck, 4, tmp_path, how, method, hop, backend=transport, **options) as job:
        results = job.results(range(3))
        job.join(range(3))
    text = {"kill": "died", "stop": "did not arrive", "interrupt": "was interrupted"}[how]
    for message, when in results:
        assert re.match(rf"rank 3 {text}.* dist_aggregate", message), message
        assert when - float((tmp_path / "struck").read_text()) < 5 + TIMEOUT * (how == "stop")
    assert shared_memory() <= before


def _other_widths(mesh):
    graph = gs.DistGraph.from_global(skewed_edges(), 600, partitioner="even")
    gs.dist_aggregate(graph.shard(torch.ones(600, 4)), graph)
    with pytest.raises(gs.CollectiveMismatch, match=r"rank 1: dist_aggregate.*row_shape=\(5,\)"):
        gs.dist_aggregate(graph.shard(torch.ones(600, 4 + (mesh.rank == 1))), graph)


def test_a_mismatch_is_found_before_the_first_hop(pool):
    run_on_hosts(pool, "aabb", _other_widths, backend="torch")
