"""`gs.spawn` where there is no script for the ranks to import."""

import importlib.util
import json
import subprocess
import sys

import pytest
from fresh import PATIENCE
from test_launchers import example

SHELL = """
import json, multiprocessing, sys
from IPython.core.interactiveshell import InteractiveShell

if sys.argv[2] == "forkserver":  # ranks start quickly, and know as little of the cells
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gnnscatter"])
    multiprocessing.get_context = lambda _=None: context
shell = InteractiveShell.instance(colors="nocolor")
for cell in json.loads(sys.argv[1]):
    shell.run_cell(cell, store_history=True).raise_error()
"""
CELLS = [
    """
import dataclasses, pickle, threading
__file__ = "cells.py"  # as an editor's interactive window has it
SCALE = 3

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE

@dataclasses.dataclass
class Result:
    value: float
    model: Net

class Refused(Exception):
    pass
""",
    """
def work(mesh, model):
    model = pickle.loads(pickle.dumps(model))  # as torch.save does
    return Result(gs.comm.all_reduce(model(torch.ones(1)).detach()).item(), model)

model, forward = Net(1, 1, bias=False), Net.forward
torch.nn.init.ones_(model.weight)
results = gs.spawn(work, 2, model, backend="torch")
assert [(type(each), each.value) for each in results] == [(Result, 6.0)] * 2
SCALE = 5
assert Net.forward is forward and results[1].model(torch.ones(1)) == 5
""",
    """
def fails(mesh):
    raise Refused(SCALE)

try:
    gs.spawn(fails, 1, backend="torch")
except Refused as error:
    print("raised", error, "raise Refused(SCALE)" in error.__notes__[0])
lock = threading.Lock()
try:
    gs.spawn(lambda mesh: lock, 1)
except TypeError as error:
    print(*error.__notes__)
""",
    """
import random, numpy as np

def draw(mesh=None):
    return torch.rand(1).item(), np.random.rand(), random.random()

def seed():
    torch.manual_seed(3), np.random.seed(4), random.seed(5)

torch.set_default_dtype(torch.float64)
seed()
first, second = draw(), draw()
seed()
assert gs.spawn(draw, 2, backend="torch") == [first] * 2
assert draw() == second
""",
]


def python(*words, folder, **options):
    done = subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not importlib.util.find_spec("IPython"), reason="needs IPython")
@pytest.mark.parametrize("start", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_spawn_takes_what_cells_define(tmp_path, monkeypatch, start):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    (tmp_path / "cells.py").write_text("raise SystemExit('a rank ran the file of cells')")
    cells = json.dumps([example("From a notebook"), *CELLS])
    output = python("-c", SHELL, cells, start, folder=tmp_path)
    assert "[2.0, 2.0]" in output and "raised 5 True" in output
    assert "Make such an object inside the function" in output


@pytest.mark.slow
def test_spawn_takes_a_program_from_standard_input(tmp_path):
    assert python("-", folder=tmp_path, input=example("From a notebook")) == "[2.0, 2.0]\n"
