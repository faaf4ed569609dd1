"""The package as users get it."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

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
