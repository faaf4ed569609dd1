"""ci/gpu.sh and its benchmark, as far as they go without a GPU."""

import importlib
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import gnnscatter as gs

CI = Path(__file__).parents[1] / "ci"


def run_script(tmp_path, python, *stages):
    """With a shell function of its arguments in Python's place."""
    (tmp_path / "python").write_text(f'#!/bin/sh\ncase "$*" in {python} esac\n')
    (tmp_path / "python").chmod(0o755)
    env = os.environ | {"PYTHON": str(tmp_path / "python"), "LOGS": str(tmp_path / "logs")}
    return subprocess.run([CI / "gpu.sh", *stages], env=env, capture_output=True, text=True)


def test_one_failure_hides_no_other_stage(tmp_path):
    python = "-c*) echo sm_90;; *one_pe*) exit 1;; *two_pes*) exit 124;;"
    done = run_script(tmp_path, python)
    results = dict(re.findall(r"(?m)^([a-z-]+) +(\S.*?) +\d+ s$", done.stdout))
    assert done.returncode == 1 and len(results) == 10
    assert (results["one-pe"], results["two-pes"]) == ("FAILED", "timed out")
    assert results["commands"] == results["targets"] == "passed"
    assert run_script(tmp_path, python, "compile", "targets").returncode == 0


def test_no_gpu_or_an_unknown_stage_is_no_pass(tmp_path):
    assert "needs a GPU" in run_script(tmp_path, "-c*) exit 1;;").stderr
    assert run_script(tmp_path, "-c*) echo sm_90;;", "kernel").returncode == 2


def small_benchmark(_, *more):
    gs.shutdown()
    words = ["", "--device", "cpu", "--nodes", "32", "--edges", "200", "--widths", "4", *more]
    with mock.patch("sys.argv", words), mock.patch("builtins.print") as printed:
        assert importlib.import_module("gpu_targets").main() == 0
    return [call.args[0] for call in printed.call_args_list]


def test_the_benchmark_checks_and_times_every_case(pool):
    lines = pool.run(small_benchmark, 1, backend="torch", device="cpu")[0]
    pool.job = None
    assert [line.split()[2] for line in lines[2:]] == ["aggregate", "gather", "scatter", "GCN"] * 2


@pytest.mark.slow
def test_the_benchmark_of_users_layers_runs(pool):
    lines = pool.run(small_benchmark, 1, "--layers", backend="torch", device="cpu")[0]
    pool.job = None
    assert [line.split()[2] for line in lines[2:]] == ["mlp", "filter", "attention"]
