"""Internal: how ranks agree on each call, and learn that one of them has failed."""

from ._connect import connect, gather_objects, joining, network, unused_store
from ._connections import NAP_SECONDS, PeerConnections, name_ranks
from ._group import INPUT_ERRORS, Group, Header, World, header, report_error, reported_error
from ._profile import Profile, Record, count_sent, count_wait, operation

__all__ = [
    "INPUT_ERRORS",
    "NAP_SECONDS",
    "Group",
    "Header",
    "PeerConnections",
    "Profile",
    "Record",
    "World",
    "connect",
    "count_sent",
    "count_wait",
    "gather_objects",
    "header",
    "joining",
    "name_ranks",
    "network",
    "operation",
    "report_error",
    "reported_error",
    "unused_store",
]
