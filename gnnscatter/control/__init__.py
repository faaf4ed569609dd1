"""Internal: how ranks agree on each call, and learn that one of them has failed."""

from ._group import INPUT_ERRORS, Group, Header, World, header
from ._links import Links
from ._profile import Profile, Record, count_sent, operation

__all__ = [
    "INPUT_ERRORS",
    "Group",
    "Header",
    "Links",
    "Profile",
    "Record",
    "World",
    "count_sent",
    "header",
    "operation",
]
