"""How the ranks of a shared heap tell each other that their rows are written."""

from ..._control import FUTEX, SECOND_CELL, SLOT_BYTES, Group, SharedCounters

__all__ = ["FUTEX", "ROWS", "SLOT_BYTES", "ShmSignals"]

#: The cell that counts a rank's exchanges.
ROWS = SECOND_CELL


class ShmSignals(SharedCounters):
    """A slot per rank of `group`, in `words`: zeroed shared memory at `address`, as int64."""

    def __init__(self, group: Group, words: memoryview, address: int, spin: bool) -> None:
        connections = group.connections
        super().__init__(group.ranks, connections.rank, words, address, spin, connections.wait)

    meet = SharedCounters.collect
