"""DistTensor, and its two kinds: rows that are spread over the graph group, and whole values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from .._checks import check_dim, check_partition, check_rows, check_tensor
from .._compat import (
    in_a_functions_forward,
    is_a_checkpoint,
    opaque,
    skip_frame,
    version,
    without_memory,
    without_torch_function,
)
from .._control import header, operation
from .._gradients import SHARE, WHOLE, convert, note_local_code, stop_searches_at
from .._job import current_job
from .._level import GIVES_SHARES, gives_shares, level
from .._torchlib import checking
from ..partition import Partition, numbering_of
from ._layout import Layout
from ._provenance import forget

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

#: For a tensor that was made from a Partition: the order in which `full` joins its rows.
Order = Literal["ids", "ranks"] | None
#: For each NumPy array of rows that is alive: their memory, and what carries its changes over.
ARRAYS: list[tuple[Any, Callable[[], None]]] = []


class DistTensor(Tensor):
    """A `torch.Tensor` that behaves as the one process's, with its shape, values and gradients.

    It is either rows, of which each rank of the graph group holds some, or a whole value, such as a
    sum over rows, which they all hold. A plain tensor that meets one must be equal on all ranks.
    Every torch function of rows may be collective, so all ranks call the same ones in order.

    `gs.distribute` makes them. The constructor makes one from this rank's plain rows, and without
    `partition` it is collective, since it has to find the sizes. It is differentiable.

    Attributes:
        local: this rank's rows, or the whole value, as a plain tensor. It is differentiable.
        partition: which rows each rank holds; None for a whole value.
        dim: the dimension that is partitioned. `dim()` counts the dimensions, as for any tensor.
    """

    #: Finds and runs the rule for a function. The rules set it, since they are built on this class.
    dispatch: ClassVar[Callable[[Any, tuple, dict], Any]]
    partition: Any = None
    #: In a model's call, the parameter that this takes the place of.
    stands_for: Tensor | None = None

    @opaque
    def __new__(cls, local: Any = None, partition: Partition | None = None, dim: int = 0) -> Any:
        if local is None:  # a pickle, whose state follows
            return Tensor.__new__(cls)
        group = current_job().graph
        if isinstance(local, DistTensor) and local.partition is None:
            local = local.local
        if partition is None:
            with checking():
                dim = check_dim("local", check_tensor("local", local, dual=True), dim)
            partition = _partition_of(local, dim)
        else:
            dim = check_dim("local", check_tensor("local", local, dual=True), dim)
            rows = check_partition(partition, group).sizes[group.rank]
            check_rows("local", local, dim, rows, "as the partition says")
        numbering = numbering_of(partition)
        self = wrap_local_rows(local, Layout.of(partition, knows_ids=numbering is not None), dim)
        self.order = None if numbering is not None and numbering.is_a_tensors else "ranks"
        if not level.inside_rule:
            if not gives_shares():
                note_local_code(local)
            self.settled()
        return self

    def __init__(self, local: Any = None, partition: Partition | None = None, dim: int = 0) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return DistTensor.dispatch(func, args, kwargs or {})

    @property
    def local(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def from_global(
        cls, tensor: Tensor, partition: Partition | None = None, dim: int = 0
    ) -> DistTensor:
        """Copy this rank's rows of `tensor`, which all ranks hold, to its device.

        Collective over the graph group, since the ranks later compare samples of their tensors.
        The default partition is even. With a graph's, the rows are those of `graph.shard`.
        """
        return _by_rule("from_global", tensor, partition, dim)

    def map(self, fn: Callable[[Tensor], Tensor]) -> DistTensor:
        """Apply `fn`, which must keep the number of rows, to this rank's rows. Not collective.

        The parameters that `fn` uses get their whole gradients.
        """
        return _by_rule("map", self, fn)

    def full(self) -> Tensor:
        """The whole tensor as a plain one, on every rank. Collective for rows; differentiable.

        Rows that the constructor has been given are joined in rank order. For such rows of a
        graph's nodes, `graph.unshard` gives the order of the node ids.
        """
        return _by_rule("full", self)

    def repartition(self, partition: Partition) -> DistTensor:
        """The same rows, split anew. Collective over the graph group; differentiable.

        With a graph's partition, each rank gets the rows of its nodes.
        """
        return _by_rule("repartition", self, partition)

    def to_dtensor(self) -> DTensor:
        """As torch's DTensor, sharded over the graph group. Collective over it; differentiable.

        Rows move to the split that `Shard` assumes: on any other, its reductions are wrong.
        """
        return _by_rule("to_dtensor", self)

    @classmethod
    def from_dtensor(cls, dtensor: DTensor) -> DistTensor:
        """From a DTensor on `mesh.device_mesh["graph"]`. Collective over the graph group.

        One that isn't sharded is sharded along dimension 0.
        """
        return _by_rule("from_dtensor", dtensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _by_rule("unpickle", self, state)


DistTensor.__module__ = "gnnscatter"  # the name that pickles and messages give
skip_frame(DistTensor.__torch_function__.__func__, callees=True)  # type: ignore[attr-defined]


@opaque
def _by_rule(method: str, *args: Any) -> Any:
    return DistTensor.dispatch(method, args, {})


@operation("DistTensor")
def _partition_of(local: Tensor, dim: int) -> Partition:
    """Collective."""
    group, rest = current_job().graph, (*local.shape[:dim], *local.shape[dim + 1 :])
    group.check_collective(header("DistTensor", dim=dim, dtype=local.dtype, row_shape=rest))
    return Partition(group.all_gather_json(local.shape[dim]))


class HeldByAll(DistTensor):
    """A whole value. It has its own memory, and is shown, copied and stored as a plain tensor."""

    def plain(self) -> Tensor:
        """On the same memory and history, whatever gradient that history expects."""
        with without_torch_function():
            return self.as_subclass(Tensor)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self.plain().__repr__(**options)

    def __format__(self, specification: str) -> str:
        return format(self.plain(), specification)

    def __deepcopy__(self, memo: dict) -> Tensor:
        with without_torch_function():
            copy = self.detach().clone().requires_grad_(self.requires_grad and self.is_leaf)
        copy.__class__ = type(self)
        vars(copy).update(vars(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        with without_torch_function():
            plain = self.detach().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (
            torch.nn.Parameter(plain, plain.requires_grad) if is_parameter else plain
        ).__reduce_ex__(protocol)


class WholeTensor(HeldByAll):
    """A result on the whole-graph level that all ranks hold. Each gives it its whole gradient."""

    @property
    def local(self) -> Tensor:
        with without_torch_function():
            learns = self.requires_grad and torch.is_grad_enabled()
        return (
            convert([self], WHOLE, SHARE)[0] if learns and not level.inside_rule else self.plain()
        )


class Count(int):
    """The size of a split dimension. A tensor made with this size is split in the same way."""

    layout: Layout

    def __reduce__(self) -> tuple:
        return int, (int(self),)


class _Dim(int):
    """The split dimension. Called, it is torch's `dim()`."""

    count: int

    def __call__(self) -> int:
        return self.count

    def __reduce__(self) -> tuple:
        return int, (int(self),)


