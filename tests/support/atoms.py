"""Systems of atoms, and the comparison of two calculators on them."""

import re
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.md import VelocityVerlet
from ase.stress import full_3x3_to_voigt_6_stress

GUIDE = Path(__file__).parents[2] / "docs/guide/ase.md"


def from_the_guide(marker, **names):
    """What the guide's Python block with this marker defines."""
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S)
    exec(next(block for block in blocks if marker in block), names)
    return names


def systems(first, second, a):
    """By name, systems of two elements. `a` is the constant of their face-centred cubic lattice."""
    crystal, near = bulk(first, "fcc", a=a, cubic=True) * (2, 1, 1), a / 2**0.5
    sheared = crystal.copy()
    sheared.set_cell(crystal.cell @ [[1.03, 0.1, 0], [0, 0.98, -0.07], [0.02, 0, 1]], True)
    sheared.positions[::3] += sheared.cell[0] * 2 - sheared.cell[2]  # outside the cell
    found = {
        "crystal": crystal,
        "sheared": sheared,
        "left-handed": Atoms(crystal.numbers, crystal.positions, cell=-crystal.cell[:], pbc=True),
        "one atom in a small cell": bulk(first, "fcc", a=a),
        "slab with a thin gap": fcc111(first, (2, 1, 3), a=a, vacuum=near / 2),
        "slab with two vectors": fcc111(first, (2, 1, 2), a=a),
        "wire": Atoms(crystal.numbers, crystal.positions, cell=crystal.cell, pbc=(1, 0, 0)),
        "molecule": Atoms(crystal.numbers[:5], crystal.positions[:5]),
        "molecule in a box": Atoms(crystal.numbers[:5], crystal.positions[:5], cell=[a, a, a]),
        "dimer": Atoms([first] * 2, [[0, 0, 0], [near, 0, 0]]),
        "no edges": Atoms([first] * 2, [[0, 0, 0], [20, 0, 0]], cell=[40, 40, 40], pbc=True),
        "one atom": Atoms([first]),
    }
    for atoms in found.values():
        atoms.symbols[1::2] = second
        atoms.info.clear()
        atoms.rattle(a / 50, seed=1)
    return found


def assert_same(ours, theirs, named, tolerance, each_atom=True):
    """Returns the bytes of our results, which all ranks must share."""
    bits = []
    for name, atoms in named.items():
        properties = ["energy", "forces"]
        properties += ["energies"] * each_atom + ["stress"] * bool(atoms.cell.rank == 3)
        for key in properties:
            got, want = (calc.get_property(key, atoms) for calc in (ours, theirs))
            if key == "stress" and np.ndim(want) == 2:  # ASE admits both forms
                want = full_3x3_to_voigt_6_stress(want)
            assert np.shape(got) == np.shape(want), key
            limit = tolerance / 10 if key == "stress" else tolerance
            np.testing.assert_allclose(got, want, tolerance / 10, limit, err_msg=f"{key}: {name}")
            bits.append(np.asarray(got).tobytes())
        assert ours.get_property("free_energy", atoms) == ours.get_property("energy", atoms)
    return bits


def assert_keeps_its_energy(atoms, femtoseconds, steps):
    """A run at constant energy. Returns the bytes of the last positions."""
    speeds = np.random.default_rng(0).normal(size=(len(atoms), 3))
    atoms.set_momenta(speeds * np.sqrt(atoms.get_masses() * units.kB * 100)[:, None])
    dynamics = VelocityVerlet(atoms, femtoseconds * units.fs)
    energies = np.array(
        [(atoms.get_total_energy(), atoms.get_kinetic_energy()) for _ in dynamics.irun(steps)]
    )
    total, kinetic = np.ptp(energies, axis=0)
    assert total < kinetic / 100, (total, kinetic)
    return atoms.positions.tobytes()
