"""`gs.distribute`: what it takes and gives, and what makes the ranks start alike."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyg_reference import doubles
from reference import close, exact
from scripts import NODES, Net, citations, gradients
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData

import gnnscatter as gs
from gnnscatter._parallel import _random


def is_spread(x):
    return isinstance(x, gs.DistTensor) and x.partition is not None


def one_graph(mesh):
    whole = citations()
    whole.name, whole.table = "cites", torch.randn(4, 2)
    for partitioner in "balanced", "metis", torch.arange(NODES) % 2:
        data = gs.distribute(whole, partitioner)
        assert type(data) is Data
        assert type(whole.x) is type(data.table) is torch.Tensor
        assert data.name == "cites"
        for name in "x", "y", "edge_index", "edge_weight", "train_mask":
            assert is_spread(data[name])
            exact(data[name].full(), whole[name])
        assert sum(data.x.partition.sizes) == NODES > len(data.x.local)
        assert data.x.partition == data.y.partition == data.edge_index.graph.partition
        exact(data.x.local, data.edge_index.graph.shard(whole.x))
    with pytest.raises(ValueError, match="its x is spread already"):
        gs.distribute(data)
    with pytest.raises(TypeError, match=r"is a tuple; .*DistGraph\.from_global"):
        gs.distribute((whole.x, whole.edge_index))
    batch = gs.distribute(Batch.from_data_list([whole, whole]))
    assert isinstance(batch, Batch)
    assert is_spread(batch.batch)
    exact(batch.to_data_list()[1].x.full(), whole.x)


def typed_graph(mesh):
    whole = HeteroData()
    counts = {"paper": 30, "author": 17, "venue": 2}
    for kind, count in counts.items():
        whole[kind].x = torch.randn(count, 2)
    for source, target in ("paper", "paper"), ("author", "paper"), ("paper", "venue"):
        ends = [torch.randint(counts[kind], (50,)) for kind in (source, target)]
        whole[source, "to", target].edge_index = torch.stack(ends)
    for partitioner in "balanced", "metis", dict.fromkeys(counts, "even"):
        data = gs.distribute(whole, partitioner)
        for (source, _, target), edge_index in data.edge_index_dict.items():
            exact(edge_index.full(), whole[source, target].edge_index)
            assert edge_index.graph.src_partition == data[source].x.partition
            assert edge_index.graph.partition == data[target].x.partition
        exact({kind: x.full() for kind, x in data.x_dict.items()}, whole.x_dict)
    with pytest.raises(ValueError, match="must name each type of node"):
        gs.distribute(whole, {"paper": "even"})


def differing_data(mesh):
    for name, change, said in (
        ("train_mask", torch.Tensor.logical_not, "train_mask has other values on rank 2"),
        ("x", lambda x: x[:, :2], r"x is torch.float32 of \[23, 5\] on rank 0 and .* on rank 2"),
        ("y", lambda _: None, "y is .* on rank 0 and missing on rank 2"),
    ):
        data = citations()
        data[name] = change(data[name]) if mesh.rank == 2 else data[name]
        with pytest.raises(ValueError, match=said):
            gs.distribute(data)
    data = citations()
    assert gs.distribute(data).y.sum() == data.y.sum()


@pytest.mark.parametrize("check", [one_graph, typed_graph, differing_data])
def test_pygs_data(pool, check):
    pool.run(check, 3)


def without_pyg(mesh, folder):
    path, edges = folder / "graph.npz", torch.randint(NODES, (2, 60))
    x, y = torch.randn(NODES, 3), torch.randint(2, (NODES,))
    if mesh.rank == 0:
        np.savez(path, edge_index=edges, x=x, y=y, train_mask=np.arange(NODES) % 3 == 0)
        gs.io.write_shards(gs.read_graph(path), folder / "shards", mesh.size)
    torch.distributed.barrier()
    whole = gs.read_graph(path)
    for given in whole, gs.io.load_shard(folder / "shards"):
        data = gs.distribute(given)
        assert type(data) is type(given)
        index = data.edge_index if given is whole else data.graph.edge_index
        exact(data.x.full(), whole.x)
        exact(data.y[data.train_idx].full(), whole.y[whole.train_idx])
        sums = torch.zeros_like(data.x).index_add(0, index[1], data.x[index[0]])
        close(sums.full(), torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]))


def test_graph_data_and_shards(pool, tmp_path):
    pool.run(without_pyg, 3, tmp_path)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def unseeded(mesh):
    found = []
    with doubles():
        whole = citations()
        for model_first in True, False:
            seed_all(mesh.rank + 1)
            model = gs.parallelize(Net().to(mesh.device)) if model_first else None
            data = gs.distribute(whole)
            model = model or gs.parallelize(Net().to(mesh.device))
            head, train = nn.Linear(3, 3).to(mesh.device), torch.randperm(NODES)[:9]
            F.cross_entropy(head(model(data.x, data.edge_index))[train], data.y[train]).backward()
            drawn = torch.tensor([random.random(), np.random.rand()])
            found += [drawn, train, *model.parameters(), *gradients(model, head)]
    return [each.detach().cpu() for each in found]


def test_ranks_without_a_seed_start_alike(pool):
    first, *others = pool.run(unseeded, 3)
    exact(others, [first] * 2)


def too_early(mesh):
    whole = citations()
    torch.manual_seed(mesh.rank)
    head, train = nn.Linear(5, 3).to(mesh.device), torch.randperm(NODES)[:9]
    data = gs.distribute(whole)
    with pytest.raises(ValueError, match=r"equal on all ranks.*after gs\.distribute"):
        head(data.x).sum().backward()
    for split in train, torch.arange(NODES) % 3 == mesh.rank:
        with pytest.raises(ValueError, match="same seed"):
            data.x[split]
    own = np.random.default_rng(mesh.rank)
    noise, weight, labels = (
        torch.from_numpy(drawn).to(mesh.device)
        for drawn in (own.random((NODES, 5), "f"), own.random(5, "f"), own.integers(5, size=NODES))
    )
    for step in (
        lambda: data.x + noise,
        lambda: noise[data.edge_index[0]],
        lambda: F.cross_entropy(data.x, data.y, weight),
        lambda: F.cross_entropy(data.x, labels),
        torch.no_grad()(lambda: head(data.x)),
    ):
        with pytest.raises(ValueError, match=r"differs between them.*same seed"):
            step()
    exact(data.x.type_as(noise).view_as(noise).full(), whole.x)
    for split in {"train": train}, [train], train.numpy():
        with pytest.raises(ValueError, match="split has other values"):
            gs.distribute(Data(whole.x, split=split))


def test_what_was_drawn_apart_before_distribute_is_refused(pool):
    pool.run(too_early, 3, timeout=119.0)  # a new job, which has compared no operand yet


def equal_at_first(mesh):
    whole = citations()
    data = gs.distribute(whole)
    ones, index = torch.ones(NODES, 5, device=mesh.device), data.edge_index
    for step in (
        lambda plain: data.x * plain,
        lambda plain: gs.DistTensor.from_global(plain, data.x.partition),
        lambda plain: gs.dist_gather(plain, index[0]),
        lambda plain: gs.dist_aggregate(plain, index),
    ):
        step(ones).full()
        step(ones * (1 + 1e-7 * mesh.rank)).full()  # as hosts of two kinds round
        reads = [gs.DistTensor.full, lambda y: y.tolist()]
        for read in reads + [torch.sum] * (mesh.device.type == "cpu"):
            with pytest.raises(ValueError, match=r"shape \[\d+, 5\] in .* differs between them"):
                read(step(ones + mesh.rank))
    wide, mask = ones.new_zeros(NODES, 1024), ones.new_tensor([-torch.inf, mesh.rank, 2, 3, 4])
    wide[1:, 5:] = mesh.rank
    for step in (
        lambda: data.x + mask,
        lambda: torch.bucketize(data.x, torch.arange(2.0 + mesh.rank, device=mesh.device)),
        lambda: gs.DistTensor.from_global(wide).full(),
        lambda: gs.DistTensor.from_global(wide.T).full(),
        lambda: [data.x * (ones + mesh.rank) for _ in range(256)],  # with no result ever read
        lambda: [gs.DistTensor.from_global(ones + mesh.rank) for _ in range(256)],
    ):
        with pytest.raises(ValueError, match="differs between them"):
            step()
    means, scaled = data.x.mean(0), data.x * ones
    if mesh.rank == 0:  # an error of its own leaves the ranks in step
        with pytest.raises(RuntimeError):
            means.item()
    exact(scaled.full(), whole.x)


def test_a_plain_operand_that_comes_to_differ_is_refused(pool):
    pool.run(equal_at_first, 3)


def drawn_after_init(mesh):
    found = []
    for seeds_numpy in True, False:
        torch.manual_seed(2**40 + mesh.rank)  # as large as those that torch picks itself
        np.random.set_bit_generator(np.random.MT19937())
        if seeds_numpy:
            np.random.seed(mesh.rank)
        _random._join_unseeded(mesh._job.graph, None)
        found.append((np.random.rand(), torch.rand(1).item()))
    return found


def test_init_joins_only_the_generators_that_have_no_seed(pool):
    seeded, unseeded = zip(*pool.run(drawn_after_init, 2), strict=True)
    assert [first for first, _ in seeded] == [np.random.RandomState(r).rand() for r in (0, 1)]
    assert seeded[0][1] == seeded[1][1] and unseeded[0] == unseeded[1]
