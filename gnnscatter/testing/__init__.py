"""Checks that users run on their own transports and models."""

from ._conformance import check_transport
from ._single_process import assert_matches_single_process

__all__ = ["assert_matches_single_process", "check_transport"]
