"""Parameters whose rows are spread over the graph group."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count, check_index, check_range, check_tensor
from .._compat import make_subclass
from .._control import header, operation
from .._gradients import is_sharded
from .._job import AT_INIT, current_job
from ..tensor import locals_in

# torch puts a plain parameter in its place on the way to or from there.
_ON_META = (
    "a ShardedParameter must keep its row ids, but would lose them on the meta device; build it on "
    "mesh.device, where it takes only this rank's share of the memory"
)


class ShardedParameter(nn.Parameter):
    """This rank's rows of a parameter that the graph group holds together. Not collective.

    Each row lives on one rank of a graph group, and every replica splits the rows alike.
    `DataParallel` sums the gradient over the replicas only, and `gs.save` stores the rows by id.

    Args:
        data: this rank's rows, along dimension 0. There may be none.
        row_ids: `[rows]`, the number of each of them in the whole parameter.
        num_rows: of the whole parameter.

    Attributes:
        row_ids: as given, in int64 on the CPU.
        num_rows: as given.

    Example:
        >>> self.table = gs.nn.ShardedParameter(graph.shard(table), graph.node_ids, len(table))
    """

    row_ids: Tensor
    num_rows: int
    _checksum: int

    def __new__(
        cls, data: Tensor, row_ids: Tensor, num_rows: int, requires_grad: bool = True
    ) -> ShardedParameter:
        check_tensor("data", data)
        if data.is_meta:
            raise ValueError(_ON_META)
        num_rows = check_count("num_rows", num_rows)
        if check_index("row_ids", row_ids).dim() != 1 or row_ids.shape != data.shape[:1]:
            raise ValueError(
                f"row_ids must hold one id for each row of data, which is {list(data.shape)}, but "
                f"has the shape {list(row_ids.shape)}; pass this rank's rows and their ids"
            )
        check_range("row_ids", row_ids, 0, num_rows, "num_rows counts the rows of all ranks")
        self = make_subclass(cls, data.detach(), requires_grad)
        self.row_ids, self.num_rows = row_ids.to("cpu", torch.int64, copy=True), num_rows
        self._checksum = zlib.crc32(self.row_ids.contiguous().numpy().data)
        return self

    def detach(self) -> Tensor:
        """It remembers whose rows these are, since a `state_dict` is made of such tensors."""
        rows = super().detach()
        if not torch.compiler.is_compiling():
            vars(rows)["checksum_of_row_ids"] = self._checksum
        return rows

    def copy_(self, source: Any, non_blocking: bool = False) -> Tensor:
        if getattr(source, "checksum_of_row_ids", self._checksum) != self._checksum:
            raise ValueError(
                "a ShardedParameter takes its own rows only, but these are another rank's; store "
                "the model with gs.save, which holds all rows and loads at any rank count"
            )
        return super().copy_(source, non_blocking)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if (moved := super().to(*args, **kwargs)).is_meta:
            raise ValueError(_ON_META)
        return moved

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedParameter:
        return type(self)(self.detach().clone(), self.row_ids, self.num_rows, self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple:
        return type(self), (super().detach(), self.row_ids, self.num_rows, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedParameter with {len(self)} of {self.num_rows} rows:\n{self.detach()!r}"


def _refuse_replacing(module: nn.Module, name: str, new: Tensor) -> None:
    if isinstance(getattr(module, name, None), ShardedParameter) and not is_sharded(new):
        raise ValueError(
            f"{name} is a ShardedParameter and must keep its row ids, but a plain parameter would "
            "replace it; load without assign=True, or delete the attribute first"
        )


def _watch_modules(_: object, cleanup: contextlib.ExitStack) -> None:
    hook = nn.modules.module.register_module_parameter_registration_hook(_refuse_replacing)
    cleanup.enter_context(hook)


AT_INIT.append(_watch_modules)


@operation("clip_grad_norm_")
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """torch's `clip_grad_norm_`, counting all rows of sharded parameters. Returns the norm.

    Collective over the graph group. With torch's own, each rank would scale by another norm, and
    the replicated parameters would drift apart.
    """
    group, norm_type = current_job().graph, float(norm_type)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    with group.checking():
        if not 0 < norm_type <= math.inf:
            raise ValueError(f"norm_type must be positive, but is {norm_type}")
    group.check_collective(header("clip_grad_norm_", norm_type=norm_type))
    mine = [p.grad for p in parameters if group.rank == 0 or is_sharded(p)]
    gradients = [g for g in locals_in(mine) if g is not None and g.numel()]
    norms = group.all_gather_json(float(nn.utils.get_total_norm(gradients, norm_type)))
    norm = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), norm_type)
    nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
