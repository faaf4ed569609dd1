import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import aggregate, close, exact

import gnnscatter as gs
from gnnscatter.io.shards._manifest import replace_contents

SAMPLE = Path(__file__).parents[1] / "samples" / "shards-v1"
# What the sample holds: two triangles, of the even and of the odd nodes, and the edge 4 -> 5.
STORED = gs.io.GraphData(
    edge_index=torch.tensor([[0, 1, 2, 3, 4, 5, 4], [2, 3, 4, 5, 0, 1, 5]]),
    num_nodes=6,
    edge_weight=torch.arange(7.0),
    x=torch.arange(12.0).view(6, 2),
    y=torch.tensor([0, 1, 0, 1, 0, 1]),
    train_idx=torch.tensor([3, 0, 1]),
    val_idx=torch.tensor([2]),
    test_idx=torch.tensor([4, 5]),
    original_ids=torch.tensor([10, 20, 30, 40, 50, 60]),
)


def assert_holds(shard, data):
    graph = shard.graph
    assert (graph.num_nodes, graph.num_edges) == (data.num_nodes, data.edge_index.shape[1])
    for name in ("x", "y", "original_ids", "src_original_ids"):
        rows, side = getattr(shard, name), "src" if name.startswith("src") else "dst"
        exact(rows if rows is None else graph.unshard(rows, side=side), getattr(data, name))
    for name in ("train_idx", "val_idx", "test_idx"):
        if (split := getattr(data, name)) is None:
            assert getattr(shard, name) is None
        else:
            mine = split[torch.isin(split, graph.node_ids.cpu())]
            exact(graph.node_ids[getattr(shard, name)], mine)
    x = torch.randn(graph.src_partition.total, 2, requires_grad=True)
    rows = graph.shard(x.detach(), side="src").requires_grad_()
    y = gs.dist_aggregate(rows, graph)
    want = aggregate(x, data.edge_index, graph.partition.total, data.edge_weight)
    close(graph.unshard(y, side="dst"), want)
    y.square().sum().backward()
    want.square().sum().backward()
    close(rows.grad, graph.shard(x.grad, side="src"))


def _loads_as(mesh, folder, data):
    assert_holds(gs.io.load_shard(folder), data)


def test_the_stored_sample_of_version_1_loads(run):
    run(_loads_as, 2, SAMPLE, STORED)


def _loads_version_2(mesh):
    shard = gs.io.load_shard(SAMPLE.with_name("shards-v2"))
    data, names = (
        gs.distribute(shard),
        ["ann", "bob", "dee", "zo\N{LATIN SMALL LETTER E WITH DIAERESIS}"],
    )
    assert list(shard.original_ids) == [names[node] for node in shard.graph.node_ids]
    assert (shard.label_names, shard.feature_names) == (("leaves", "stays"), ("age", "height"))
    assert data.edge_index.tolist() == [[0, 1, 3, 2], [1, 3, 0, 0]] and shard.first_id == 0
    assert data.edge_index.edge_weight.tolist() == [0.5, 2, 1.5, 3]
    assert data.x.tolist() == [[61, 1.5], [58, 1.75], [23, 2], [27, 1.25]]
    assert data.y.tolist() == [1, 0, -1, 1]
    assert [ids.tolist() for ids in (data.train_idx, data.val_idx, data.test_idx)] == [
        [0],
        [3],
        [1],
    ]


def test_the_stored_sample_of_version_2_loads(run):
    run(_loads_version_2, 2)


def test_each_replica_loads_the_same_folder(pool):
    pool.run(_loads_as, 4, SAMPLE, STORED, graph_parallel=2)


def _round_trips(mesh, cases):
    for folder, data, partitioner, summary in cases:
        shard = gs.io.load_shard(folder)
        assert_holds(shard, data)
        built = gs.DistGraph.from_global(data.edge_index, data.num_nodes, partitioner=partitioner)
        for name in ("node_ids", "src_node_ids", "edge_ids"):
            exact(getattr(shard.graph, name), getattr(built, name))
        own, sources = built.src_node_ids.tolist(), data.edge_index[0, built.edge_ids.cpu()]
        remote = [node for node in sources.tolist() if node not in own]
        counts = [len(built.node_ids), len(sources), len(remote), len(set(remote))]
        assert [column[mesh.rank] for column in dataclasses.astuple(summary)] == counts


@pytest.mark.parametrize("parts", [1, 3])
def test_shards_give_the_graph_that_a_job_would_build(pool, tmp_path, parts):
    torch.manual_seed(0)
    edges = (torch.rand(2, 80) ** 2 * 20).int()
    graphs = [
        STORED,
        gs.io.GraphData(edges, 23, torch.rand(80), torch.randn(23, 2, 2).half()),
        gs.io.GraphData(edges, (20, 25), y=torch.rand(25), src_original_ids=torch.arange(20) * 3),
        gs.io.GraphData(edges, (20, 20)),
        gs.io.GraphData(edges[:, :0], 2, x=torch.ones(2, 3), val_idx=torch.tensor([1])),
    ]
    cases = []
    for data in graphs:
        for partitioner in ("metis", "balanced", "even"):
            folder = tmp_path / str(len(cases))
            summary = gs.io.write_shards(data, folder, parts, partitioner)
            cases.append((folder, data, partitioner, summary))
    pool.run(_round_trips, parts, cases)


def _own_copy(mesh, scratch):
    """Like a host that was given its own part only."""
    folder = scratch / str(mesh.rank)
    shutil.copytree(SAMPLE, folder, ignore=shutil.ignore_patterns(f"part-0000{1 - mesh.rank}*"))
    assert_holds(gs.io.load_shard(folder), STORED)


