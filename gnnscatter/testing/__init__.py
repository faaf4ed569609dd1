"""Checks that users run on their own transports and models."""

from ._conformance import check_transport

__all__ = ["check_transport"]
