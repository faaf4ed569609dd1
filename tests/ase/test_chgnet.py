"""The example for CHGNet, against its own calculator. `make test-potentials` runs it."""

import importlib.util

import pytest
from atoms import assert_same, systems

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("chgnet"), reason="needs chgnet"),
]


def all_systems(mesh):
    from chgnet.model import CHGNetCalculator
    from gnnscatter_apps.examples.chgnet_calculator import calculator

    named = systems("Cu", "Au", 3.9)
    del named["left-handed"]  # there its own calculator divides by a negative volume
    for atoms in named.values():
        if not atoms.pbc.all():  # its own calculator takes only crystals
            atoms.cell[~atoms.pbc] = 0
            atoms.center(vacuum=10, axis=(~atoms.pbc).nonzero()[0])
            atoms.pbc = True
    theirs = CHGNetCalculator(
        use_device="cpu", on_isolated_atoms="ignore", return_site_energies=True
    )
    return assert_same(calculator(mesh.device), theirs, named, 2e-4)


def test_the_recipe_for_angles(pool):
    first, *others = pool.run(all_systems, 3, device="cpu")
    assert all(bits == first for bits in others)
