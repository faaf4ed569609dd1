"""Transports move planned rows between the ranks of a graph group."""

from ._diagnostics import CompiledKernel, Diagnosis, compile_kernels, diagnose
from ._interface import Outgoing, Route, Transport
from ._registry import register_transport

__all__ = [
    "CompiledKernel",
    "Diagnosis",
    "Outgoing",
    "Route",
    "Transport",
    "compile_kernels",
    "diagnose",
    "register_transport",
]
