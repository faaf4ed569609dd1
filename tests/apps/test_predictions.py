"""From a user's tables to predictions, by the commands."""

import argparse
import csv
import os
import signal
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pytest
from fresh import wait_for
from gnnscatter_apps import _outputs, bench, cli, predict, train
from gnnscatter_apps.bench._measure import measure

import gnnscatter as gs

COUNT = 200
IDS = ["=cmd()", "-7", "@x, y", *(f"user{n * 37 % 1000}" for n in range(3, COUNT))]
LABELS = np.array(["+good", "bad"])[np.arange(COUNT) % 2]


def parse(command, words):
    command.add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(words.split())


@pytest.fixture
def folder(tmp_path):
    """Two communities. The last node has no edge, and a third of the labels are missing."""
    rng, ids = np.random.default_rng(0), np.array(IDS)
    ends = rng.integers(99, size=(2, 2000)) * 2 + rng.integers(2, size=2000)
    pd.DataFrame({"source": ids[ends[0]], "target": ids[ends[1]]}).to_csv(
        tmp_path / "e.csv", index=False
    )
    x = rng.random((COUNT, 3)) + np.eye(3)[np.arange(COUNT) % 2]
    table = pd.DataFrame(
        {
            "id": ids,
            "label": np.where(np.arange(COUNT) % 3, LABELS, None),
            "a": x[:, 0],
            "b": x[:, 1],
            "c": x[:, 2],
        }
    )
    duckdb.from_df(table.sample(frac=1, random_state=0)).write_parquet(str(tmp_path / "n.parquet"))
    table[["c", "id", "b", "a"]].to_csv(tmp_path / "unlabelled.csv", index=False)
    return tmp_path


def _in_small_blocks(mesh, function, args):
    before, _outputs._BLOCK_BYTES = _outputs._BLOCK_BYTES, 1500
    try:
        return function(mesh, args)
    finally:
        _outputs._BLOCK_BYTES = before


@pytest.mark.parametrize(
    "model", ["sage", *(pytest.param(m, marks=pytest.mark.slow) for m in ("gcn", "gat"))]
)
def test_train_and_predict(pool, folder, model):
    def run(ranks, command, words):
        function = train._train if command is train else predict._predict
        return pool.run(
            _in_small_blocks, ranks, function, parse(command, words.replace("./", f"{folder}/"))
        )[0]

    outputs = (
        "--predictions ./out.csv --embeddings ./out.npz --checkpoint ./run --checkpoint-every 99"
    )
    assert (
        run(
            2,
            train,
            f"./e.csv --node-data ./n.parquet --model {model} --epochs 30 --lr 0.05 {outputs}",
        )
        > 0.9
    )
    with (folder / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == [f"'{i}" if i[0] in "=@" else i for i in sorted(IDS)]
    want = dict(zip(IDS, LABELS, strict=True))
    assert {row["prediction"] for row in rows} == {"'+good", "bad"}
    assert np.mean([want[r["id"].lstrip("'")] == r["prediction"].lstrip("'") for r in rows]) > 0.9
    first = dict(np.load(folder / "out.npz"))
    assert first["id"].tolist() == sorted(IDS) and first["embedding"].shape == (COUNT, 16)

    assert (
        cli.main(
            f"partition {folder}/e.csv --node-data {folder}/unlabelled.csv "
            f"--parts 3 --out {folder}/s".split()
        )
        == 0
    )
    for source in "./e.csv --node-data ./unlabelled.csv", "./s":
        run(
            2 if model == "sage" else 3,
            predict,
            f"{source} --checkpoint ./run --predictions ./again.parquet --embeddings ./again.npz",
        )
        again = duckdb.read_parquet(str(folder / "again.parquet")).fetchall()
        assert [row[:2] for row in again] == [
            (r["id"].lstrip("'"), r["prediction"].lstrip("'")) for r in rows
        ]
        assert [row[2] for row in again] == pytest.approx(
            [float(r["confidence"]) for r in rows], abs=1e-5
        )
        np.testing.assert_allclose(
            np.load(folder / "again.npz")["embedding"], first["embedding"], atol=1e-5
        )


def _disk_is_full(mesh, args):
    def fail(path, header, blocks):
        path.write_text("id,predi")
        next(blocks)
        raise OSError("No space left on device")

    before, _outputs._write_csv = _outputs._write_csv, fail
    try:
        with pytest.raises(OSError, match=r"cannot write .*out\.csv: No space"):
            _in_small_blocks(mesh, train._train, args)
    finally:
        _outputs._write_csv = before


def test_a_failed_write_leaves_the_old_file(pool, folder):
    (folder / "out.csv").write_text("old")
    before = sorted(folder.iterdir())
    words = (
        f"{folder}/e.csv --node-data {folder}/n.parquet --epochs 1 --predictions {folder}/out.csv"
    )
    pool.run(_disk_is_full, 2, parse(train, words))
    assert sorted(folder.iterdir()) == before and (folder / "out.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train e.csv --predictions out.txt", "must end in .csv or .parquet"),
        ("train e.csv --predictions e.csv", "would replace the input"),
        ("train e.csv --embeddings no/such/folder.npz", "folder that exists"),
        ("predict e.csv --checkpoint run", "nothing to write"),
        ("bench gcn --nodes 2 --procs-per-node 4", "torchrun --nnodes 2 --nproc-per-node 4"),
        ("bench gcn --nodes 1 --procs-per-node 2 --ranks 3", "make 2 ranks"),
    ],
)
def test_mistakes_get_a_message_before_any_work(words, message, capsys):
    assert cli.main(words.split()) == 1
    assert message in capsys.readouterr().err


def test_bench_takes_shards(pool, folder):
    gs.io.partition_file(folder / "e.csv", folder / "s", 4, relabel=True)
    figures = pool.run(measure, 2, parse(bench, f"gcn --num-epochs 1 --graph {folder}/s"))[0]
    assert (figures["nodes"], figures["edges"]) == (198, 2000)


@pytest.mark.slow
def test_sigterm_ends_in_a_checkpoint(pool, folder):
    words = f"{folder}/e.csv --node-data {folder}/n.parquet --checkpoint {folder}/run"
    words += " --epochs 10000000 --ranks 2"
    command = [
        sys.executable,
        "-m",
        "gnnscatter_apps",
        "train",
        *words.split(),
        "--checkpoint-every",
        "500",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            wait_for(lambda: (folder / "run/checkpoint.json").exists() or job.poll())
            os.kill(job.pid, signal.SIGTERM)
            output = job.communicate(timeout=60)[0]
        finally:
            job.kill()
    assert job.returncode == 128 + signal.SIGTERM
    assert f"after epoch {pool.run(_epoch, 1, folder / 'run')[0]};" in output


def _epoch(mesh, folder):
    return gs.load(folder, {"epoch": None})["epoch"]
