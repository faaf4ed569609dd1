"""The random generators of a process, behind one interface."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_CHOSEN_SEEDS = 1 << 32  # torch starts from a random seed of 64 bits


class _Stream(NamedTuple):
    get: Callable[[], Any]  # as lists and numbers
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def streams(generators: dict[str, torch.Generator], device: torch.device) -> dict[str, _Stream]:
    """The given generators, then torch's own for the host and the device, Python's and NumPy's."""
    own = {f"{g.device.type}:{key}": g for key, g in generators.items()}
    own["cpu"] = torch.default_generator
    if device.type == "cuda":
        own["cuda"] = torch.cuda.default_generators[device.index]
    return {name: _of_torch(generator) for name, generator in own.items()} | {
        "python": _Stream(
            random.getstate, lambda s: random.setstate((s[0], tuple(s[1]), s[2])), random.seed
        ),
        "numpy": _Stream(
            lambda: [np.asarray(part).tolist() for part in np.random.get_state()],
            lambda state: np.random.set_state(tuple(state)),
            np.random.seed,
        ),
    }


def torch_is_seeded() -> bool:
    return torch.initial_seed() < _CHOSEN_SEEDS


def numpy_is_seeded() -> bool:
    """`np.random.seed` drops the sequence that the generator was made from."""
    return np.random.get_bit_generator().seed_seq is None  # type: ignore[attr-defined]


def _of_torch(generator: torch.Generator) -> _Stream:
    return _Stream(
        lambda: generator.get_state().tolist(),
        lambda state: generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu")),
        generator.manual_seed,
    )