@functools.cache
def _dim(axis: int, count: int) -> _Dim:
    dim = _Dim(axis)
    dim.count = count
    return dim


class RowShardedTensor(DistTensor):
    """To Python this is the tensor of all ranks' rows. The rules compute on this rank's.

    It has no memory itself, so code that gets past the rules raises, where it would have taken this
    rank's rows for all. It does have a history, for code that we do not see, such as a user's
    autograd.Function. From rule to rule, gradients follow the history of the local rows alone.

    Attributes:
        own: this rank's rows. Outside a rule their history may be out of date; see `settled`.
        formula: if the rows are yet to be computed, how. Reading `own` computes them.
        watch: to call when the user asks for the gradient of rows that were once a formula.
        rows, axis: their layout, and the dimension that is split.
        at_first_use: for a new tensor that has no memory yet, gives it that.
        graph: if this is a graph's edge_index, that graph.
        was_a_graph: whether a model was given the graph itself, whose `partition` it then sees.
        gives_shares: whether a message function on plain rows has made it. If that keeps it for
            other code, the parameters behind it get shares, which are yet to be summed.
    """

    own: Tensor
    rows: Layout
    axis: int
    formula: Any = None
    watch: Callable[[], None] | None = None
    at_first_use: Callable[[Any], None] | None = None
    graph: Any = None
    was_a_graph = gives_shares = False
    order: Order = None
    _node: Any = None  # the `grad_fn` that goes with `own`
    _version_seen = -1  # that of `own` at that time, if it needed a gradient

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return DistTensor.dispatch("below autograd", (func, *args), kwargs or {})

    @property
    def outline(self) -> Tensor:
        """A plain tensor with the shape, type and history of `own`, and perhaps not its values."""
        return self.own if self.formula is None else self.formula.outline

    @property
    def local(self) -> Tensor:
        if level.inside_rule:
            return self.own
        with without_torch_function():
            own = self.settled().own
            if own.is_cpu:  # NumPy could change it unseen
                forget(own)
            if own.grad_fn is not None:
                stop_searches_at(own.grad_fn)
        return own

    @property
    def partition(self) -> Partition:  # type: ignore[override]
        if self.was_a_graph and not level.inside_rule:
            return self.graph.partition
        return self.rows.partition if self.order else self.rows.partition_with_ids()

    @property
    def dim(self) -> _Dim:  # type: ignore[override]
        with without_torch_function():
            return _dim(self.axis, self.outline.dim())

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return shape_of(self)

    def size(self, dim: int | None = None) -> Any:
        return shape_of(self) if dim is None else shape_of(self)[dim]

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:  # torch asks no subclass about it
        return DistTensor.dispatch(Tensor.set_, (self, *args), kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        with without_torch_function():
            return (
                f"DistTensor(shape={list(shape_of(self))}, partition={self.rows.partition}, "
                f"dim={self.axis}, local={self.own!r})"
            )

    def __getattr__(self, name: str) -> Any:
        if name == "own" and self.formula is not None:
            self.formula.evaluate(self)
            return self.own
        if not name.startswith("_") and (self.graph is not None or self.stands_for is not None):
            return DistTensor.dispatch("attribute", (self, name), {})
        raise AttributeError(f"a tensor has no attribute {name!r}")

    def settled(self) -> RowShardedTensor:
        """This tensor, with its own history and that of its rows leading to the same places.

        A leaf gives another tensor: if its rows referred to it, neither could ever be freed.
        """
        with without_torch_function():
            if self.at_first_use is not None:
                self.at_first_use(self)
            own, node = self.outline, self.grad_fn
            for memory, carry_over in ARRAYS and ARRAYS[:]:
                if memory is own.untyped_storage():
                    carry_over()
            if node is not self._node and node is not None and gives_shares():
                _leave_shares(node)
            is_behind = own.requires_grad and version(own) != self._version_seen
            if not torch.is_grad_enabled():
                if is_behind and node is self._node and in_a_functions_forward():
                    raise NotImplementedError(
                        "an autograd.Function or a checkpoint needs a DistTensor's history, but "
                        "this one was changed in place through another view; pass x.clone()"
                    )
            elif node is not self._node:  # from code that we have not seen
                self.own = _ToLocal.apply(self, False) if node else self.own.detach()
                self._node = node
                self.note_version()
            elif node is None and self.requires_grad:
                return wrap_local_rows(_ToLocal.apply(self, True), self.rows, self.axis)
            elif is_behind or (node is None and own.requires_grad):
                self._node = _FromLocal.apply(own, [self]).grad_fn
                self.note_version()
        return self

    def target_of_gradient(self) -> Tensor:
        """The tensor that all of its gradient reaches: its rows, unless the history is not ours."""
        with without_torch_function():
            if self.watch is not None:
                self.watch()
            self.settled()
            return self.own if hasattr(self.grad_fn, "is_from_local") else self

    def note_version(self) -> None:
        """With torch functions off."""
        own = self.outline
        self._version_seen = version(own) if own.requires_grad else -1

    def renew_history(self) -> None:
        """After its rows have been replaced by others."""
        self._version_seen = -1
        self.settled()


skip_frame(RowShardedTensor.__torch_dispatch__.__func__, callees=True)  # type: ignore[attr-defined]


def _leave_shares(node: Any) -> None:
    """A user's backward computes on all rows, and so gives a weight its whole gradient."""

    def shares(grads: tuple, _: tuple) -> tuple:
        with without_torch_function():
            return tuple(
                grad if grad is None or isinstance(grad, RowShardedTensor) else grad / ranks
                for grad in grads
            )

    if GIVES_SHARES not in node.metadata and not is_a_checkpoint(node):
        node.metadata[GIVES_SHARES], ranks = True, current_job().graph.size
        node.register_hook(shares)


class _FromLocal(torch.autograd.Function):
    """Gives a finished tensor its history. It and `_ToLocal` are each other's backward."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, result: list[RowShardedTensor]) -> Tensor:
        (x,) = result
        ctx.rows, ctx.axis, ctx.is_from_local = x.rows, x.axis, True
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else _by_rule("own rows", grad, ctx.rows, ctx.axis), None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: RowShardedTensor, is_leaf: bool) -> Tensor:
        ctx.rows, ctx.axis, ctx.is_leaf = x.rows, x.axis, is_leaf
        stop_searches_at(ctx)
        return x.own.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.is_leaf:  # autograd cannot see whether `.grad` would share this memory
            grad = grad.clone(memory_format=torch.contiguous_format)
        return wrap_local_rows(grad, ctx.rows, ctx.axis).settled(), None


def wrap_local_rows(local: Tensor, rows: Layout, axis: int) -> RowShardedTensor:
    """On `local` itself. The result has no history of its own until it is `settled`."""
    with without_torch_function():
        x = without_memory(RowShardedTensor, replaced(local.shape, axis, rows.total), local)
        x.own, x.rows, x.axis = local, rows, axis
        x.note_version()
    return x


def shape_of(x: Tensor) -> torch.Size:
    with without_torch_function():
        if not isinstance(x, RowShardedTensor):
            return x.shape
        count = Count(x.rows.total)
        count.layout = x.rows
        return torch.Size(replaced(x.outline.shape, x.axis, count))


def replaced(values: Any, place: int, value: Any) -> list:
    return [*values[:place], value, *values[place + 1 :]]


def graph_of(edge_index: object, anywhere: bool = False) -> Any:
    """The DistGraph, if this is its edge_index, unchanged and on its device; else None."""
    if not isinstance(edge_index, RowShardedTensor) or edge_index.graph is None:
        return None
    with without_torch_function():
        own = edge_index.own
        is_away = own.device != edge_index.rows.ids.device and not anywhere
        return None if is_away or version(own) else edge_index.graph
