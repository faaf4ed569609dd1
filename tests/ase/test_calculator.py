"""The calculator, against ASE's own Lennard-Jones calculator in one process."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator
from ase.filters import FrechetCellFilter
from ase.io import read, write
from ase.md import Langevin
from ase.optimize import BFGS
from ase.parallel import world
from atoms import assert_keeps_its_energy, assert_same, from_the_guide, systems
from torch import nn

import gnnscatter as gs
from gnnscatter.ase import Calculator


def argon():
    return systems("Ar", "Ne", 5.3)


def reference():
    return LennardJones(sigma=3.4, epsilon=0.0104, rc=8.0)


def guides():
    return from_the_guide("def lennard_jones")


def crystal(calc=None):
    atoms = argon()["crystal"]
    atoms.calc = calc or guides()["calc"]
    return atoms


def all_systems(mesh):
    return assert_same(guides()["calc"], reference(), argon(), 1e-12)


@pytest.mark.parametrize("ranks", [1, 3])
def test_results_are_ases_and_the_same_bits_on_all_ranks(run, ranks):
    first, *others = run(all_systems, ranks)
    assert all(bits == first for bits in others)


class Pairs(nn.Module):
    def __init__(self, sigma):
        super().__init__()
        self.sigma = nn.Parameter(torch.tensor(sigma, dtype=torch.float64))

    def forward(self, numbers, edge_index, vectors):
        vectors /= self.sigma.detach()
        powers, edge = vectors.square().sum(1) ** -3, (self.sigma / 8) ** 6
        return 2 * 0.0104 * (powers**2 - powers - edge**2 + edge).sum()

    def total(self, *arguments):
        return self(*arguments).view(1)


def forms_of_energy(mesh):
    named, function = {"sheared": argon()["sheared"]}, guides()["lennard_jones"]
    model, other = (Pairs(3.4 + mesh.rank).to(mesh.device) for _ in range(2))  # rank 0's counts
    for energy in model, other.total:
        assert_same(calc := Calculator(energy, 8), reference(), named, 1e-12, each_atom=False)
        with pytest.raises(PropertyNotImplementedError):
            calc.get_potential_energies(named["sheared"])
    assert model.sigma.grad is None
    column = Calculator(lambda *arguments: function(*arguments)[:, None], 8.0)
    named["sheared"].positions += 1e5  # where float32 has steps of 0.01
    for mode in torch.no_grad, torch.inference_mode:
        column.reset()
        with mode():
            assert_same(column, reference(), named, 1e-6)
    twice = LennardJones(sigma=3.4, epsilon=0.0208, rc=8.0)
    assert_same(SumCalculator([column, reference()]), twice, named, 1e-6)


def test_modules_methods_totals_and_float32(run):
    run(forms_of_energy, 3)


def arguments(mesh):
    atoms, seen = argon()["sheared"], []
    weights = torch.arange(len(atoms), device=mesh.device)

    def energy(numbers, edge_index, vectors):
        seen.extend([numbers, edge_index, vectors.detach()])
        return vectors.square().sum() * 0 + numbers * weights

    got = Calculator(energy, 8.0, dtype=torch.float64).get_potential_energies(atoms)
    assert got.tolist() == (atoms.numbers * np.arange(len(atoms))).tolist()
    numbers, (source, target), vectors = (x.full().cpu().numpy() for x in seen)
    assert numbers.tolist() == atoms.numbers.tolist()
    shifts = atoms.cell.scaled_positions(
        vectors - atoms.positions[source] + atoms.positions[target]
    )
    np.testing.assert_allclose(shifts, shifts.round(), atol=1e-12)
    order = np.lexsort((*shifts.round().T, source, target))
    assert order.tolist() == list(range(len(source)))
    return len(seen[2].local) / len(source)


def test_the_energy_gets_the_atoms_order_and_a_share_of_the_edges(run):
    assert max(run(arguments, 3)) < 0.7


def relaxation(mesh):
    found = []
    for atoms in crystal(), crystal(reference()):
        BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-6, steps=5)
        found.append(np.r_[atoms.positions, atoms.cell])
    np.testing.assert_allclose(*found, atol=1e-9)
    assert abs(atoms.cell - crystal().cell).max() > 1e-4


def test_a_relaxation_of_the_cell_takes_ases_steps(run):
    run(relaxation, 3)


def trajectory(mesh, folder):
    atoms, plain = crystal(), crystal(reference())
    from_the_guide("Trajectory(", atoms=atoms, mesh=mesh, path=folder / "ours.traj")
    from_the_guide("Trajectory(", atoms=plain, mesh=mesh, path=folder / "plain.traj")
    molecule = argon()["molecule"]
    molecule.calc = atoms.calc
    molecule.get_potential_energy()
    if mesh.rank == 0:  # none of this may start a calculation
        assert molecule.get_forces().any()
        with pytest.raises(PropertyNotImplementedError):
            molecule.get_stress()
    gs.comm.barrier()
    return atoms.positions.tobytes()


def test_one_rank_writes_the_trajectory_of_a_thermostat(run, tmp_path):
    assert len(set(run(trajectory, 3, tmp_path))) == 1
    ours, plain = (read(tmp_path / f"{name}.traj", ":") for name in ("ours", "plain"))
    assert len(ours) == 3
    for got, want in zip(ours, plain, strict=True):
        for get in Atoms.get_positions, Atoms.get_forces, Atoms.get_stress:
            np.testing.assert_allclose(get(got), get(want), atol=1e-12)


def files(mesh, folder):
    """A script for one process: no test of the rank, and no seed."""
    atoms = crystal()
    relax = BFGS(atoms, logfile=folder / "log", trajectory=str(folder / "relax.traj"))
    relax.run(0, steps=2)
    rng = np.random.default_rng()
    Langevin(atoms, 1.0, temperature_K=50, friction=0.01, fixcm=False, rng=rng).run(2)
    for _ in range(2):
        write(folder / "frames.xyz", atoms, append=True)
    assert len(read(folder / "frames.xyz", ":")) == 2
    assert len(read(folder / "relax.traj", ":")) == 3
    counts = np.array([[1.5, mesh.rank]])
    world.sum(counts)
    assert counts.tolist() == [[4.5, 3]] and world.sum_scalar(mesh.rank) == 3


def test_a_script_for_one_process_writes_each_file_once(run, tmp_path):
    run(files, 3, tmp_path)
    assert (tmp_path / "log").read_text().count("BFGS:") == 3


def rounding(mesh):
    atoms = crystal()
    for _ in range(5):  # these errors would be refused in the second step, if they added up
        atoms.positions = (atoms.positions + 0.1) * (1 + 4e-12 * mesh.rank)
        atoms.cell = atoms.cell * (1 + 4e-12 * mesh.rank)
        atoms.set_momenta((atoms.get_momenta() + 0.1) * (1 + 4e-12 * mesh.rank))
        forces = atoms.get_forces()
    return np.r_[forces, atoms.positions, atoms.cell, atoms.get_momenta()].tobytes()


def test_rounding_does_not_add_up(run):
    assert len(set(run(rounding, 3))) == 1


def different_atoms(mesh):
    calc = guides()["calc"]
    for change, message in [
        (lambda atoms: atoms.pop(), r"they have \[8, 7, 8\]"),
        (lambda atoms: atoms.translate([0, 1e-8, 0]), r"positions\[0, 1\] is"),
        (lambda atoms: atoms.set_atomic_numbers([1] * 8), r"numbers\[0\] is 18 on the first"),
        (lambda atoms: atoms.set_pbc([1, 1, 0]), r"pbc\[2\] is True"),
        (lambda atoms: atoms.set_cell(atoms.cell * 1.01), r"cell\[0, 0\]"),
        (lambda atoms: atoms.set_masses([2] * 8), r"masses\[0\]"),
        (lambda atoms: atoms.set_velocities(np.ones((8, 3))), "momenta.*the same seed"),
        (lambda atoms: atoms.translate(np.nan), "positions must be finite"),
    ]:
        atoms = crystal(calc)
        if mesh.rank == 1:
            change(atoms)
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                atoms.get_forces()
    assert_same(calc, reference(), {"crystal": crystal()}, 1e-12)


def test_ranks_with_different_atoms_all_raise(run):
    run(different_atoms, 3)


def one_rank_moves_an_atom(mesh):
    atoms = crystal()
    atoms.get_forces()
    with pytest.raises(ValueError, match="the same atoms"):
        for step in 0.1 * mesh.rank, 0.2:  # rank 0 has its first answer already
            atoms.positions[0] += step
            atoms.get_forces()


def test_a_change_on_one_rank_is_found_at_the_others_next_calculation(run):
    run(one_rank_moves_an_atom, 2)


def bad_input(mesh):
    for energy, error, message in [
        (lambda z, index, vectors: vectors.norm(dim=1), ValueError, "each of the 8 atoms"),
        (lambda z, index, vectors: {"energy": vectors.sum()}, TypeError, "returns a dict"),
        (lambda z, index, vectors: vectors.detach().sum(), ValueError, "remove any detach"),
    ]:
        with pytest.raises(error, match=message):
            crystal(Calculator(energy, 5.0)).get_forces()
    flat = Atoms("Ar", pbc=True, calculator=guides()["calc"])
    with pytest.raises(ValueError, match="independent vectors"):
        flat.get_forces()
    with pytest.raises(TypeError, match="from_sevennet"):
        Calculator(reference(), 5.0)
    with pytest.raises(ValueError, match="cutoff must be"):
        Calculator(torch.sum, -1.0)
    with pytest.raises(TypeError, match="dtype must be"):
        Calculator(torch.sum, 1.0, dtype=np.float64)


def test_bad_input_raises_on_all_ranks(run):
    run(bad_input, 3)


def replicas(mesh):
    name = ["crystal", "wire"][mesh.data_rank]
    assert_same(guides()["calc"], reference(), {name: argon()[name]}, 1e-12)


def test_each_graph_group_may_have_a_system_of_its_own(run):
    run(replicas, 4, graph_parallel=2)


def constant_energy(mesh):
    return assert_keeps_its_energy(crystal(), 5, 200)


@pytest.mark.slow
def test_a_run_keeps_its_energy(run):
    assert len(set(run(constant_energy, 3))) == 1
