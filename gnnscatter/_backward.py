"""What is known of the backward pass that is running. Nothing here communicates.

A plain tensor that all ranks hold, such as a parameter, gets its whole gradient on each of them,
unless the pass comes from rank-local code. Then each rank gives it a share, and the shares add up
to the gradient. The steps that lead out of such code say so here, before anything below them runs.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._compat import at_end_of_backward, current_backward

#: Called at the start of each pass that involves gnnscatter.
AT_START: list[Callable[[], None]] = []


class Backward:
    """One pass, with those that activation checkpoints run within it.

    Attributes:
        shares: whether plain tensors get shares.
        from_whole_loss: whether what is differentiated is known to be one value for all ranks.
        has_dealt_shares: whether `mean_loss` or `count_once` is where the shares come from.
        through_full: whether plain code on a result of `.full()` has been taken as whole.
        loss_axes: of each `mean_loss` and `count_once` that the pass has been through.
        given_whole: autograd's nodes of the plain tensors that have got a whole gradient.
        local_parameters: by id, those that get shares in any case, from code on `.local` rows.
        at_end: work for when all gradients are there, by its turn.
    """

    def __init__(self) -> None:
        self.shares = self.from_whole_loss = self.has_dealt_shares = self.through_full = False
        self.loss_axes: set[str] = set()
        self.given_whole: list[Any] = []
        self.local_parameters: dict[int, Tensor] = {}
        self.at_end: dict[int, Any] = {}
        for start in AT_START:
            start()

    def deal_shares(self) -> None:
        self.shares = self.from_whole_loss = self.has_dealt_shares = True

    def finish(self) -> None:
        if self.through_full and (self.shares or self.local_parameters):
            raise ValueError(
                "a loss on the result of .full() gives whole gradients, but code on each rank's "
                "plain rows in the same step gives shares; end the step in gs.mean_loss, or leave "
                ".full() out and compute on the DistTensor"
            )
        for turn in sorted(self.at_end):
            self.at_end[turn].finish(self)


class _Running:
    """Only autograd's engine refers to it, so it is gone when a pass ends, also by an exception."""

    def __init__(self) -> None:
        self.backward: Backward | None = Backward()

    def __call__(self) -> None:
        backward, self.backward = self.backward, None
        assert backward is not None
        backward.finish()


# Not per thread, since autograd has threads of its own for GPUs.
_running: Callable[[], _Running | None] = type(None)


def this_backward() -> Backward:
    """Outside any pass it is a new record, which nobody reads."""
    global _running
    if current_backward() == -1:
        return Backward()
    if (running := _running()) is None or running.backward is None:
        at_end_of_backward(running := _Running())
        _running = weakref.ref(running)
    assert running.backward is not None
    return running.backward


def on_this_thread() -> contextlib.AbstractContextManager:
    """For a block that runs a pass, which a GPU would otherwise get a thread of its own for.

    Autograd orders nodes by numbers that each thread counts for itself. A checkpoint or a second
    derivative makes nodes during the pass. Another thread's would fall otherwise among those of the
    forward on each rank, and so would their collectives.
    """
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def backward_from_whole_loss() -> Iterator[Backward]:
    """For a block that runs one pass of its own. Collective as that pass is."""
    global _running
    outer, running = _running, _Running()
    _running, backward = weakref.ref(running), running.backward
    assert backward is not None
    backward.from_whole_loss = True
    try:
        yield backward
    finally:
        _running = outer
    running()
