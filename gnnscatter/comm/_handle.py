"""What a call with `async_op=True` returns."""

from collections.abc import Callable
from typing import Any

import torch

from .._control import operation
from .._job import current_job
from ..transport import HomeStream


class Handle:
    """An operation that has started."""

    def __init__(self, finish: Callable[[], Any], op: str) -> None:
        self._finish: Callable[[], Any] | None = operation(op, calls=0)(finish)
        self._result = None
        self._home = HomeStream(current_job().device)

    def wait(self) -> Any:
        """The operation's result. Every rank that started it waits for it; twice is harmless.

        On a GPU, the result is ready for the stream that is current here.
        """
        return self._home.run(self._complete)

    def _complete(self) -> Any:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class _Completed(Handle):
    """In compiled code an operation completes where it starts."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def wait(self) -> Any:
        return self._result


def result_or_handle(finish: Callable[[], Any], op: str, async_op: bool) -> Any:
    if not async_op:
        return finish()
    return _Completed(finish()) if torch.compiler.is_compiling() else Handle(finish, op)
