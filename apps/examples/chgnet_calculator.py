"""The pretrained CHGNet as a calculator for ASE, with one crystal spread over the ranks.

    torchrun --nproc-per-node 2 chgnet_calculator.py

CHGNet keeps one state for each bond, which is an edge and its reverse, and one for each angle
between two short edges at an atom. Both lists follow from the order of the calculator's edges.
Sorting and searching give every rank the whole lists of indices, but the rows per angle, which take
most of the memory, stay spread.

With chgnet 0.4.2 this gives the energy, forces and stress of `CHGNetCalculator`. For a left-handed
cell, that calculator's stress has the opposite sign.
"""

from typing import Any

import torch
from ase.build import bulk
from chgnet.model import CHGNet
from torch import Tensor

import gnnscatter as gs
from gnnscatter.ase import Calculator


def bonds_of(source: Tensor, target: Tensor, atoms: int) -> tuple[Tensor, Tensor]:
    """Each edge's bond, and a mask with one edge of each bond."""
    edges = torch.arange(len(source), device=source.device)
    reverse = edges.flip(0)[(source * atoms + target).flip(0).argsort(stable=True)]
    first = edges < reverse
    return (first.cumsum(0) - 1)[torch.minimum(edges, reverse)], first


def angles_of(target: Tensor, short: Tensor) -> tuple[Tensor, Tensor]:
    """All ordered pairs of two short edges with the same target."""
    edges = short.nonzero()[:, 0]
    centres = target[edges]
    starts = torch.searchsorted(centres, centres)
    counts = torch.searchsorted(centres, centres, right=True) - starts
    one = torch.repeat_interleave(counts)
    other = torch.arange(len(one), device=one.device) + (starts + counts - counts.cumsum(0))[one]
    return edges[one[one != other]], edges[other[one != other]]


class CHGNetEnergy(torch.nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net.eval().requires_grad_(False)

    def forward(self, numbers: Tensor, edge_index: Tensor, vectors: Tensor) -> Tensor:
        net, (source, target) = self.net, edge_index
        lengths = vectors.norm(dim=1)
        bond, first = bonds_of(source, target, len(numbers))
        one, other = angles_of(target, lengths < net.graph_converter.bond_graph_cutoff)
        pairs = torch.stack([target, source], 1)
        triples = torch.stack([target[one], bond[one], bond[other]], 1)

        radial, directions = net.bond_basis_expansion, vectors / lengths[:, None]
        basis = radial.rbf_expansion_ag(lengths[first])
        for_atoms = net.bond_weights_ag(basis)
        for_bonds = net.bond_weights_bg(radial.rbf_expansion_bg(lengths[first]))
        x, bonds = net.atom_embedding(numbers - 1), net.bond_embedding(basis)
        angles = net.angle_embedding(net.angle_basis_expansion(directions[one], directions[other]))
        for depth, on_atoms in enumerate(net.atom_conv_layers):
            x = on_atoms(x, bonds, for_atoms, pairs, bond)
            if depth < net.n_conv - 1 and len(triples):
                on_bonds, on_angles = net.bond_conv_layers[depth], net.angle_layers[depth]
                bonds = on_bonds(x, bonds, for_bonds, angles, triples)
                angles = on_angles(x, bonds, angles, triples)
        return net.mlp(net.readout_norm(x))[:, 0] + net.composition_model.fc.weight[0][numbers - 1]


def calculator(device: torch.device) -> Calculator:
    net = CHGNet.load(use_device=str(device))
    return Calculator(CHGNetEnergy(net), net.graph_converter.atom_graph_cutoff)


if __name__ == "__main__":
    mesh = gs.init()
    atoms = bulk("Cu", cubic=True) * 3
    atoms.calc = calculator(mesh.device)
    energy = atoms.get_potential_energy()
    if mesh.rank == 0:
        print(f"{energy / len(atoms):.4f} eV per atom")
    gs.shutdown()
