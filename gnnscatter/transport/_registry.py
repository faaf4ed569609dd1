"""The names that `gs.init(backend=...)` accepts."""

from collections.abc import Callable

from .._control import Group
from ._interface import Transport

BUILT_IN = ("auto", "nvshmem", "shm", "shm+torch", "torch")
REGISTERED: dict[str, Callable[[Group], Transport]] = {}


def register_transport(name: str, factory: Callable[[Group], Transport]) -> None:
    """Make `gs.init(backend=name)` use `factory(group)`, usually a subclass of `Transport`.

    Not collective, but every rank must do it before `gs.init`. Under `gs.spawn`, do it at the top
    level of a module that the ranks import.
    """
    if not isinstance(name, str) or name in BUILT_IN:
        raise ValueError(f"name must be a string other than {', '.join(BUILT_IN)}, but is {name!r}")
    if not callable(factory):
        raise TypeError(f"factory must be a Transport subclass or a function, but is {factory!r}")
    REGISTERED[name] = factory
