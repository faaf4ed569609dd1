"""The partitioners cut between hosts first, and then within each."""

import numpy as np
import pytest
import torch
from relaying import run_on_hosts
from test_metis import grid

import gnnscatter as gs
from gnnscatter.graph._metis import metis_owners


def communities(sizes):
    """Dense groups of nodes in a chain, with shuffled ids."""
    ids, generator = torch.randperm(sum(sizes)).split(sizes), torch.Generator().manual_seed(0)
    dense = [own[torch.randint(len(own), (2, 8 * len(own)), generator=generator)] for own in ids]
    chain = torch.tensor([[own[0] for own in ids[:-1]], [own[0] for own in ids[1:]]])
    return torch.cat([*dense, chain], 1)


def crossing(edges, owners, hosts):
    """The edges between hosts. `hosts` has a letter for each rank."""
    ends = torch.tensor(list(map(ord, hosts)))[owners[edges]]
    return int((ends[0] != ends[1]).sum())


def _placed(mesh, hosts):
    def owners(graph):
        return graph.unshard(torch.full_like(graph.node_ids, mesh.rank)).cpu()

    edges = communities([600, 200])
    found = owners(gs.DistGraph.from_global(edges, 800, partitioner="metis"))
    assert crossing(edges, found, hosts) <= 50
    work = torch.bincount(found[edges[1]]) + torch.bincount(found)
    assert work.max() < 1.05 * work.float().mean()

    # On a line, one cut is enough between two hosts.
    line = torch.arange(800.0).chunk(mesh.size)[mesh.rank][:, None].to(mesh.device)
    found = owners(gs.DistGraph.from_points(line, radius=1.5))
    assert crossing(torch.stack([torch.arange(799), torch.arange(1, 800)]), found, hosts) == 1
    assert torch.bincount(found).min() > 150


def test_metis_and_points_follow_uneven_hosts_whose_ranks_are_not_consecutive(pool):
    run_on_hosts(pool, "abaa", _placed, "abaa", backend="torch")


@pytest.mark.parametrize("partitioner", ["metis", "streaming"])
def test_shards_for_three_hosts(tmp_path, partitioner):
    torch.manual_seed(0)
    edges = communities([900] * 3)
    data = gs.io.GraphData(edges, 2700)
    with pytest.raises(ValueError, match="ranks_per_host must be 1 or more, but is 0"):
        gs.io.write_shards(data, tmp_path, 9, partitioner, ranks_per_host=0)
    assert gs.io.write_shards(data, tmp_path, 9, partitioner, ranks_per_host=3).balance < 1.05
    owners = torch.empty(2700, dtype=torch.int64)
    for part, path in enumerate(sorted(tmp_path.glob("part-*.npz"))):
        owners[np.load(path)["node_ids"]] = part
    assert crossing(edges, owners, "aaabbbccc") <= 100


@pytest.mark.parametrize("counts", [(0,), (3,), (16,), (40,), (16, 30)])
def test_few_or_unlinked_nodes_are_spread(counts):
    edges = grid(4)[:, : 24 * (counts[0] >= 16)]
    owners = torch.cat(metis_owners(*edges, counts, 5, [[0, 3], [1], [2, 4]]))
    assert len(owners) == sum(counts)
    assert len(owners.unique()) == min(sum(counts), 5)
