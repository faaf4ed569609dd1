"""Transports move planned rows between the ranks of a graph group."""

from ._interface import Outgoing, Route, Transport

__all__ = ["Outgoing", "Route", "Transport"]
