"""The weights in SevenNet's package, against its own calculator. `make test-potentials` runs it."""

import importlib.util

import pytest
from ase import Atoms
from ase.calculators.mixing import SumCalculator
from atoms import assert_keeps_its_energy, assert_same, from_the_guide, systems

from gnnscatter.ase import Calculator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("sevenn"), reason="needs sevenn"),
]


def own(*args, **options):
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator(*args, device="cpu", **options)


def metals():
    return systems("Cu", "Au", 3.9)


def all_systems(mesh):
    theirs = own("7net-0")
    return assert_same(Calculator.from_sevennet(theirs), theirs, metals(), 5e-5)


def test_sevennet_0(pool):
    first, *others = pool.run(all_systems, 3, device="cpu")
    assert all(bits == first for bits in others)


def modalities(mesh):
    atoms, energies = metals()["sheared"], []
    for modal in "PBE", "R2SCAN":
        theirs = own("7net-mf-0", modal=modal)
        assert_same(Calculator.from_sevennet(theirs), theirs, {modal: atoms}, 5e-5)
        energies.append(theirs.get_potential_energy(atoms))
    assert abs(energies[0] - energies[1]) > 1
    with pytest.raises(ValueError, match="but one is 118"):
        Calculator.from_sevennet(theirs).get_forces(Atoms("CuOg", [[0, 0, 0], [2, 0, 0]]))
    with pytest.raises(TypeError, match="such as D3"):
        Calculator.from_sevennet(SumCalculator([theirs]))


def test_the_modality_is_followed_and_the_rest_refused(pool):
    pool.run(modalities, 2, device="cpu")


def constant_energy(mesh):
    atoms = metals()["crystal"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gnnscatter.init", lambda: mesh)  # the pool has called it
        from_the_guide("from_sevennet", atoms=atoms)
    return assert_keeps_its_energy(atoms, 2, 40)


def test_a_run_keeps_its_energy(pool):
    assert len(set(pool.run(constant_energy, 2, device="cpu"))) == 1
