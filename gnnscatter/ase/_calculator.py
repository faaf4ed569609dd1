"""`Calculator`: from atoms to a graph, and from the energy's gradient to forces and stress."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress
from numpy.typing import NDArray
from torch import Tensor, nn

from .._job import current_job
from .._parallel import parallelize
from ..graph import DistGraph
from ..ops import dist_scatter
from ..tensor import DistTensor
from ._agreement import first_ranks, make_equal
from ._models import Mace, SevenNet


class Calculator(calculator.Calculator):
    """An ASE calculator that spreads one system over the graph group.

    All of the group's ranks run the same script on the same atoms, and get the same bits. Making
    one is not collective. A calculation is, and gives all properties at once, so one rank alone may
    ask for them afterwards. There is a stress if the cell has three vectors.

    Args:
        energy: a function or a module, written for one process, whose tensors are on `mesh.device`.
            `energy(numbers, edge_index, vectors)` returns the total in eV, or each atom's.
            `numbers` are the `[N]` atomic numbers. `edge_index` is `[2, E]`, sources then targets,
            with each pair in both directions. `vectors` is `pos[source] - pos[target] + shifts`,
            `[E, 3]` in Å.
        cutoff: the longest edge, in Å.
        dtype: of `vectors`. By default that of the module's parameters, or else torch's default.

    Example:
        >>> def energy(numbers, edge_index, vectors):
        ...     return torch.exp(-vectors.norm(dim=1)).sum() / 2
        >>> atoms.calc = Calculator(energy, cutoff=5.0)
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        energy: Callable[[Tensor, Tensor, Tensor], Tensor],
        cutoff: float,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not callable(energy):
            raise TypeError(
                f"energy must be a function or a module, but is a {type(energy).__name__}; for a "
                "model's own calculator, use Calculator.from_sevennet or Calculator.from_mace"
            )
        if not isinstance(cutoff, SupportsFloat) or not 0 < float(cutoff) < math.inf:
            raise ValueError(f"cutoff must be a number above 0, but is {cutoff!r}; give it in Å")
        if dtype not in (None, torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"dtype must be torch's and floating point, but is {dtype!r}; omit it")
        super().__init__()
        self._model = parallelize(_Model(energy))
        self._cutoff = float(cutoff)
        self._dtype = dtype

    @classmethod
    def from_sevennet(cls, calc: calculator.Calculator) -> Calculator:
        """With a copy of a `SevenNetCalculator`'s model, and its `modal`. Not collective."""
        return cls(SevenNet(calc).to(current_job().device), calc.cutoff)  # type: ignore[attr-defined]

    @classmethod
    def from_mace(cls, calc: calculator.Calculator) -> Calculator:
        """With a copy of a `MACECalculator`'s models, its head and its unit. Not collective."""
        return cls(Mace(calc).to(current_job().device), calc.r_max)  # type: ignore[attr-defined]

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        """Fill `results`. Collective over the graph group, unless nothing has changed.

        Where the ranks' atoms differ by rounding, they all get the first rank's numbers, in place.
        """
        if self.results and not system_changes:  # asked again for a property that there is not
            return
        if (atoms := self.atoms if atoms is None else atoms) is None:
            raise ValueError("a calculation needs atoms, but has none; set atoms.calc and ask them")
        self.results = {}
        make_equal(atoms)
        self.atoms = atoms.copy()
        with torch.inference_mode(False), torch.enable_grad():
            self.results = self._results(atoms)

    def _results(self, atoms: Atoms) -> dict[str, Any]:
        """Collective."""
        numbers, edge_index, vectors = _graph_of(atoms, self._cutoff)
        floats = (p.dtype for p in self._model.parameters() if p.is_floating_point())
        vectors = vectors.to(self._dtype or next(floats, torch.get_default_dtype()))
        # A copy, which the model may change in place.
        energy = self._model(numbers, edge_index, vectors.requires_grad_().clone())
        has_each = _is_for_each_atom(energy, len(atoms))
        slopes = _slopes(energy, vectors).double()
        onto_sources, onto_targets = (dist_scatter(slopes, end, len(atoms)) for end in edge_index)
        # Hosts of different kinds may round a value that they all compute differently.
        energies = first_ranks(_whole(energy.detach().double()).ravel())
        virial = first_ranks(_whole(vectors.detach().double().T @ slopes))
        total = float(first_ranks(energies.sum()))
        results: dict[str, Any] = {"energy": total, "free_energy": total}
        results["forces"] = _whole(onto_targets - onto_sources)
        if has_each:
            results["energies"] = energies
        if isinstance(self._model.energy, Mace) and not atoms.pbc.any():
            results["stress"] = np.zeros(6)  # MACE's convention
        elif atoms.cell.volume > 0:
            results["stress"] = full_3x3_to_voigt_6_stress(virial) / atoms.cell.volume
        return results


class _Model(nn.Module):
    """What `parallelize` is given, so that the user's own function or module keeps its methods."""

    def __init__(self, energy: Callable[..., Tensor]) -> None:
        super().__init__()
        self.energy = energy
        self.owner = getattr(energy, "__self__", None)  # the module of a method

    def forward(self, numbers: Tensor, edge_index: Tensor, vectors: Tensor) -> Tensor:
        return self.energy(numbers, edge_index, vectors)


def _graph_of(atoms: Atoms, cutoff: float) -> tuple[Tensor, Tensor, Tensor]:
    """Collective. The vectors are float64, so that atoms far from the origin lose no digits."""
    group, positions = current_job().graph, torch.tensor(atoms.positions)
    share = positions.tensor_split(group.size)[group.rank]
    graph = DistGraph.from_points(share, radius=cutoff, cell=atoms.cell.array, pbc=atoms.pbc)
    numbers = DistTensor.from_global(torch.tensor(atoms.numbers).long(), graph.partition)
    pos, edge_index = DistTensor.from_global(positions, graph.partition), graph.edge_index
    vectors = pos[edge_index[0]] - pos[edge_index[1]] + edge_index.shifts  # type: ignore[attr-defined]
    return numbers, edge_index, vectors


def _is_for_each_atom(energy: object, count: int) -> bool:
    if not isinstance(energy, Tensor):
        raise TypeError(
            f"energy must return a tensor, but returns a {type(energy).__name__}; return only the "
            "total or each atom's energy, since the calculator finds the forces"
        )
    if energy.shape in ((count,), (count, 1)):
        return True
    if energy.numel() != 1:
        raise ValueError(
            f"energy must return the total or one number for each of the {count} atoms, but "
            f"returns the shape {list(energy.shape)}; return its .sum()"
        )
    return False


def _slopes(energy: Tensor, vectors: Tensor) -> Tensor:
    """Collective. The gradient of the total energy."""
    if not len(vectors):
        return torch.zeros_like(vectors)
    if energy.requires_grad:
        (slopes,) = torch.autograd.grad(energy.sum(), vectors, allow_unused=True)
        if slopes is not None:
            return slopes
    raise ValueError(
        "forces need an energy that autograd can follow back to vectors, but this one does not "
        "depend on them; remove any detach, no_grad or step through NumPy"
    )


def _whole(x: Tensor) -> NDArray:
    """Collective for rows."""
    return (x.full() if isinstance(x, DistTensor) else x).cpu().numpy()
