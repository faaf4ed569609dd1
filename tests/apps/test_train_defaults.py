"""`train` and `predict` on tables of measurements, with no flag that says how to take them."""

import contextlib
import io
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from gnnscatter_apps import predict, train
from test_predictions import parse

import gnnscatter as gs

COUNT = 300
GROUP = np.arange(COUNT) % 3
SPLIT = np.array(["train", "train", "train", "val", "test"])[np.arange(COUNT) % 5]
SAMPLE = Path(__file__).parents[1] / "samples/train-v1"
FILES = "edges.csv --node-data nodes.csv"


def on_a_rank(mesh, folder, line):
    """What the command prints, or its error."""
    name, words = line.split(" ", 1)
    module, function = (train, train._train) if name == "train" else (predict, predict._predict)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            function(mesh, parse(module, words))
        except ValueError as error:
            return f"refused: {error}"
    return printed.getvalue()


@pytest.fixture
def command(pool, tmp_path):
    """In a folder with the edges of three communities."""
    rng = np.random.default_rng(0)
    ends = rng.integers(COUNT // 3, size=(2, 2400)) * 3 + rng.integers(3, size=2400)
    pd.DataFrame({"source": ends[0], "target": ends[1]}).to_csv(tmp_path / "edges.csv", index=False)

    def run(line, ranks=2):
        first, *others = pool.run(on_a_rank, ranks, tmp_path, line)
        assert all(other.startswith("refused") == first.startswith("refused") for other in others)
        return first

    return run


def write_nodes(folder, **columns):
    table = pd.DataFrame({"id": range(COUNT), "label": GROUP, "split": SPLIT} | columns)
    table.to_csv(folder / "nodes.csv", index=False)


def noisy(scale=1.0, offset=0.0, seed=1):
    return (GROUP + 0.4 * np.random.default_rng(seed).normal(size=COUNT)) * scale + offset


def scores(printed):
    """The plain guess's, and the model's."""
    return [float(line.split(": ")[1]) for line in printed.splitlines()[-2:]]


def saved_settings(mesh, folder):
    return gs.load(folder, {"settings": None})["settings"]


NOISE = np.random.default_rng(2).normal(size=COUNT)
ONE_HOT = {f"is_{n}": (np.arange(COUNT) // 30 == n) * 1 for n in range(10)}


@pytest.mark.parametrize(
    "columns",
    [
        {"height": noisy(10, 170)},
        {"charge": noisy(0.001, -0.001), "income": NOISE * 1e4 + 5e4, "same": 0.1},
        {"age": noisy(10, 30).round(), **ONE_HOT},
        {"kids": 2 * GROUP, **ONE_HOT},
        {"time": 1_700_000_000 + 20 * GROUP + np.arange(COUNT) % 10},
    ],
    ids=["one column", "mixed signs and scales", "beside categories", "count", "seconds"],
)
def test_measurements_are_scaled_by_column(command, tmp_path, columns):
    write_nodes(tmp_path, **columns)
    printed = command(f"train {FILES} --epochs 60", 1)
    guess, accuracy = scores(printed)
    assert "--scaling columns" in printed and accuracy >= 0.89
    assert guess == pytest.approx(1 / 3, abs=1e-4)


@pytest.mark.slow
def test_cora_keeps_its_accuracy(command, data):
    printed = command(f"train {data}/cora.npz")
    assert "--scaling rows" in printed and scores(printed)[1] == pytest.approx(0.816, abs=0.003)


@pytest.mark.slow
def test_replicas_learn_a_number(command, tmp_path):
    write_nodes(tmp_path, label=GROUP + 0.01 * NOISE, size=noisy())
    guess, error = scores(command(f"train {FILES} --graph-parallel 1 --epochs 60 --checkpoint run"))
    assert error < guess / 3


def test_counts_are_scaled_by_row(command, tmp_path):
    words = np.random.default_rng(0).poisson(0.03 + 0.2 * (np.arange(120) % 3 == GROUP[:, None]))
    write_nodes(tmp_path, **{f"word{n}": column for n, column in enumerate(words.T)})
    printed = command(f"train {FILES} --epochs 2")
    assert "--scaling rows" in printed
    assert printed == command(f"train {FILES} --epochs 2 --scaling rows")
    assert "--scaling none" in command(f"train {FILES} --epochs 1 --raw-features")
    assert "--scaling columns" in command(f"train {FILES} --epochs 1 --task regression")
    for unit, kind in (0.013, "rows"), (9.99, "columns"):  # as tf-idf, and as money
        write_nodes(tmp_path, **{f"c{n}": column * unit for n, column in enumerate(words.T)})
        assert f"--scaling {kind}" in command(f"train {FILES} --epochs 1")


def test_a_regression_keeps_its_scaling_for_predict(command, pool, tmp_path):
    price, size = 1000.0 * GROUP + 20 * NOISE - 500, noisy(10, 80)
    write_nodes(tmp_path, label=np.where(np.arange(COUNT) == 1, np.nan, price), size=size)
    printed = command(f"train {FILES} --epochs 80 --checkpoint run --predictions out.csv")
    known, test = (SPLIT == "train") & (np.arange(COUNT) != 1), SPLIT == "test"
    out = pd.read_csv(tmp_path / "out.csv")
    assert list(out) == ["id", "prediction"] and "test RMSE" in printed
    errors = price[test] - price[known].mean(), price[test] - out.prediction[test]
    guess, error = scores(printed)
    assert [guess, error] == pytest.approx([np.sqrt(np.mean(e**2)) for e in errors], rel=1e-4)
    assert error < guess / 3
    kind, mean, deviation = pool.run(saved_settings, 1, tmp_path / "run")[0]["scaling"]
    assert kind == "columns"
    assert mean + deviation == pytest.approx([size[known].mean(), size[known].std()], rel=1e-5)

    # Further nodes would change the statistics, and their labels would be in doubt.
    with (tmp_path / "nodes.csv").open("a") as file:
        file.write("900,?,train,1e6\n901,a|b,train,1e6\n")
    command(f"predict {FILES} --checkpoint run --predictions again.parquet", 1)
    again = duckdb.read_parquet(str(tmp_path / "again.parquet")).df()
    np.testing.assert_allclose(again.prediction[:COUNT], out.prediction, atol=0.01)


@pytest.mark.parametrize("offset", [300, -900, 50_000])
def test_whole_numbers_leave_a_choice(command, tmp_path, offset):
    label = (100 * GROUP + 10 * NOISE + offset).round()
    write_nodes(tmp_path, label=label.astype(int), size=noisy())
    assert "pass --task regression or --task classification" in command(f"train {FILES}")
    guess, _ = scores(command(f"train {FILES} --task regression --epochs 1"))
    errors = label[SPLIT == "test"] - label[SPLIT == "train"].mean()
    assert guess == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"f": 1, "label": [f"{n} kg" for n in range(COUNT)]}, "", "plain numbers"),
        ({"f": 1, "label": [f"{n % 40} kg" for n in range(COUNT)]}, "", "plain numbers"),
        ({"f": 1, "label": GROUP + 0.5}, "--task classification", "have fractions"),
        ({"f": 1, "label": np.array(list("abc"))[GROUP]}, "--task regression", "are text"),
        ({"f": 1, "label": GROUP - 1}, "", "--unlabelled=-1"),
        ({"f": 1, "label": GROUP - 1}, "--unlabelled=-1", "2 classes"),
        ({"f": 1, "label": GROUP - 1}, "--unlabelled=", "3 classes"),
        ({"f": 1, "label": GROUP + 1}, "", "3 classes"),
        ({"f": 1, "g": 2}, "", "features: f, g"),
        ({"f": 1, "label": 2e7 + GROUP * 1000 + 0.25}, "", "--task regression,"),
        ({"f": 1, "label": 7}, "", "two classes or more"),
        ({"city": "Rome"}, "", "nodes.csv has no features; add columns of numbers"),
    ],
)
def test_the_command_says_what_it_made_of_a_table(command, tmp_path, columns, flags, message):
    write_nodes(tmp_path, **columns)
    assert message in command(f"train {FILES} --epochs 1 {flags}")


