"""Small sums through the shared heap, where a process group's threads and sockets cost the most."""

import functools

import torch
from torch import Tensor

from .._control import Group, count_sent
from .._job import current_job
from ..transport import Outgoing, Route, Unavailable

_MOST_BYTES = 1 << 20  # in one inbox; beyond that a ring's lower volume wins


@functools.cache
def _to_everyone(rank: int, size: int) -> Route:
    one_each = [int(peer != rank) for peer in range(size)]
    places = [rank - (rank > peer) for peer in range(size)]
    return Route(one_each, one_each, places, places, size - 1, size - 1)


def summed_on_heap(group: Group, tensor: Tensor) -> bool:
    """Collective, once after each `check_collective`. Sum `tensor` in place, or all return False.

    Every rank adds the same rows in rank order, so all get the same bits.
    """
    transports, sent = current_job().transports, tensor.nbytes * (group.size - 1)
    if transports.backend != "shm" or group.ranks != transports.group.ranks:
        return False
    if not 0 < sent <= _MOST_BYTES:
        return False

    @torch.inference_mode()  # the heap may have been mapped in that mode
    def write(out: Tensor, _first: int) -> None:
        out.copy_(tensor)

    try:
        outgoing = Outgoing(tensor.dtype, tuple(tensor.shape), write)
        transports.transport.start(_to_everyone(group.rank, group.size), outgoing)
    except Unavailable:
        return False
    except BaseException as error:
        group.connections.abandon(group.op, error)
        raise
    count_sent(0, sent)
    rows = list(transports.transport.wait())
    rows.insert(group.rank, tensor)
    tensor.copy_(functools.reduce(torch.add, rows))
    return True
