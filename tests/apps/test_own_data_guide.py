"""Every block of code in the guide to one's own data, on the tables that the page shows."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
from gnnscatter_apps import cli, train
from test_predictions import parse
from test_train_defaults import on_a_rank

PAGE = (Path(__file__).parents[2] / "docs/guide/own-data.md").read_text()


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def run_command(pool, folder, block):
    """What it prints. `train` and `predict` run on the pool's ranks, which have started already."""
    program, *words = shlex.split(block.replace("\\\n", ""))
    assert program == "gnnscatter"
    if words[0] == "partition":
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            assert cli.main(words) == 0
        return printed.getvalue()
    ranks = parse(train, " ".join(words[1:])).ranks or 1
    return pool.run(on_a_rank, ranks, folder, " ".join(words))[0]


def test_the_guide_runs_and_gives_what_it_says(pool, tmp_path):
    for name, table in zip(("edges.csv", "nodes.csv"), blocks("csv"), strict=True):
        (tmp_path / name).write_text(table)
    printed = [run_command(pool, tmp_path, block) for block in blocks("sh")]
    assert all("wrote" in each for each in printed), printed
    assert printed[0].endswith(*blocks("text"))
    out, again, incomes = (pd.read_csv(tmp_path / f"{n}.csv") for n in ("out", "again", "incomes"))
    assert out.id.tolist() == ["ann", "bob", "cy", "dee", "eli", "fay"]
    assert out.prediction.tolist() == ["stays"] * 3 + ["leaves"] * 3
    pd.testing.assert_frame_equal(out, again, atol=1e-5)
    assert incomes.prediction[:3].min() > 40_000 > incomes.prediction[3:].max()

    script = "\n".join([*blocks("python"), "print(list(out.shape))"])
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == "torch.Size([2, 12]) torch.Size([6, 2])\nann stays\n[2, 2]\n"
