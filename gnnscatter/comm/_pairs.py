"""Sending tensors from one rank to another.

The sender describes the tensors over our sockets, and the receiver answers when it has posted its
buffers. Only then does either wait on gloo, so a message that nobody takes holds up no other.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._control import (
    INPUT_ERRORS,
    Group,
    count_sent,
    operation,
    report_error,
    reported_error,
)
from ._collectives import check_rank, named_group
from ._handle import result_or_handle
from ._wire import allocate, as_bytes, check_sendable, describe

_TAG = 0x6773  # apart from the user's own sends on the same process group


@operation("send")
def send(value: Any, dst: int, axis: str = "graph", *, async_op: bool = False) -> Any:
    """Send a tensor, or nested lists, tuples and dicts of them, to rank `dst`'s `recv`.

    Only these two ranks take part. It returns when the tensors have left, which needs the `recv`.
    Messages between two ranks on one axis keep their order. Gradients do not flow back.
    """
    group = named_group(axis)
    sending = _Send("send", group, _checked_peer("dst", dst, group), value)
    return result_or_handle(sending.finish, "send", async_op)


@operation("recv")
def recv(src: int, axis: str = "graph", *, async_op: bool = False) -> Any:
    """What rank `src` passes to `send`, whatever its shapes. Only these two ranks take part."""
    group = named_group(axis)
    receiving = _Receive("recv", group, _checked_peer("src", src, group))
    return result_or_handle(receiving.finish, "recv", async_op)


@operation("sendrecv")
def sendrecv(
    value: Any, dst: int, src: int | None = None, axis: str = "graph", *, async_op: bool = False
) -> Any:
    """Send `value` to `dst`, and return what `src` (default: `dst`) sends. Only they take part.

    Both directions start before either is awaited, so swaps and rings can't deadlock.

    Example:
        >>> rank, size = mesh.graph_rank, mesh.graph_size
        >>> previous = gs.comm.sendrecv({"x": x, "ids": ids}, (rank + 1) % size, (rank - 1) % size)
    """
    group, op = named_group(axis), "sendrecv"
    src = dst if src is None else src
    if check_rank("dst", dst, group) == check_rank("src", src, group) == group.rank:
        group.connections.check(op)
        tensors: list[Tensor] = []
        outline = _outline("value", value, tensors, group)
        copies = [tensor.detach().clone() for tensor in tensors]
        return result_or_handle(lambda: _filled(outline, copies), op, async_op)
    peers = _checked_peer("dst", dst, group), _checked_peer("src", src, group)
    sending, receiving = _Send(op, group, peers[0], value), _Receive(op, group, peers[1])

    def finish() -> Any:
        try:
            return receiving.finish()
        finally:
            sending.finish()

    return result_or_handle(finish, op, async_op)


class _Transfer:
    """One side of a message. `peer` is a global rank."""

    def __init__(self, op: str, group: Group, peer: int) -> None:
        group.connections.check(op)
        self.op, self.group, self.peer = op, group, peer
        self.works: list[tuple[int, Any]] = []
        self.message: dict[str, Any] = {}
        self.matched = False
        group.transfers.add(self)

    def post(self, verb: Callable[..., Any], tensors: list[Tensor]) -> None:
        try:
            for data in filter(len, map(as_bytes, tensors)):
                work = verb(data, self.peer, self.group.process_group, _TAG)
                self.works.append((self.peer, work))
        except RuntimeError as error:
            self.group.connections.explain(self.op, error, [self.peer])

    def complete(self) -> None:
        connections = self.group.connections
        connections.wait(self.op, lambda: () if self.matched else (self.peer,))
        connections.flush(self.peer, self.op)
        works, self.works = self.works, []
        self.group.waiter.wait(self.group.waiter.add(works), self.op)
        self.group.transfers.discard(self)
        if "error" in self.message:
            raise reported_error(self.message)


class _Send(_Transfer):
    def __init__(self, op: str, group: Group, peer: int, value: Any) -> None:
        super().__init__(op, group, peer)
        tensors: list[Tensor] = []
        try:
            outline = _outline("value", value, tensors, group)
        except INPUT_ERRORS as error:
            self.message = report_error(error, group.connections.rank)
        else:
            self.message = {"outline": outline, "tensors": list(map(describe, tensors))}
            self.post(dist.isend, [tensor.cpu() for tensor in tensors])
            size, is_far = (
                sum(t.nbytes for t in tensors),
                group.hosts.is_far[group.ranks.index(peer)],
            )
            count_sent(sum(len(t) for t in tensors if t.dim()), size, size * is_far)
        group.connections.post(peer, f"{group.name}.send", json.dumps(self.message).encode())
        group.connections.expect(peer, f"{group.name}.recv", self.accepted)

    def accepted(self, _: bytes) -> None:
        self.matched = True

    def finish(self) -> None:
        self.complete()


class _Receive(_Transfer):
    def __init__(self, op: str, group: Group, peer: int) -> None:
        super().__init__(op, group, peer)
        group.connections.expect(peer, f"{group.name}.send", self.accept)

    def accept(self, description: bytes) -> None:
        self.message, host = json.loads(description), torch.device("cpu")
        with torch.inference_mode(False):  # this may run within any later call
            self.tensors = [allocate(each, host) for each in self.message.get("tensors", ())]
        self.post(dist.irecv, self.tensors)
        self.group.connections.post(self.peer, f"{self.group.name}.recv", b"")
        self.matched = True

    def finish(self) -> Any:
        self.complete()
        pairs = zip(self.tensors, self.message["tensors"], strict=True)
        tensors = [t if on_cpu else t.to(self.group.device) for t, (*_, on_cpu) in pairs]
        return _filled(self.message["outline"], tensors)


def _checked_peer(name: str, value: object, group: Group) -> int:
    if (rank := check_rank(name, value, group)) == group.rank:
        raise ValueError(f"{name} must be another rank, but is this rank's own number {rank}")
    return group.ranks[rank]


def _outline(name: str, value: Any, tensors: list[Tensor], group: Group) -> Any:
    """`value` as JSON, with each tensor replaced by its place in `tensors`."""
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str | int)]:
            raise TypeError(f"the keys of {name} must be strings or integers, but one is {odd[0]}")
        kind, items = "dict", list(value.items())
    elif isinstance(value, list | tuple):
        kind, items = "list" if isinstance(value, list) else "tuple", list(enumerate(value))
    else:
        tensors.append(check_sendable(name, value, group))
        return len(tensors) - 1
    return kind, [(key, _outline(f"{name}[{key!r}]", item, tensors, group)) for key, item in items]


def _filled(outline: Any, tensors: list[Tensor]) -> Any:
    if isinstance(outline, int):
        return tensors[outline]
    kind, items = outline
    filled = {key: _filled(item, tensors) for key, item in items}
    return filled if kind == "dict" else (list if kind == "list" else tuple)(filled.values())
