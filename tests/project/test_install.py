"""The package as users get it, and the README as they read it."""

import contextlib
import io
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from copy import deepcopy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from packaging.requirements import Requirement
from packaging.version import Version
from reference import close

import gnnscatter as gs

ROOT = Path(__file__).parents[2]


def call(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_command_works(tmp_path, source):
    copy, home = tmp_path / "copy", tmp_path / "home"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    pip, flags = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        call(*pip, "wheel", *flags, "--wheel-dir", tmp_path, copy, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    else:
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], [*who, "commit", "--no-gpg-sign", "-m", "copy"]):
            call("git", *words, cwd=copy)
        target = f"git+{copy.as_uri()}"
    # The new environment borrows the dependencies, but not this one's link to the checkout.
    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(
        home / "bin/python", "-m", "pip", "install", "--ignore-installed", *flags, target, cwd=home
    )
    shutil.rmtree(copy)
    sources = {path.name for path in (ROOT / "cuda").glob("*.cu*")}
    assert sources <= {path.name for path in (packages / "gnnscatter_cuda").iterdir()}
    words = "bench gather --num-rows 9 --out-rows 9 --num-cols 1 --num-epochs 1"
    assert "check passed" in call(home / "bin/gnnscatter", *words.split(), cwd=home)
    assert list(packages.glob("gnnscatter/_kernels/cpu/__pycache__/*.nbi"))  # its own, and cached


def pins(name):
    text = (ROOT / f"ci/requirements{name}.txt").read_text()
    return {package: Version(pin) for package, pin in re.findall(r"(?m)^(.+)==(.+)$", text)}


def test_the_ranges_end_at_the_versions_that_are_tested():
    def bounds(requirements):
        found = {each.name: each.specifier for each in map(Requirement, requirements)}
        return {name: {s.operator: Version(s.version) for s in found[name]} for name in found}

    def after(version):
        return Version(f"{version.major}.{version.minor + 1}")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = {name: bounds(optional[name]) for name in ("ase", "pyg", "plot")}
    assert extras["pyg"].pop("torch") == {"<": after(pins("-newest-pyg")["torch"])}
    newest = pins("") | pins("-newest")
    assert bounds(project["dependencies"]) | extras["ase"] | extras["pyg"] | extras["plot"] == {
        name: {">=": oldest, "<": after(newest[name])} for name, oldest in pins("-oldest").items()
    }


def example(page, marker="", **names):
    """What the page's first Python block with this marker defines."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    names |= {"torch": torch, "F": F, "gs": gs}
    exec(next(block for block in blocks if marker in block), names)
    return names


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


def layers(mesh):
    torch.manual_seed(0)
    edges, x = torch.randint(9, (2, 40)), torch.randn(10, 4)
    edge_conv = example("README.md", "class EdgeConv")["EdgeConv"](4)
    centred = example("docs/guide/custom-layers.md", "class Centred")["Centred"](4, 4)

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


def printed(mesh, page, alone=False):
    changes = {"distribute": lambda data: data, "parallelize": lambda model: model} if alone else {}
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        mock.patch.multiple(gs, init=lambda: mesh, **changes),
    ):
        example(f"docs/{page}.md")
    return [float(number) for number in re.findall(r"\d+\.\d+", out.getvalue())]


@pytest.mark.needs_pyg
def test_the_guides_script_prints_what_it_does_without_gnnscatter(pool):
    (want,) = pool.run(printed, 1, "guide/scripts", True, device="cpu")
    assert want[-2] < want[0]
    assert pool.run(printed, 3, "guide/scripts") == [pytest.approx(want, abs=1e-4)] * 3


@pytest.mark.parametrize("page", ["guide/custom-layers", "guide/rank-local", "reference/layers"])
def test_a_pages_script_learns_alike_on_any_ranks(pool, page):
    (want,) = pool.run(printed, 1, page)
    assert want[-1] < want[0]
    assert pool.run(printed, 3, page) == [pytest.approx(want, abs=1e-4)] * 3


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
