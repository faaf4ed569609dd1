"""Other projects' calculators, as modules that take `(numbers, edge_index, vectors)`.

The vectors of both run from the source to the target, against ours.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

_ELEMENTS = 120


class SevenNet(nn.Module):
    """Each atom's energy, by a copy of a `SevenNetCalculator`'s model."""

    def __init__(self, calc: Any) -> None:
        from sevenn.calculator import SevenNetCalculator

        super().__init__()
        _check_kind(calc, SevenNetCalculator)
        if calc.model.key_grad != "edge_vec":
            raise NotImplementedError(
                f"the model must take its forces from edge_vec, but uses {calc.model.key_grad}; "
                "load it from a checkpoint, which builds it so"
            )
        self.elements = _Elements(calc.type_map)
        self.model = copy.deepcopy(calc.model).requires_grad_(False)
        self.model.delete_module_by_key("force_output")
        if calc.modal:
            self.model.prepare_modal_deploy(calc.modal)

    def forward(self, numbers: Tensor, edge_index: Tensor, vectors: Tensor) -> Tensor:
        self.elements(numbers)
        data = {"atomic_numbers": numbers, "edge_index": edge_index, "edge_vec": -vectors}
        return self.model(data)["atomic_energy"]


class Mace(nn.Module):
    """Each atom's energy, by copies of a `MACECalculator`'s models. A committee gives its mean."""

    def __init__(self, calc: Any) -> None:
        from mace.calculators import MACECalculator
        from mace.modules import MACE, ScaleShiftMACE

        super().__init__()
        _check_kind(calc, MACECalculator)
        for name, only in ("length_units_to_A", 1), ("use_compile", False), ("compute_bec", False):
            if (value := getattr(calc, name)) != only:
                raise NotImplementedError(
                    f"the calculator's {name} must be {only}, but is {value}; build it without "
                    "length_units_to_A, compile_mode and compute_bec"
                )
        for model in calc.models:
            # Other kinds read the positions, the cell or more of the atoms than their elements.
            inputs = list(getattr(model, "embedding_specs", ()))
            if type(model) not in (MACE, ScaleShiftMACE) or inputs:
                raise NotImplementedError(
                    "the model must be a MACE or ScaleShiftMACE that embeds only the elements, "
                    f"but is a {type(model).__name__}{f' that embeds {inputs}' * bool(inputs)}; "
                    "call it in a function of your own, for Calculator(energy, cutoff)"
                )
        self.elements = _Elements(calc.z_table.zs)
        self.models = nn.ModuleList(copy.deepcopy(calc.models)).requires_grad_(False)
        self.head, self.unit = calc.available_heads.index(calc.head), calc.energy_units_to_eV

    def forward(self, numbers: Tensor, edge_index: Tensor, vectors: Tensor) -> Tensor:
        from mace.tools.torch_tools import default_dtype

        kinds = self.elements(numbers)
        one_hot = torch.eye(len(self.elements.known), dtype=vectors.dtype, device=vectors.device)
        attributes = one_hot[kinds]
        data = {
            "node_attrs": attributes,
            "edge_index": edge_index,
            # With all atoms at the origin, the shifts are the vectors.
            "positions": attributes.new_zeros(attributes.size(0), 3),
            "shifts": -vectors,
            "cell": one_hot.new_zeros(3, 3),
            "batch": torch.zeros_like(kinds),
            "ptr": torch.tensor([0, len(kinds)], device=vectors.device),
            "head": torch.tensor([self.head], device=vectors.device),
        }
        with default_dtype(vectors.dtype):
            each = [model(data, compute_force=False)["node_energy"] for model in self.models]
        return sum(each) * (self.unit / len(each))


class _Elements(nn.Module):
    """Gives each atom's place among the `known` atomic numbers. Collective."""

    places: Tensor

    def __init__(self, known: Collection[int]) -> None:
        super().__init__()
        self.known = list(map(int, known))
        self.register_buffer("places", torch.full((_ELEMENTS,), -1))
        self.places[self.known] = torch.arange(len(self.known))

    def forward(self, numbers: Tensor) -> Tensor:
        if ((places := self.places[numbers]) < 0).any():
            raise ValueError(
                f"the atomic numbers must be among the model's {sorted(self.known)}, but one is "
                f"{int(numbers[places < 0].max())}; use a model that is trained on that element"
            )
        return places


def _check_kind(calc: object, kind: type) -> None:
    """A subclass or a sum of calculators may add to the model's energy."""
    if type(calc) is not kind:
        raise TypeError(
            f"calc must be a {kind.__name__} itself, but is a {type(calc).__name__}; to add a term "
            "such as D3, convert the plain one and join the two in ASE's SumCalculator"
        )
