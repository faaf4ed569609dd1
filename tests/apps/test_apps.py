"""The gnnscatter command."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gnnscatter_apps import bench, cli, train
from gnnscatter_apps.bench import _synthetic
from reference import exact

import gnnscatter as gs

GCN = "gcn --num-vertices 301 --num-edges 2000 --num-features 5 --num-epochs 2"
LAYER = "--num-vertices 90 --num-edges 500 --num-features 8 --mini-batch-size 2"


def parse(command, words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(words.split())


def measure(run, size, words, **options):
    return run(bench.measure, size, parse(bench, words), **options)[0]


@pytest.mark.parametrize("kind", _synthetic.KINDS)
def test_shares_make_up_one_graph(kind):
    whole = _synthetic.edges(kind, 1000, 70_000, range(70_000), 1)
    shares = [_synthetic.edges(kind, 1000, 70_000, s, 1) for s in (range(9), range(9, 70_000))]
    exact(torch.cat(shares, 1), whole)
    assert 0 <= whole.min() < whole.max() < 1000
    hub = whole[1].bincount().max()
    assert hub > 2000 if kind == "rmat" else hub < 120


@pytest.mark.slow
def test_training_does_not_depend_on_the_grid(pool):
    words = f"{GCN} --graph rmat --dtype float64 --mini-batch-size 3"
    runs = [
        measure(pool.run, n, words, graph_parallel=g) for n, g in ((1, 1), (3, 3), (4, 2), (4, 1))
    ]
    assert [run["loss"] for run in runs] == pytest.approx([runs[0]["loss"]] * 4, rel=1e-9)


@pytest.mark.parametrize(
    ("words", "baselines"),
    [
        ("gather --num-rows 16 --num-cols 13 --out-rows 24 --mini-batch-size 23", 2),
        ("scatter --num-rows 16 --num-cols 2 --out-rows 8 --mini-batch-size 5 --dtype bfloat16", 2),
        pytest.param(f"{GCN} --graph grid", 3, marks=pytest.mark.needs_pyg),
        *(
            pytest.param(f"{case} {LAYER}", 3, marks=pytest.mark.slow)
            for case in ("mlp", "filter", "attention")
        ),
    ],
)
def test_baselines_agree(pool, words, baselines):
    figures = measure(pool.run, 2, f"{words} --num-epochs 2 --compare")
    assert len(figures["baselines"]) == baselines
    assert min(figures["bytes_sent"]) > 0


def test_the_baseline_in_one_process_may_use_all_cores(monkeypatch):
    bound = []
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(gs, "spawn", lambda *_, bind, **__: [bound.append(bind)])
    for words in "gcn --compare", "gcn", "gather --compare":
        bench.run(parse(bench, f"{words} --ranks 2"))
    assert bound == [False, True, True]


def test_the_ring_counts_each_ranks_packets(pool):
    figures = measure(pool.run, 3, "ring --num-epochs 1", backend="torch", device="cpu")
    assert (figures["case"], figures["graph"], figures["edges"]) == ("ring", "ring", 6)
    assert len(figures["packets_per_gather"]) == 3 and min(figures["packets_per_gather"]) >= 2


def with_a_wrong_operation(mesh, args):
    special = {"gcn": (gs.nn.GCNConv, "forward"), "mlp": (gs, "dist_message")}
    owner, name = special.get(args.case, (gs, f"dist_{args.case}"))
    right = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *a, **k: right(*a, **k) * (1 + 0.01 * mesh.rank))
        with pytest.raises(RuntimeError, match="the result is wrong"):
            bench.measure(mesh, args)


@pytest.mark.parametrize(
    "case",
    [
        GCN,
        "gather",
        "scatter",
        f"mlp {LAYER}",
        pytest.param(f"attention {LAYER}", marks=pytest.mark.slow),
    ],
)
def test_the_check_catches_a_wrong_result(pool, case):
    pool.run(with_a_wrong_operation, 2, parse(bench, f"{case} --num-rows 99 --out-rows 50"))


@pytest.mark.slow
def test_sweep_writes_json_and_a_plot(tmp_path, capfd):
    files = f"--json {tmp_path}/a.json --plot {tmp_path}/a.png"
    assert cli.main(f"bench {GCN} --ranks 1,2 --disable-distconv {files}".split()) == 0
    stored = json.loads((tmp_path / "a.json").read_text())
    assert (stored["format"], stored["version"]) == ("gnnscatter-bench", 1)
    assert [(run["ranks"], run["graph_parallel"]) for run in stored["runs"]] == [(1, 1), (2, 1)]
    (released,) = json.loads((Path(__file__).parents[1] / "samples/bench-v1.json").read_text())[
        "runs"
    ]
    kinds = {key: type(value) for key, value in released.items() if value is not None}
    assert {key: type(stored["runs"][0][key]) for key in kinds} == kinds
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    printed = capfd.readouterr().out
    assert all(words in printed for words in ("epoch", "edges/s", "bytes sent", "peak memory"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench gcn --disable-distconv --graph-parallel 2", "give only one"),
        ("bench gcn --json no/such/folder.json", "folder that exists"),
        ("bench gcn --backend mpi", "but is 'mpi'"),
        ("train no-such-file.npz", "no-such-file.npz"),
    ],
)
def test_mistakes_get_a_message(words, message, capsys):
    assert cli.main(words.split()) == 1
    assert message in capsys.readouterr().err
    assert not torch.distributed.is_initialized()


def two_communities(folder):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    edges = rng.integers(100, size=(2, 2000)) * 2 + rng.integers(2, size=2000)
    np.savetxt(folder / "edges.txt", edges.T, "%d")
    arrays = {"x": rng.normal(size=(200, 4)) + np.eye(4)[y], "y": y}
    np.savez(folder / "nodes.npz", **arrays)
    np.savez(folder / "whole.npz", edge_index=edges, **arrays)


@pytest.mark.slow
def test_train_joins_torchrun(tmp_path):
    two_communities(tmp_path)
    words = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    words += " -m gnnscatter_apps train edges.txt --node-data nodes.npz --epochs 40"
    done = subprocess.run(
        [sys.executable, *words.split()], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    label, score = done.stdout.splitlines()[-1].split(": ")
    assert label == "test accuracy"
    assert float(score) > 0.9


def test_shards_train_like_their_file(pool, tmp_path):
    two_communities(tmp_path)
    assert cli.main(f"partition {tmp_path}/whole.npz --parts 2 --out {tmp_path}/s".split()) == 0
    whole, shards = (
        pool.run(train._train, 2, parse(train, f"{tmp_path / name} --epochs 3"))
        for name in ("whole.npz", "s")
    )
    assert whole == shards


def test_bench_takes_a_file(pool, tmp_path):
    two_communities(tmp_path)
    for case in ("gcn", "scatter"):
        figures = measure(pool.run, 2, f"{case} --num-epochs 1 --graph {tmp_path}/edges.txt")
        assert (figures["nodes"], figures["edges"]) == (200, 2000)


@pytest.mark.slow
def test_cora_reaches_the_papers_accuracy(pool, data):
    assert pool.run(train._train, 2, parse(train, f"{data}/cora.npz --runs 10"))[0] >= 0.805
