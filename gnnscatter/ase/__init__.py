"""One system of atoms on many ranks, as a calculator for ASE. It needs the `ase` extra."""

from ._calculator import Calculator
from ._world import join_ases_world

__all__ = ["Calculator"]

join_ases_world()
