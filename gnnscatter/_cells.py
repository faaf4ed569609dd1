"""Sending `gs.spawn`'s ranks what a notebook's cells have defined. Nothing here is collective.

pickle sends a function or class as its name, and a rank finds it by importing the main script. A
notebook has no such script, so there the code itself is sent.
"""

import builtins
import contextlib
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import torch

from ._generators import numpy_is_seeded, streams, torch_is_seeded


def _has_main_script() -> bool:
    """Whether multiprocessing can define the names of `__main__` anew in a rank."""
    main = sys.modules["__main__"]
    if hasattr(main, "get_ipython") or hasattr(builtins, "get_ipython"):
        return False  # an editor may set __file__ to the file that the cells come from
    if spec := getattr(main, "__spec__", None):
        return spec.name.rpartition(".")[2] != "__main__"  # it never runs a package's again
    return os.path.isfile(getattr(main, "__file__", None) or "")


class Settings(NamedTuple):
    """What a script's top level would set again in each rank, and a notebook's cells cannot."""

    dtype: torch.dtype
    generators: dict[str, Any]  # their states; none if the notebook has given no seed

    @classmethod
    def of_notebook(cls) -> "Settings | None":
        if _has_main_script():
            return None
        is_seeded = torch_is_seeded() or numpy_is_seeded()
        return cls(torch.get_default_dtype(), generator_states() if is_seeded else {})


def generator_states(device: torch.device | None = None) -> dict[str, Any]:
    return {name: stream.get() for name, stream in _streams(device).items()}


def set_generators(states: dict[str, Any], device: torch.device | None = None) -> None:
    for name, stream in _streams(device).items() if states else ():
        if name in states:
            stream.set(states[name])


def _streams(device: torch.device | None) -> dict[str, Any]:
    """Those of a rank with that device, or else the notebook's own."""
    if device is None and torch.cuda.is_available():
        torch.cuda.init()  # which makes the generators
        device = torch.device("cuda", 0)
    return streams({}, device or torch.device("cpu"))


class _CellPickler(cloudpickle.Pickler):
    """Notes which of the notebook's names it has sent."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sent: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its cell
            return marshal.loads, (marshal.dumps(value),)
        name = getattr(value, "__name__", None) if callable(value) else None
        if isinstance(name, str) and vars(sys.modules["__main__"]).get(name) is value:
            self.sent[name] = value
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    """For `unpack` in a rank. Tensors are copied, where multiprocessing would share them."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file) if _has_main_script() else _CellPickler(file)
    try:
        pickler.dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        error.add_note(
            "gs.spawn must pickle the function and its arguments, and in a notebook the globals "
            "that they use. Make such an object inside the function. In a script, define the "
            "function at the top level."
        )
        raise
    names, sources = {}, {}
    if isinstance(pickler, _CellPickler):
        names = dict(pickler.sent)
        # The text of the cells, for tracebacks. Such an entry has no time of modification.
        sources = {name: each for name, each in linecache.cache.items() if each[1:2] == (None,)}
    pickler.dump((names, sources))
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    """The value. The notebook's classes get their names here too, so that pickle finds them.

    A result thus goes back by its class's name. cloudpickle would replace the methods of the
    notebook's own class with copies that no longer see the notebook's globals.
    """
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    try:
        value = unpickler.load()
    except AttributeError as error:
        error.add_note(
            "A rank must find this by its name. Define it at a script's top level, or in a "
            "notebook inside the function, as a wrapper such as functools.cache is not copied."
        )
        raise
    names, sources = unpickler.load()
    vars(sys.modules["__main__"]).update(names)
    linecache.cache.update(sources)
    return value


@contextlib.contextmanager
def without_false_script() -> Iterator[None]:
    """A process that starts in the block does not run a `__file__` that is no main script."""
    names = vars(sys.modules["__main__"])
    is_false = "__file__" in names and not _has_main_script()
    hidden = {"__file__": names.pop("__file__")} if is_false else {}
    try:
        yield
    finally:
        names.update(hidden)
