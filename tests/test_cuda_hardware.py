"""What only a real GPU can show: signals and puts through the real NVSHMEM, and CUDA graphs.

Ranks that share a GPU without MPS would use barriers. Here they are made to use signals, which
works through the driver's time slices, if slowly.
"""

import pytest
import torch
from cuda_pools import no_gpu
from fresh import Job
from reference import close, exact

import gnnscatter as gs
from gnnscatter.transport import _nvshmem_world

pytestmark = no_gpu


def with_signals(rank):
    _nvshmem_world._SHARING_WITHOUT_MPS = None


def with_nothing_mapped(rank):
    with_signals(rank)
    _nvshmem_world.World.mapped = lambda _, address, peer: address * (peer == rank)


def on_gpus(fn, size, prepare=with_signals):
    with Job(fn, size, prepare=prepare, backend="nvshmem", device="cuda") as job:
        results = job.results()
        job.join(range(size))
    return results


def conform(mesh):
    gs.testing.check_transport(mesh, 12)
    transport = mesh._courier.transport
    return transport.overlaps, transport._all_mapped


@pytest.mark.parametrize("mapped", [True, False], ids=["stores", "puts"])
def test_signals_pass_the_conformance_suite(mapped):
    results = on_gpus(conform, 3, with_signals if mapped else with_nothing_mapped)
    assert results == [(True, mapped)] * 3


def captured(step):
    for _ in range(2):
        step()
    with torch.cuda.graph(replay := torch.cuda.CUDAGraph()):
        results = step()
    return replay, results


def replay_a_step(mesh):
    """An odd number of exchanges, with hubs and dropout, between eager calls that grow the heap."""
    edges = torch.cat([torch.randint(300, (2, 2000)), torch.randint(3, (2, 2000))], 1)
    graph = gs.DistGraph.from_global(edges, 300)
    layers = gs.nn.GCNConv(8, 8).to(mesh.device), gs.nn.GATConv(8, 4, 2).to(mesh.device)
    dropout = gs.nn.Dropout(0.3).to(mesh.device)
    x = graph.shard(torch.randn(300, 8)).requires_grad_()

    def step():
        y = layers[1](layers[0](dropout(x, graph), graph), graph)
        (grad,) = torch.autograd.grad(y.square().sum(), x)
        return y.detach(), grad, gs.dist_gather(grad, graph.src)

    replay, results = captured(step)
    for width in (8, 8, 4096, 8):
        x.detach().normal_()
        replay.replay(), replay.replay()
        dropout.step -= 1
        close(results, step())
        whole = torch.randn(300, width)
        got = gs.dist_gather(graph.shard(whole), graph.src)
        exact(got, whole[edges[0, graph.edge_ids.cpu()]])


@pytest.mark.parametrize("size", [1, 2])
def test_a_cuda_graph_replays_a_training_step(size):
    on_gpus(replay_a_step, size)


def replay_another_graph(mesh):
    x = torch.ones(4, 8, device=mesh.device)
    plan = gs.Plan(torch.arange(8), gs.Partition([4, 4]))
    replay, y = [captured(lambda: gs.dist_gather(x, plan)) for _ in range(2)][mesh.rank]
    replay.replay()
    assert y.isnan().sum() == 32
    with pytest.raises(gs.CollectiveMismatch, match="replay the same CUDA graphs"):
        gs.dist_gather(x, plan)


def test_ranks_that_replay_different_graphs_get_an_error():
    on_gpus(replay_another_graph, 2)
