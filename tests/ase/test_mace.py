"""Small MACE models with random weights, against their own calculator."""

import importlib.util

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.mixing import SumCalculator
from atoms import assert_same, systems

from gnnscatter.ase import Calculator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("mace"), reason="needs mace"),
]


def model(kind="ScaleShiftMACE", heads=("Default",), **options):
    torch.serialization.add_safe_globals([slice])  # e3nn loads its constants with torch.load
    from e3nn import o3
    from mace import modules

    if kind == "ScaleShiftMACE":
        options["atomic_inter_scale"] = [1.5, 0.7][: len(heads)]
        options["atomic_inter_shift"] = [0.1, -0.3][: len(heads)]
    return getattr(modules, kind)(
        r_max=4.5,
        num_bessel=4,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticDensityInteractionBlock,
        num_interactions=2,
        num_elements=3,
        hidden_irreps=o3.Irreps("4x0e + 4x1o"),
        MLP_irreps=o3.Irreps("4x0e"),
        atomic_energies=torch.randn(len(heads), 3).numpy(),
        avg_num_neighbors=2,
        atomic_numbers=[1, 29, 79],
        correlation=2,
        gate=torch.nn.functional.silu,
        radial_MLP=[8],
        heads=list(heads),
        **options,
    )


def own(*models, default_dtype="float64", **options):
    from mace.calculators import MACECalculator

    return MACECalculator(models=list(models), default_dtype=default_dtype, **options)


def all_systems(mesh):
    theirs, named = own(model()), systems("Cu", "Au", 3.9)
    ours = Calculator.from_mace(theirs)
    assert abs(ours.get_forces(named["crystal"])).max() > 1e-3
    np.testing.assert_equal(*(calc.get_stress(named["molecule"]) for calc in (ours, theirs)))
    return assert_same(ours, theirs, named, 1e-10)


def test_results_are_maces(pool):
    first, *others = pool.run(all_systems, 3, device="cpu")
    assert all(bits == first for bits in others)


def options(mesh):
    named = {"sheared": systems("Cu", "Au", 3.9)["sheared"]}
    committee = (model(heads="ab", pair_repulsion=True, distance_transform="Agnesi") for _ in "12")
    for theirs, tolerance in [
        (own(*committee, head="b", energy_units_to_eV=27.2), 1e-10),
        (own(model("MACE"), default_dtype="float32"), 1e-4),
    ]:
        assert_same(Calculator.from_mace(theirs), theirs, named, tolerance)


def test_heads_committees_units_and_dtypes_are_followed(pool):
    pool.run(options, 2, device="cpu")


def refusals(mesh):
    plain = model()
    spin = {"total_spin": {"type": "categorical", "per": "graph", "emb_dim": 2, "num_classes": 3}}
    for theirs, error, message in [
        (own(plain, length_units_to_A=0.529), NotImplementedError, "length_units_to_A must be 1"),
        (own(plain, compute_bec=True), NotImplementedError, "compute_bec must be False"),
        (own(model(embedding_specs=spin)), NotImplementedError, r"embeds \['total_spin'\]"),
        (SumCalculator([own(plain)]), TypeError, "such as D3"),
    ]:
        with pytest.raises(error, match=message):
            Calculator.from_mace(theirs)
    with pytest.raises(ValueError, match=r"\[1, 29, 79\], but one is 8"):
        Calculator.from_mace(own(plain)).get_forces(Atoms("HO", [[0, 0, 0], [1, 0, 0]]))


def test_what_would_be_ignored_is_refused(pool):
    pool.run(refusals, 2, device="cpu")
