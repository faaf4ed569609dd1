"""Plans by hosts on the emulated card, whose peers are mapped or not."""

from functools import partial

import pytest
import torch
from cuda_pools import disposable  # noqa: F401
from emulator import Machine
from relaying import agrees_and_crosses_once, conforms, run_on_hosts, skewed_edges
from test_cuda_graphs import captured

import gnnscatter as gs

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("transport", "mapped", "rounds"),
    [
        ("nvshmem", "neighbours", 4),
        slow("nvshmem", "all", 12),
        slow("nvshmem", "none", 12),
        slow("torch", "none", 6),
    ],
)
def test_conformance(disposable, transport, mapped, rounds):
    options = {"backend": transport, "machine": Machine(mapped=mapped)}
    assert run_on_hosts(disposable, "aabb", conforms, rounds, **options) == [transport] * 4


@pytest.mark.slow
def test_results_and_bytes(disposable):
    options = {"backend": "nvshmem", "machine": Machine(mapped="neighbours")}
    hosts, sizes = "aaabb", [150, 0, 150, 150, 150]
    run_on_hosts(disposable, hosts, agrees_and_crosses_once, hosts, sizes, **options)


def _replayed(mesh):
    edges = skewed_edges()
    graph = gs.DistGraph.from_global(edges, 600, partitioner="even")
    x = graph.shard(torch.zeros(600, 4))

    def step():
        return gs.dist_aggregate(x, graph), gs.dist_gather(x, graph.src)

    replay, (sums, rows) = captured(step)
    for _ in range(2):
        whole = torch.randint(9, (600, 4)).float()
        x.copy_(graph.shard(whole))
        replay.replay()
        want = torch.zeros_like(whole).index_add(0, edges[1], whole[edges[0]])
        assert torch.equal(sums, graph.shard(want))
        assert torch.equal(rows.cpu(), whole[edges[0, graph.edge_ids.cpu()]])


@pytest.mark.slow
def test_all_hops_replay_in_a_cuda_graph(disposable):
    options = {"backend": "nvshmem", "machine": Machine(mapped="neighbours")}
    run_on_hosts(disposable, "aabb", _replayed, **options)