def test_a_rank_needs_only_its_own_part(pool, tmp_path):
    pool.run(_own_copy, 2, tmp_path)


def _refused(mesh, cases):
    for folder, kind, cause in cases:
        with pytest.raises(kind, match=cause):
            gs.io.load_shard(folder)
    assert_holds(gs.io.load_shard(SAMPLE), STORED)


def test_bad_folders_are_refused_on_all_ranks(pool, tmp_path):
    manifest, cases = json.loads((SAMPLE / "shards.json").read_text()), []
    first, second = manifest["parts"]

    def case(kind, cause, **changes):
        folder = shutil.copytree(SAMPLE, tmp_path / str(len(cases)))
        (folder / "shards.json").write_text(json.dumps(manifest | changes))
        cases.append((folder, kind, cause))
        return folder

    case(ValueError, "has version 3", version=3)
    case(ValueError, "into 3 parts", parts=[first] * 3)
    case(ValueError, "not the name of a part", parts=[first, "../x.npz"])
    case(ValueError, "dst must be at least", parts=[second, first])
    case(ValueError, "sizes don't split 7 nodes", num_nodes=7)
    case(ValueError, "node_ids is not", sizes=[2, 4])
    (case(OSError, "must hold shards.json") / "shards.json").unlink()
    (case(ValueError, "no intact manifest") / "shards.json").write_text('{"format"')
    (case(OSError, r"part is missing.*on rank 1") / second).unlink()
    (case(ValueError, "damaged") / second).write_bytes((SAMPLE / second).read_bytes()[:-1])
    pool.run(_refused, 2, cases)


def _different_folders(mesh, other):
    with pytest.raises(gs.CollectiveMismatch, match="load_shard"):
        gs.io.load_shard([SAMPLE, other][mesh.rank])


def test_parts_of_different_graphs_are_not_mixed(pool, tmp_path):
    gs.io.write_shards(dataclasses.replace(STORED, x=-STORED.x), tmp_path, 2)
    pool.run(_different_folders, 2, tmp_path)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_earlier_shards_are_replaced(tmp_path):
    for name in ("notes.txt", "shards.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(FileExistsError, match=name):
            gs.io.write_shards(STORED, tmp_path, 2)
        with pytest.raises(NotADirectoryError):
            gs.io.write_shards(STORED, tmp_path / name, 2)
        assert files(tmp_path) == {name: b"{}"}
        (tmp_path / name).unlink()
    gs.io.write_shards(STORED, tmp_path, 2)
    first = files(tmp_path)
    gs.io.write_shards(STORED, tmp_path, 5)
    (tmp_path / "notes.txt").write_text("mine")
    gs.io.write_shards(STORED, tmp_path, 2)
    assert files(tmp_path) == first | {"notes.txt": b"mine"}


@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupted_write_leaves_the_old_shards_or_none(pool, tmp_path, earlier):
    folder, killed = tmp_path / "shards", tmp_path / "killed"
    shutil.copytree(SAMPLE, folder) if earlier else folder.mkdir()
    before = files(folder)

    def parts():
        yield {"node_ids": np.arange(3)}
        shutil.copytree(folder, killed)  # what SIGKILL would leave
        with pytest.raises(BlockingIOError, match="one writer"):
            gs.io.write_shards(STORED, folder, 2)
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        replace_contents(folder, {}, parts())
    assert files(folder) == before
    assert gs.io.is_sharded(killed) == earlier
    if earlier:
        pool.run(_loads_as, 2, killed, STORED)
    gs.io.write_shards(STORED, killed, 2)
    assert len(files(killed)) == 3


@pytest.mark.parametrize(
    "changes,parts,cause",
    [
        ({}, 0, "parts must be from 1"),
        ({"num_nodes": 5}, 2, "less than 5"),
        ({"x": torch.ones(5)}, 2, "x must have a row for each of the 6 nodes"),
        ({"x": torch.ones(6).bfloat16()}, 2, "bfloat16"),
        ({"val_idx": torch.tensor([6])}, 2, "val_idx must be at least 0"),
        ({"val_idx": torch.ones(6).bool()}, 2, "val_idx must be int32 or int64"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, changes, parts, cause):
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        gs.io.write_shards(dataclasses.replace(STORED, **changes), tmp_path / "out", parts)
    assert not files(tmp_path)


def test_the_command(pool, tmp_path, capsys):
    from gnnscatter_apps.cli import main

    rows = [f"{10 * v + 10};{10 * u + 10}\n" for u, v in STORED.edge_index.T.tolist()]
    (tmp_path / "g.csv").write_text("".join(rows))
    words = ["partition", f"{tmp_path}/g.csv", "--parts", "2", "--columns", "1,0", "--relabel"]
    assert main([*words, "--out", f"{tmp_path}/new/out"]) == 0
    printed = capsys.readouterr().out
    assert all(s in printed for s in ("cut: 1 of 7 edges", "halo: 1 rows", "balance: 1.077"))
    data = gs.io.GraphData(STORED.edge_index, 6, original_ids=STORED.original_ids)
    pool.run(_loads_as, 2, tmp_path / "new" / "out", data)
    assert main([*words, "--out", str(tmp_path)]) == 1
    assert "it holds g.csv" in capsys.readouterr().err
    with pytest.raises(ValueError, match="load_shard"):
        gs.read_graph(tmp_path / "new" / "out")
