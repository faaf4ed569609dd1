"""The manual as users read it: its examples run, and its links lead somewhere."""

import contextlib
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from copy import deepcopy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cuda_pools import emulated  # noqa: F401
from reference import close

import gnnscatter as gs

ROOT = Path(__file__).parents[2]
# These pages need more than a pool of ranks, and the named files run their examples.
ELSEWHERE = {
    "ase": "tests/support/atoms.py",
    "clusters": "tests/control/test_launchers.py",
    "own-data": "tests/apps/test_own_data_guide.py",
}
GUIDE = sorted(page.stem for page in ROOT.glob("docs/guide/*.md") if page.stem not in ELSEWHERE)


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def scripts(page):
    """A block that imports gnnscatter begins a script, and the next ones continue it."""
    found = []
    for block in blocks(f"docs/guide/{page}.md"):
        found += [""] * ("import gnnscatter" in block)
        found[-1] += block
    return found


def example(page, marker="", **names):
    """What the page's first Python block with this marker defines."""
    names |= {"torch": torch, "F": F, "gs": gs}
    exec(next(block for block in blocks(page) if marker in block), names)
    return names


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def readme_script(mesh):
    from torch_geometric.data import Data
    from torch_geometric.nn import GCN

    torch.manual_seed(0)
    data = Data(torch.randn(30, 4), torch.randint(30, (2, 90)), y=torch.randint(3, (30,)))
    data.train_mask, alone = torch.rand(30) < 0.5, GCN(4, 8, 2, 3)
    with mock.patch.object(gs, "init", return_value=mesh):
        names = example("README.md", data=data, Net=lambda: deepcopy(alone))
    loss = F.cross_entropy(alone(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])
    loss.backward()
    close(names["loss"].full(), loss)
    for ours, theirs in zip(names["model"].parameters(), alone.parameters(), strict=True):
        close(ours.grad, theirs.grad)


@pytest.mark.needs_pyg
def test_the_readmes_two_lines(run):
    run(readme_script, 3)


def printed(mesh, script, folder, alone=False):
    """With `alone`, the two lines do nothing. The pool has called `gs.init` already."""
    changes = {"distribute": lambda data: data, "parallelize": lambda model: model} if alone else {}
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as out,
        mock.patch.object(signal, "signal"),
        mock.patch.multiple(gs, init=lambda **_: mesh, **changes),
    ):
        exec(compile(script, "example", "exec"), {"__name__": "example"})
    return numbers(out.getvalue())


def each_script():
    for page in GUIDE:
        for number, script in enumerate(scripts(page)):
            marks = [pytest.mark.needs_pyg] * ("torch_geometric" in script)
            marks += [pytest.mark.slow] * bool(re.search("torch.(compile|cuda)|__main__", script))
            yield pytest.param(script, marks=marks, id=f"{page}-{number}")


@pytest.mark.parametrize("script", list(each_script()))
def test_a_script_of_the_guide_prints_the_same_on_any_ranks(request, script, tmp_path):
    if "__main__" in script:  # it starts and compares its own ranks
        (tmp_path / "script.py").write_text(script)
        shell("python script.py", tmp_path)
        return
    pool = request.getfixturevalue("emulated" if "torch.cuda" in script else "pool")
    grids = {"size": 1}, {"size": 3}
    if "graph_parallel=2" in script:
        grids = {"size": 2, "graph_parallel": 1}, {"size": 4, "graph_parallel": 2}
    results = []
    for grid in grids:
        (folder := tmp_path / str(size := grid.pop("size"))).mkdir()
        results.append(pool.run(printed, size, script, folder, **grid)[0])
    assert results[1] == pytest.approx(results[0], rel=1e-5, abs=1e-4)
    assert bool(results[0]) == ("print(" in script)


