"""The time for deadlines. It stands still while the process is suspended.

A scheduler may stop a whole job and continue it hours later, and then no rank has been late.
"""

import time

# Every wait looks at the clock many times within this, so a longer gap was spent elsewhere.
_LONGEST_STEP = 0.5


class RunningClock:
    """Call it for the seconds so far. A step counts for at most half a second."""

    def __init__(self) -> None:
        self._reading = time.monotonic(), 0.0  # one value, so that threads can share it

    def __call__(self) -> float:
        (last, lost), now = self._reading, time.monotonic()
        if now - last > _LONGEST_STEP:
            lost += now - last - _LONGEST_STEP
        self._reading = now, lost
        return now - lost
