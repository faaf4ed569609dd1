"""Plans by hosts: a row crosses the network once for each host, with the same results."""

import os
import re
from functools import partial
from unittest import mock

import pytest
import torch
from relaying import (
    agrees_and_crosses_once,
    conforms,
    fewest_rows,
    name_host,
    run_on_hosts,
    sent,
    skewed_edges,
)
from test_own_transport import EXAMPLE
from torch.testing import assert_close

import gnnscatter as gs
from gnnscatter._engine._prepared import PreparedSum

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("hosts", "sizes", "transport"),
    [
        ("aabb", [150] * 4, "shm+torch"),
        slow("aabb", [150] * 4, "torch"),
        slow("abacbab", [150, 90, 0, 100, 110, 150, 0], "shm+torch"),
    ],
)
def test_results_and_bytes(pool, hosts, sizes, transport):
    run_on_hosts(pool, hosts, agrees_and_crosses_once, hosts, sizes, backend=transport)


@pytest.mark.parametrize(
    ("hosts", "rounds", "asked", "chosen"),
    [
        ("abab", 6, "auto", "shm+torch"),
        slow("aaab", 30, "auto", "shm+torch"),
        slow("aabbcc", 30, "torch", "torch"),
        slow("aabb", 30, "shm", "shm"),
    ],
)
def test_conformance(pool, hosts, rounds, asked, chosen):
    assert set(run_on_hosts(pool, hosts, conforms, rounds, backend=asked)) == {chosen}


def _headers(work):
    work()
    group = gs.current_mesh()._job.graph
    before = group.calls
    work()
    return group.calls - before


def _direct_or_not(mesh):
    nodes, x = torch.arange(600), torch.ones(150, 2, device=mesh.device)
    band = torch.cat([torch.stack([nodes, nodes.roll(step)]) for step in (-70, -1, 1, 70)], 1)
    hops = []
    for edges in band, skewed_edges(600, 40), skewed_edges():
        graph = gs.DistGraph.from_global(edges, 600, partitioner="even")
        works = partial(gs.dist_gather, x, graph.src), partial(gs.dist_aggregate, x, graph)
        hops.append([_headers(work) for work in works])
        if edges is band:
            every, far = (fewest_rows(edges, nodes // size)[0] for size in (150, 300))
            assert sent(works[0]) == [8 * (every - far), 8 * far]

    # All ranks read all rows. Each gets half of the other host's, and gives its neighbour those
    # and its own.
    plan = gs.Plan(nodes, graph.partition)
    with gs.profile() as profile:
        gs.dist_gather(x, plan)
    (record,) = profile.records
    assert (record.bytes_within_host, record.bytes_between_hosts) == (300 * 8, 150 * 8)
    assert re.search(r"MiB within hosts +MiB between\n", profile.summary())
    with gs.profile() as profile:
        gs.comm.all_gather(x)
        gs.comm.broadcast(x, mesh.size - 1)
        gs.comm.sendrecv(x, (mesh.rank + 1) % 4, (mesh.rank - 1) % 4)
    far = [record.bytes_between_hosts // x.nbytes for record in profile.records]
    assert far == [2, 2 * (mesh.rank == 3), mesh.rank % 2]

    with torch.inference_mode():  # a heap that is mapped in that mode serves later calls too
        gs.dist_aggregate(x.repeat(1, 200), graph)
    degrees = graph.shard(torch.bincount(edges[1], minlength=600).float())
    assert torch.equal(gs.dist_aggregate(x, graph)[:, 0], degrees)
    with pytest.raises(ValueError, match="on rank 2"):
        gs.dist_aggregate(x[1:] if mesh.rank == 2 else x, graph)
    assert torch.equal(gs.dist_aggregate(x, graph)[:, 0], degrees)

    # No rank needs another to wait for its handle.
    handle = gs.dist_gather(x, graph.src, async_op=True)
    if mesh.rank:
        gs.comm.recv(0)
    assert handle.wait().eq(1).all()
    for peer in () if mesh.rank else (1, 2, 3):
        gs.comm.send(x, peer)
    return hops


def test_rows_go_directly_where_relaying_saves_little(pool):
    assert run_on_hosts(pool, "aabb", _direct_or_not) == [[[1, 1], [1, 1], [2, 3]]] * 4


def _steps_in_order(mesh):
    graph = gs.DistGraph.from_global(skewed_edges(), 600, partitioner="even")
    transport, steps = mesh._job.transports.transport, []

    def noting(function, name):
        def noted(*args):
            steps.append(name(*args))
            return function(*args)

        return noted

    def crosses(route, _):
        return "cross" if mesh._job.graph.hosts.far_total(route.sends) else "within"

    transport.start = noting(transport.start, crosses)
    transport.wait = noting(transport.wait, lambda _: "wait")
    own = noting(PreparedSum.first_pass, lambda exchange, _: exchange._sum_own and "own entries")
    with mock.patch.object(PreparedSum, "first_pass", own):
        gs.dist_aggregate(graph.shard(torch.ones(600, 2)), graph)
    return steps


def test_own_entries_are_summed_while_rows_cross(pool):
    steps = ["within", "wait", "cross", "own entries", "wait", "within", "wait"]
    assert run_on_hosts(pool, "aabb", _steps_in_order) == [steps] * 4


def _own_transport(mesh):
    page = {"__name__": "example"}
    exec(EXAMPLE, page)

    class Overwriting(page["Padded"]):
        """It writes late, and spoils each inbox as soon as it may."""

        inbox = None

        def start(self, route, outgoing):
            self.asked = route, outgoing
            if self.inbox is not None:
                with torch.inference_mode():
                    self.inbox.fill_(77)

        def wait(self):
            super().start(*self.asked)
            self.inbox = super().wait()
            return self.inbox

    gs.transport.register_transport("overwriting", Overwriting)
    gs.shutdown()
    name_host("aabb", mesh.rank)
    try:
        return conforms(gs.init(backend="overwriting", device=mesh.device), 6)
    finally:
        del os.environ["GNNSCATTER_HOST"]


def test_a_users_transport_relays_too(pool):
    try:
        assert pool.run(_own_transport, 4, backend="torch") == ["overwriting"] * 4
    finally:
        pool.job = None


def _trains(mesh):
    edges = skewed_edges()
    graph = gs.DistGraph.from_global(edges, 600, partitioner="even")
    whole = torch.randn(600, 3, dtype=torch.float64, requires_grad=True)

    def loss(x):
        y = gs.dist_aggregate(x, graph).tanh()
        return gs.dist_scatter(gs.dist_gather(y, graph.src).square(), graph.dst).sum()

    y = torch.zeros_like(whole).index_add(0, edges[1], whole[edges[0]]).tanh()
    (want,) = torch.autograd.grad(y[edges[0]].square().sum(), whole)
    x = graph.shard(whole.detach()).requires_grad_()
    assert_close(
        torch.autograd.grad(torch.compile(loss, fullgraph=True)(x), x)[0], graph.shard(want)
    )
    assert_close(torch.func.grad(loss)(x.detach()), graph.shard(want))


@pytest.mark.slow
def test_compiled_and_transformed_steps(pool):
    run_on_hosts(pool, "aabb", _trains)