def shell(line, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
    done = subprocess.run(line, shell=True, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commands(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


@pytest.mark.needs_pyg
def test_the_first_script_prints_what_it_does_without_gnnscatter(pool, tmp_path):
    script = blocks("docs/guide/scripts.md")[0]
    (want,) = pool.run(printed, 1, script, tmp_path, True, device="cpu")
    assert want[-2] < want[0]
    assert pool.run(printed, 3, script, tmp_path)[0] == pytest.approx(want, abs=1e-4)


@pytest.mark.slow
@pytest.mark.needs_pyg
@pytest.mark.parametrize(
    "line",
    [line for page in ("README", *(f"docs/guide/{each}" for each in GUIDE))
     for line in commands(f"{page}.md")],
)  # fmt: skip
def test_a_command_works(pool, line, tmp_path):
    words, script = shlex.split(line, comments=True), blocks("docs/guide/scripts.md")[0]
    if words[0] == "pip":  # `make test-all` installs the extras for real
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert words[2].strip(".[]") in project["optional-dependencies"]
    elif words[0] == "make":  # `make test` would run this suite again
        planned = shell(f"make --dry-run --no-print-directory {words[1]}", ROOT).splitlines()[-1]
        if words[1] == "bench":
            assert "check passed" in shell(planned.removeprefix(".venv/bin/"), tmp_path)
    elif "script.py" in words:
        (tmp_path / "script.py").write_text(script)
        (want,) = pool.run(printed, 1, script, tmp_path, True, device="cpu")
        assert numbers(shell(line, tmp_path)) == pytest.approx(want, abs=1e-4)
    else:
        edges = (f"{node},{(node + 2) % 40}\n" for node in range(40))
        nodes = (f"{node},{node % 2 + node / 100},{'ab'[node % 2]}\n" for node in range(40))
        (tmp_path / "edges.csv").write_text("source,target\n" + "".join(edges))
        (tmp_path / "nodes.csv").write_text("id,size,label\n" + "".join(nodes))
        assert shell(line, tmp_path)
        assert (tmp_path / "out.csv").exists() == ("out.csv" in words)


def layers(mesh):
    torch.manual_seed(0)
    edges, x = torch.randint(9, (2, 40)), torch.randn(10, 4)

    def defined(page, name):
        (block,) = (each for each in blocks(f"docs/guide/{page}.md") if f"class {name}" in each)
        names = {"torch": torch, "gs": gs}
        exec(block[block.index("class ") :].split("\n\n\n")[0], names)
        return names[name]

    edge_conv = defined("custom-layers", "Layer")(4)
    centred = defined("rank-local", "Centred")(4, 4)

    def summed(rows):
        return torch.zeros(10, 4).index_add_(0, edges[1], rows)

    messages = edge_conv.linear(torch.cat([x[edges[0]], x[edges[1]]], 1)).relu()
    sums = F.linear(summed((x - x.mean(0))[edges[0]]), centred.weight, centred.bias)
    data = gs.distribute(gs.io.GraphData(edges, 10, x=x))
    graph = gs.DistGraph.from_global(edges, 10)
    close(graph.unshard(centred.to(mesh.device)(graph.shard(x), graph)), sums)
    for layer, want in (edge_conv, summed(messages)), (centred, sums):
        close(layer.to(mesh.device)(data.x, data.edge_index).full(), want)
        close(gs.parallelize(layer)(data.x, data.edge_index).full(), want)
        close(graph.unshard(layer(graph.shard(x), graph)), want)


def test_the_pages_layers_work_on_both_levels(run):
    run(layers, 3)


def weighted_loss(mesh):
    torch.manual_seed(0)
    x, labels, weight = torch.randn(11, 4), torch.randint(3, (11,)), torch.rand(3)
    labels[:5], alone = -100, torch.nn.Linear(4, 3)  # so that one rank has no label
    model = gs.DataParallel(deepcopy(alone).to(mesh.device))
    rows = (each.tensor_split(mesh.size)[mesh.rank].to(mesh.device) for each in (x, labels))
    recipe = example("docs/guide/rank-local.md", "def cross_entropy")["cross_entropy"]
    got = recipe(model(next(rows)), next(rows), weight.to(mesh.device))
    want = F.cross_entropy(alone(x), labels, weight)
    got.backward()
    want.backward()
    close(got.full(), want)
    close(model.weight.grad, alone.weight.grad)


def test_the_recipe_for_class_weights_and_ignored_labels(run):
    run(weighted_loss, 3)


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.+)$", page.read_text())
        return {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}

    pages, broken = list(ROOT.glob("docs/*/*.md")), []
    for page in *ROOT.glob("*.md"), *ROOT.glob("cuda/*.md"), *pages:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in pages if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/reference/api.md").read_text()
    for module in (gs, gs.nn, gs.ops, gs.comm, gs.io, gs.testing, gs.transport):
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", page)] == []


def test_the_plot_shows_the_tables_figures():
    plot_speed = pytest.importorskip("plot_speed")
    drawn = re.findall(r">([\d.]+)x</text>", (ROOT / "docs/images/speed.svg").read_text())
    listed = [ratio for ratios in plot_speed.headline_rows().values() for ratio in ratios]
    assert sorted(map(float, drawn)) == sorted(listed) != []