def test_a_run_resumes_only_on_its_own_data(command, tmp_path):
    line, size = f"train {FILES} --checkpoint run --epochs 2", noisy()
    write_nodes(tmp_path, size=size)
    command(f"{line} --partitioner metis")
    for part, columns in {
        "labels": {"label": np.roll(GROUP, 1)},
        "features": {"size": size[::-1]},
        "splits": {"split": np.roll(SPLIT, 1)},
    }.items():
        write_nodes(tmp_path, **{"size": size} | columns)
        assert f"had other {part};" in command(line)
    write_nodes(tmp_path, size=size)
    assert "had other edges;" in command(f"{line} --columns target,source")
    files = tmp_path / "edges.csv", tmp_path / "shards"
    gs.io.partition_file(*files, 2, "even", node_data=tmp_path / "nodes.csv")
    assert "resuming" in command("train shards --checkpoint run --epochs 3", 1)
    pd.read_csv(files[0]).assign(weight=2).to_csv(files[0], index=False)
    assert "without edge weights" in command(f"predict {FILES} --checkpoint run")


def test_predictions_have_the_ids_of_a_file_that_counts_from_one(command, tmp_path):
    matrix = "%%MatrixMarket matrix coordinate pattern symmetric\n6 6 2\n2 1\n6 3\n"
    (tmp_path / "g.mtx").write_text(matrix)
    arrays = {"x": np.eye(6), "y": GROUP[:6], "train_idx": [0, 1, 2]}
    np.savez(tmp_path / "n.npz", **arrays)
    gs.io.partition_file(tmp_path / "g.mtx", tmp_path / "shards", 2, "even")
    for graph in "g.mtx", "shards":
        outputs = f"--predictions {graph}.csv --embeddings {graph}.npz"
        command(f"train {graph} --node-data n.npz --epochs 1 {outputs}")
        assert pd.read_csv(tmp_path / f"{graph}.csv").id.tolist() == [1, 2, 3, 4, 5, 6]
        assert np.load(tmp_path / f"{graph}.npz")["id"].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_stored_run_predicts_and_resumes_as_it_did(command, tmp_path):
    """The sample has no scaling, task or fingerprints, and -1 is one of its classes."""

    def assert_as_stored(name):
        got, want = (pd.read_csv(path) for path in (tmp_path / "out.csv", SAMPLE / name))
        pd.testing.assert_frame_equal(got, want, atol=2e-6)

    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    pd.read_csv(SAMPLE / "edges.csv").assign(heat=2).to_csv(tmp_path / "heat.csv", index=False)
    flags = "--node-data nodes.csv --checkpoint run --predictions out.csv"
    assert "may have used weights" in command(f"predict heat.csv {flags}")
    command(f"predict edges.csv {flags}")
    assert_as_stored("after-3.csv")
    for epochs in 4, 6:  # the second resumes from a checkpoint of today's
        assert "resuming" in command(f"train edges.csv {flags} --hidden 4 --epochs {epochs}", 1)
    assert_as_stored("after-6.csv")


