"""Transports move planned rows between the ranks of a graph group."""

from ._interface import Outgoing, Route, Transport
from ._registry import register_transport

__all__ = ["Outgoing", "Route", "Transport", "register_transport"]
