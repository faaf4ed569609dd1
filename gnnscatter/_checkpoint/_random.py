"""Each rank's random generators, and which stored state a rank of another grid takes."""

import json
import random
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .._job import Job


class _Stream(NamedTuple):
    get: Callable[[], Any]  # as lists and numbers
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def capture(generators: dict[str, torch.Generator], device: torch.device) -> dict[str, str]:
    return {name: json.dumps(s.get()) for name, s in _streams(generators, device).items()}


def restore(
    generators: dict[str, torch.Generator], ranks: list[dict[str, str]], columns: int, job: Job
) -> None:
    """Ranks whose streams were equal along an axis stay so, and ranks that differed still differ.

    A rank takes the state of its place in the old grid. Beyond that grid's edge it wraps round,
    and reseeds if it would otherwise repeat a stream that was one rank's own.
    """
    down, row = divmod(job.data.rank, len(ranks) // columns)
    across, column = divmod(job.graph.rank, columns)
    for name, stream in _streams(generators, job.device).items():
        if name not in ranks[0]:  # saved on another kind of device
            continue
        states = [rank[name] for rank in ranks]
        state = states[row * columns + column]
        laps = (
            down * (len(set(states[column::columns])) > 1),
            across * (len(set(states[row * columns : (row + 1) * columns])) > 1),
        )
        if any(laps):
            stream.seed(zlib.crc32(f"{state}{laps}".encode()))
        else:
            stream.set(json.loads(state))


def _streams(generators: dict[str, torch.Generator], device: torch.device) -> dict[str, _Stream]:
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


def _of_torch(generator: torch.Generator) -> _Stream:
    return _Stream(
        lambda: generator.get_state().tolist(),
        lambda state: generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu")),
        generator.manual_seed,
    )
