"""One system of atoms on many ranks, as a calculator for ASE. It needs the `ase` extra."""

from ._calculator import Calculator

__all__ = ["Calculator"]
