"""Ranks of one machine that plan as if they were on several hosts, and checks of what they do."""

import contextlib
import os
from functools import partial
from unittest import mock

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch.testing import assert_close

import gnnscatter as gs
from gnnscatter._engine import _relay


def name_host(hosts, rank):
    """A `prepare` for a Job. `hosts` has a letter for each rank."""
    os.environ["GNNSCATTER_HOST"] = hosts[rank]


def _on_hosts(mesh, hosts, backend, fn, args):
    gs.shutdown()
    with mock.patch.dict(os.environ):
        name_host(hosts, mesh.rank)
        mesh = gs.init(backend=backend, device=mesh.device, timeout=120)
    return fn(mesh, *args)


def run_on_hosts(pool, hosts, fn, *args, backend="auto", **options):
    try:
        return pool.run(_on_hosts, len(hosts), hosts, backend, fn, args, backend="torch", **options)
    finally:
        pool.job = None


@contextlib.contextmanager
def always_relaying():
    """In a rank. Plans go by hosts however little that saves."""
    with mock.patch.multiple(_relay, WORTH_RELAYING=0, FEWEST_SAVED=-(2**40)):
        yield


def conforms(mesh, rounds):
    with always_relaying():
        gs.testing.check_transport(mesh, rounds)
    return mesh.backend


def skewed_edges(nodes=600, edges=9000):
    """With hubs among the sources and among the destinations, on every rank."""
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(2, edges, generator=generator) ** 4 * nodes).long() * 7 % nodes


def sent(work):
    """All ranks' bytes within hosts and between them, in a call that has nothing left to plan."""
    work()
    with gs.profile() as profile:
        work()
    mine = [[record.bytes_within_host, record.bytes_between_hosts] for record in profile.records]
    return gs.comm.all_reduce(torch.tensor(mine, device=gs.current_mesh().device).sum(0)).tolist()


def fewest_rows(edges, place):
    """For a gather and for an aggregation, between the places that the nodes are in."""
    distinct = cover = 0
    ends = place[edges]
    for sender, receiver in ends.unique(dim=1).T.tolist():
        if sender != receiver:
            u, v = edges[:, (ends[0] == sender) & (ends[1] == receiver)].numpy()
            block = csr_array((np.ones(len(u)), (u, v)))
            distinct += len(set(u))
            cover += int((csgraph.maximum_bipartite_matching(block) >= 0).sum())
    return distinct, cover


def _attention(x, edges):
    u, v = edges
    scores = ((x[v] * x[u]).sum(1) / 2).exp()
    shares = scores / torch.zeros(len(x), dtype=x.dtype).index_add(0, v, scores)[v]
    return torch.zeros_like(x).index_add(0, v, shares[:, None] * x[u])


def agrees_and_crosses_once(mesh, hosts, sizes):
    """Each operation and its gradient against plain torch, and its bytes against the fewest."""
    edges, partition = skewed_edges(sum(sizes)), gs.Partition(sizes)
    generator = torch.Generator().manual_seed(1)
    whole, grad = torch.randn(2, partition.total, 4, dtype=torch.float64, generator=generator)
    weight = torch.rand(edges.shape[1], dtype=torch.float64, generator=generator)
    graph = gs.DistGraph.from_global(edges, partition.total, weight, partitioner=partition)
    host = torch.tensor(list(map(ord, hosts))).repeat_interleave(torch.tensor(sizes))
    (u, v), (distinct, cover) = edges, fewest_rows(edges, host)

    def into(index, rows, how="sum"):
        index = index[:, None].expand_as(rows)
        return torch.zeros_like(whole).scatter_reduce(0, index, rows, how, include_self=False)

    def scatter(how, x):
        return gs.dist_scatter(gs.dist_gather(x, graph.dst), graph.src, reduce=how)

    # Ours, the reference, and the rows that cross forwards and backwards together.
    cases = {
        "aggregate": (
            lambda x: gs.dist_aggregate(x, graph),
            lambda x: into(v, weight[:, None] * x[u]),
            2 * cover,
        ),
        "gather": (
            lambda x: gs.dist_scatter(gs.dist_gather(x, graph.src), graph.dst),
            lambda x: into(v, x[u]),
            2 * distinct,
        ),
        "scatter": (partial(scatter, "mean"), lambda x: into(u, x[v], "mean"), 2 * distinct),
        "max": (partial(scatter, "max"), lambda x: into(u, x[v], "amax"), 4 * distinct),
        "message": (
            lambda x: gs.dist_message(lambda a, b: (a * b).tanh(), x, graph),
            lambda x: into(v, (x[u] * x[v]).tanh()),
            2 * distinct,
        ),
        "attention": (  # a key and a value
            lambda x: gs.dist_attention(*[x[:, None]] * 3, graph)[:, 0],
            partial(_attention, edges=edges),
            4 * distinct,
        ),
    }
    x, own_grad = graph.shard(whole).requires_grad_(), graph.shard(grad)

    def both_ways(function, x, grad):
        y = function(x)
        return y.detach(), torch.autograd.grad(y, x, grad)[0]

    for name, (ours, reference, rows) in cases.items():
        step = partial(both_ways, ours, x, own_grad)
        got, want = step(), both_ways(reference, whole.clone().requires_grad_(), grad)
        assert_close(got, tuple(map(graph.shard, want)), msg=f"{name}: {{}}".format)
        assert all(map(torch.equal, got, step())), name
        slack = 1.04 if name == "aggregate" else 1
        assert rows <= sent(step)[1] / 32 <= slack * rows, name

    # Halves are rounded once, so they are within half a step of the result in float32.
    for dtype in torch.bfloat16, torch.float16:
        halves, back = x.detach().to(dtype), own_grad.to(dtype)
        for name, results in ("aggregate", 2), ("scatter", 1):
            got, want = (
                both_ways(cases[name][0], halves.to(each).clone().requires_grad_(), back.to(each))
                for each in (dtype, torch.float32)
            )
            for rounded, wide in zip(got[:results], want, strict=False):
                assert_close(rounded.float(), wide, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)
