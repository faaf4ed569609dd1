"""Internal: how ranks check each call, and learn that one of them has failed."""

from ._clock import RunningClock
from ._connect import connect, gather_objects, joining, network, reserve_descriptors, unused_store
from ._connections import NAP_SECONDS, PeerConnections
from ._group import INPUT_ERRORS, Group, Header, World, header, report_error, reported_error
from ._hosts import Hosts, host_id, memory_id
from ._news import name_ranks
from ._profile import Profile, Record, count_sent, count_wait, note_held, operation
from ._rounds import Rounds
from ._schedule import Grid, split_by_host, steps_among
from ._sockets import Loss

__all__ = [
    "INPUT_ERRORS",
    "NAP_SECONDS",
    "Grid",
    "Group",
    "Header",
    "Hosts",
    "Loss",
    "PeerConnections",
    "Profile",
    "Record",
    "Rounds",
    "RunningClock",
    "World",
    "connect",
    "count_sent",
    "count_wait",
    "gather_objects",
    "header",
    "host_id",
    "joining",
    "memory_id",
    "name_ranks",
    "network",
    "note_held",
    "operation",
    "report_error",
    "reported_error",
    "reserve_descriptors",
    "split_by_host",
    "steps_among",
    "unused_store",
]
