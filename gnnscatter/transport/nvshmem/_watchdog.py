"""Ending the process when a wait inside NVSHMEM, which has no deadline, outlasts the timeout."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from ..._control import Group, RunningClock

# Beyond the job's timeout, so that a wait that can raise an exception gets to do so first.
_GRACE_SECONDS = 5.0
_LOOK_SECONDS = 0.25


class Watchdog:
    """A thread that looks at the host's current library call and the device's current barrier."""

    def __init__(self, group: Group) -> None:
        self._group = group
        #: Gives a number for the barrier that the device is in, and its operation; or None.
        self.on_device: Callable[[], tuple[int, str] | None] = lambda: None
        self._on_host: tuple[object, str] | None = None
        self._stop = threading.Event()
        threading.Thread(target=self._watch, name="gnnscatter-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def guarding(self, call: str) -> Iterator[None]:
        """The block must release the GIL while it waits."""
        self._on_host = object(), f"{call} in {self._group.op}"
        try:
            yield
        finally:
            self._on_host = None

    def stop(self) -> None:
        self._stop.set()

    def _watch(self) -> None:
        connections, since = self._group.connections, dict[tuple[object, str], float]()
        clock = RunningClock()
        while not self._stop.wait(_LOOK_SECONDS):
            now = clock()
            waits = filter(None, (self._on_host, self.on_device()))
            since = {wait: since.get(wait, now) for wait in waits}
            for (_, what), began in since.items():
                if now - began > connections.timeout + _GRACE_SECONDS:
                    message = (
                        f"gnnscatter: rank {connections.rank} ends, because {what} did not finish "
                        f"within {connections.timeout:g} s and cannot be interrupted. "
                        "Another rank or the network has probably failed; if it is only slow, "
                        "raise gs.init(timeout=...).\n"
                    )
                    os.write(2, message.encode())
                    os._exit(1)
