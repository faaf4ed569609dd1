"""What a call with `async_op=True` returns."""

from collections.abc import Callable
from typing import Any

from ..control import operation


class Handle:
    """An operation that has started."""

    def __init__(self, finish: Callable[[], Any], op: str) -> None:
        self._finish: Callable[[], Any] | None = operation(op, calls=0)(finish)
        self._result = None

    def wait(self) -> Any:
        """The operation's result. Every rank that started it waits for it; twice is harmless."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


def result_or_handle(finish: Callable[[], Any], op: str, async_op: bool) -> Any:
    return Handle(finish, op) if async_op else finish()
