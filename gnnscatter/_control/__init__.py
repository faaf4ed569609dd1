"""Internal: how ranks check each call, and learn that one of them has failed."""

from ._connect import connect, gather_objects, joining, network, unused_store
from ._connections import NAP_SECONDS, PeerConnections
from ._counters import FUTEX, SECOND_CELL, SLOT_BYTES, SharedCounters
from ._group import INPUT_ERRORS, Group, Header, World, header, report_error, reported_error
from ._host import share_headers, shared_memory_id
from ._news import name_ranks
from ._profile import Profile, Record, count_sent, count_wait, operation
from ._schedule import Grid
from ._sockets import Loss
from ._transfers import Batch

__all__ = [
    "FUTEX",
    "INPUT_ERRORS",
    "NAP_SECONDS",
    "SECOND_CELL",
    "SLOT_BYTES",
    "Batch",
    "Grid",
    "Group",
    "Header",
    "Loss",
    "PeerConnections",
    "Profile",
    "Record",
    "SharedCounters",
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
    "share_headers",
    "shared_memory_id",
    "unused_store",
]