def assert_predicts_as_trained(command, folder, files):
    printed = command(f"predict {files} --checkpoint run --predictions again.csv")
    assert "wrote" in printed, printed
    got, want = (pd.read_csv(folder / name) for name in ("again.csv", "out.csv"))
    pd.testing.assert_frame_equal(got, want, atol=1e-5)


def test_the_checkpoint_keeps_how_the_files_are_read(command, tmp_path):
    nodes = {"id": np.roll(range(COUNT), 1), "user": range(COUNT), "label": NOISE, "f": noisy()}
    table = pd.DataFrame(nodes | {"kind": GROUP - 1, "fold": SPLIT})
    table.to_csv(tmp_path / "nodes.csv", index=False, encoding="utf-16")
    (tmp_path / "edges.csv").write_text((tmp_path / "edges.csv").read_text(), "utf-16")
    flags = "--columns target,source --id-column user --label-column kind --split-column fold"
    line = f"train {FILES} --checkpoint run --predictions out.csv"
    command(f"{line} {flags} --unlabelled= --encoding utf-16 --epochs 1")
    assert "resuming" in command(f"{line} --epochs 2")
    table = table.drop(columns="kind").rename(columns={"f": "F"}).assign(split="new")
    table.to_csv(tmp_path / "nodes.csv", index=False, encoding="utf-16")
    assert_predicts_as_trained(command, tmp_path, FILES)


def test_the_direction_holds_between_shards_and_tables(command, tmp_path):
    write_nodes(tmp_path, f=noisy())
    for name in "directed", "undirected":
        options = {"node_data": tmp_path / "nodes.csv", "undirected": name == "undirected"}
        gs.io.partition_file(tmp_path / "edges.csv", tmp_path / name, 2, "even", **options)
    command("train undirected --checkpoint run --epochs 1 --predictions out.csv")
    assert_predicts_as_trained(command, tmp_path, FILES)
    assert_predicts_as_trained(command, tmp_path, "undirected")
    assert "with --undirected" in command("predict directed --checkpoint run")
    assert "resuming" in command(f"train {FILES} --checkpoint run --epochs 2")
    command(f"train {FILES} --checkpoint other --epochs 1")
    assert "without --undirected" in command("predict undirected --checkpoint other")


def test_a_lone_new_node_keeps_the_digits_that_the_model_needs(command, tmp_path):
    write_nodes(tmp_path, time=1_700_000_000 + 20 * GROUP)
    command(f"train {FILES} --checkpoint run --epochs 40", 1)
    (tmp_path / "edges.csv").write_text("0,0\n")
    (tmp_path / "nodes.csv").write_text("id,time\n0,1700000040\n")
    command(f"predict {FILES} --checkpoint run --predictions out.csv", 1)
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == [2]


def test_minus_one_is_a_value_in_a_regression(command, tmp_path):
    line = "train edges.csv --node-data n.npz --task regression --epochs 1"
    arrays = {"x": noisy(), "train_mask": SPLIT == "train", "test_mask": SPLIT == "test"}
    np.savez(tmp_path / "n.npz", y=GROUP - 1.0, **arrays)
    assert scores(command(line))[0] == pytest.approx(np.sqrt(2 / 3), abs=1e-4)
    np.savez(tmp_path / "n.npz", y=GROUP - 1, **arrays)
    assert "save y as floats" in command(line)
