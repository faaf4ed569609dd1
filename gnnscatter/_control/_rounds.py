"""A group's collective steps over the sockets, each in about log N messages per rank."""

import json
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from ._connections import PeerConnections, Round
from ._schedule import Step

#: In place of the flags, once two headers are known to differ. It survives every OR.
DIFFERENT = -1
_PARTING_SECONDS, _SECONDS_PER_STEP = 4.0, 0.1
_HEADER, _FLAGS = struct.Struct("<3q"), struct.Struct("<q")


class Rounds:
    """All methods are collective over the ranks that `steps` were made for.

    A rank that returns from one has heard, through its partners, from all the others, and has sent
    all that they need from it.
    """

    def __init__(self, connections: PeerConnections, steps: Sequence[Step]) -> None:
        self._connections, self._steps = connections, steps

    def reduce_headers(
        self, within: Round, op: str, call: int, digest: int, origin: int, flags: int
    ) -> int:
        """The OR of all ranks' flags, or DIFFERENT unless all have the same three numbers."""
        connections, topic = self._connections, f"{within.group}.header"
        mine = _HEADER.pack(call, digest, origin)
        for target, source, _ in self._steps:
            if target is not None:
                connections.post(target, topic, mine + _FLAGS.pack(flags))
            if source is not None:
                theirs = connections.receive(source, topic, op, within=within)
                same = theirs.startswith(mine)
                flags |= _FLAGS.unpack_from(theirs, _HEADER.size)[0] if same else DIFFERENT
        return flags

    def all_gather(self, within: Round, op: str, value: Any, patient: bool) -> list[Any]:
        rank = self._connections.rank
        known = {rank: value}
        self._run(within, op, patient, lambda _: list(known.items()), known.update)
        known[rank] = value  # not a copy that came back from a proxy
        return [known[peer] for peer in within.ranks]

    def all_to_all(self, within: Round, op: str, values: Sequence[Any], patient: bool) -> list[Any]:
        """Each value travels with its sender and its receiver, by up to log N hops."""
        rank = self._connections.rank
        held = [(rank, to, value) for to, value in zip(within.ranks, values, strict=True)]

        def hand_over(step: Step) -> list[Any]:
            leaving = [parcel for parcel in held if step.forwards(parcel[1])]
            held[:] = [parcel for parcel in held if not step.forwards(parcel[1])]
            return leaving

        self._run(within, op, patient, hand_over, held.extend)
        return [value for _, _, value in sorted(held, key=lambda parcel: parcel[0])]

    def vote_while_leaving(self, group: str, yes: bool) -> bool:
        """Whether all say yes. A rank that knows the answer to be no passes it on and is done."""
        connections, topic = self._connections, f"{group}.vote"
        for target, source, _ in self._steps:
            if target is not None:
                connections.post(target, topic, bytes([yes]))
            if source is not None and yes:
                vote = connections.receive_while_leaving(source, topic, connections.timeout)
                yes = vote == bytes([True])
        return yes

    def compare_while_leaving(
        self, group: str, value: Any, difference: Callable[[Any], str | None]
    ) -> str | None:
        """A `difference` between any two ranks' JSON values.

        A rank must not be kept from ending, so it waits only briefly. A partner that comes later
        still finds this rank's value, and then sees the difference alone.
        """
        connections, topic, found = self._connections, f"{group}.last", None
        deadline = time.monotonic() + _PARTING_SECONDS
        for target, source, _ in self._steps:
            if target is not None:
                connections.post(target, topic, json.dumps([found, value]).encode())
            seconds = max(deadline - time.monotonic(), _SECONDS_PER_STEP)
            if source is not None and (
                message := connections.receive_while_leaving(source, topic, seconds)
            ):
                known, theirs = json.loads(message)
                found = found or known or difference(theirs)
        return found

    def _run(
        self,
        within: Round,
        op: str,
        patient: bool,
        give: Callable[[Step], Any],
        take: Callable[[Any], None],
    ) -> None:
        connections, topic = self._connections, within.group
        for step in self._steps:
            if step.target is not None:
                connections.post(step.target, topic, json.dumps(give(step)).encode())
                connections.flush(step.target, op, patient)
            if step.source is not None:
                take(json.loads(connections.receive(step.source, topic, op, patient, within)))
