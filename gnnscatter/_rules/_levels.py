"""DistTensor's own methods: between the whole tensor, its rows, and other ways to spread them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._checks import check_dim, check_partition, check_rows, check_tensor
from .._compat import swap_contents, without_torch_function
from .._control import header, operation
from .._gradients import PLAIN, WHOLE, convert
from .._job import current_job, has_job
from .._level import in_model_code, level
from .._plan import Plan, ids_of, numbered
from ..comm import check_claims
from ..partition import Numbering, Partition, numbering_of, order_of, with_numbering
from ..tensor import (
    DistTensor,
    Layout,
    RowShardedTensor,
    claim_operand,
    gathered,
    graph_of,
    must_be_equal,
    on_own_rows,
    run_rule,
    shape_of,
    split,
    whole,
    wrap_local_rows,
)
from ._table import DIRECT, own_rule, rule


def _check_total(partition: Partition, total: int) -> None:
    if check_partition(partition, current_job().graph).total != total:
        raise ValueError(
            f"the partition must cover the tensor's {total} rows, but its sizes "
            f"{list(partition.sizes)} add up to {partition.total}"
        )


@own_rule("from_global")
def _from_global(tensor: Tensor, partition: Partition | None, dim: int) -> DistTensor:
    group, dim = current_job().graph, check_dim("tensor", check_tensor("tensor", tensor), dim)
    if partition is None:
        partition = Partition.even(tensor.shape[dim], group.size)
    _check_total(partition, tensor.shape[dim])
    rows = Layout.of(partition)

    def own(tensor: Tensor) -> Tensor:
        return split(
            tensor.index_select(dim, rows.ids.to(tensor.device)).to(group.device), rows, dim
        )

    result = run_rule(own, (tensor,), {})
    if must_be_equal(tensor) and not level.inside_rule:
        claim_operand(tensor, "DistTensor.from_global")
    result.order = "ids"
    return result


@own_rule("map")
def _map(x: DistTensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    if not isinstance(x, RowShardedTensor):
        return fn(x)

    def mapped(x: RowShardedTensor) -> Tensor:
        y = check_tensor("fn's result", on_own_rows(fn, (x.own,), {}), dual=True)
        count = x.rows.partition.sizes[current_job().graph.rank]
        check_rows("fn's result", y, check_dim("fn's result", y, x.axis), count, "as it was given")
        return wrap_local_rows(y, x.rows, x.axis)

    result = run_rule(mapped, (x,), {})
    result.order = x.order
    return result


@own_rule("full")
@operation("DistTensor.full")
def _full(x: DistTensor) -> Tensor:
    def joined(x: RowShardedTensor) -> Tensor:
        return gathered(x.own, Plan(torch.arange(x.rows.total), x.rows.partition), x.axis)

    if isinstance(x, RowShardedTensor):
        x = run_rule(joined if x.order == "ranks" else whole, (x,), {})
        check_claims(wait=True)
    with without_torch_function():
        y = x.clone()
        role: Any = None if level.call and level.call.is_rank_local else "to the user"
        return convert([y], WHOLE, PLAIN, role)[0] if y.requires_grad else y


@own_rule("repartition")
@operation("DistTensor.repartition")
def _repartition(x: DistTensor, partition: Partition) -> DistTensor:
    if not isinstance(x, RowShardedTensor):
        return _from_global(x, partition, 0)
    group, old, order = current_job().graph, x.partition, x.order
    with group.checking():
        _check_total(partition, old.total)
        positions = ids_of(partition)
    orders = order_of(old), order_of(partition), order == "ranks"
    group.check_collective(header("DistTensor.repartition", to=partition.sizes, orders=orders))
    by_id = order != "ranks" or numbering_of(partition) is not None
    plan = Plan(x.rows.numbers(positions) if by_id else positions, Partition(old.sizes))
    if not by_id and numbering_of(old) is not None:  # they keep their order, and their ids
        partition = numbered(partition, gathered(x.rows.ids, plan))
    rows = Layout.of(partition, x.rows.knows_ids or by_id)
    moved = run_rule(lambda x: split(gathered(x.own, plan, x.axis), rows, x.axis), (x,), {})
    moved.order = "ids" if by_id and order and numbering_of(old) is None else order
    return moved


@own_rule("to_dtensor")
def _to_dtensor(x: DistTensor) -> Any:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    job, shape = current_job(), torch.Size(map(int, shape_of(x)))
    if not isinstance(x, RowShardedTensor):
        return DTensor.from_local(x.plain(), job.device_mesh["graph"], [Replicate()])  # type: ignore[attr-defined]
    total = x.rows.total
    chunk = -(-total // job.graph.size)
    sizes = (min(max(total - rank * chunk, 0), chunk) for rank in range(job.graph.size))
    local = x.repartition(Partition(sizes)).local
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        local, job.device_mesh["graph"], [Shard(x.axis)], shape=shape, stride=stride
    )


@own_rule("from_dtensor")
def _from_dtensor(dtensor: Any) -> DistTensor:
    from torch.distributed.tensor import DTensor, Shard

    group = current_job().graph
    with group.checking():
        if not isinstance(dtensor, DTensor):
            raise TypeError(f"dtensor must be a DTensor, but is a {type(dtensor).__name__}")
        if (ranks := dtensor.device_mesh.mesh.tolist()) != group.ranks:
            raise ValueError(
                f"dtensor must live on the graph group's ranks {group.ranks}, but lives on "
                f'{ranks}; make it on mesh.device_mesh["graph"]'
            )
    (placement,) = dtensor.placements
    group.check_collective(
        header("DistTensor.from_dtensor", placement=placement, shape=dtensor.shape)
    )
    dim = placement.dim if isinstance(placement, Shard) else 0
    return DistTensor(dtensor.redistribute(placements=[Shard(dim)]).to_local(), dim=dim)


@rule("__deepcopy__", DIRECT)
def _copy(func: Any, x: RowShardedTensor, memo: dict) -> Tensor:
    with without_torch_function():
        copy = wrap_local_rows(x.own.detach().clone(), x.rows, x.axis)
        copy.graph, copy.order = graph_of(x), x.order
        copy.requires_grad_(x.requires_grad and x.is_leaf)
    return (
        torch.nn.Parameter(copy, copy.requires_grad) if isinstance(x, torch.nn.Parameter) else copy
    )


@rule("__reduce_ex__", DIRECT)
def _pickle(func: Any, x: RowShardedTensor, protocol: int) -> Any:
    """Collective: a plain tensor with all rows. One that was made by a Partition keeps its own."""
    if x.order is None:
        plain = _full(x.detach()).requires_grad_(x.requires_grad)
        if isinstance(x, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, x.requires_grad)
        with without_torch_function():
            return plain.__reduce_ex__(protocol)
    partition = x.partition
    numbering = numbering_of(partition)
    with without_torch_function():
        state = {
            "local": x.own.detach(),
            "dim": x.axis,
            "sizes": list(partition.sizes),
            "rank": current_job().graph.rank if has_job() else numbering and numbering.rank,
            "ids": numbering and (numbering.ids.detach().cpu().clone(), *numbering[1:3]),
            "order": x.order,
            "knows_ids": x.rows.knows_ids,
            "requires_grad": x.requires_grad and x.is_leaf,
            "is_parameter": isinstance(x, torch.nn.Parameter),
        }
    return DistTensor, (), state


@own_rule("unpickle")
def _unpickle(x: Any, state: dict[str, Any]) -> None:
    partition, rank = Partition(state["sizes"]), state["rank"]
    here = (current_job().graph.rank, current_job().graph.size) if has_job() else None
    if rank is not None and here not in (None, (rank, len(partition.sizes))):
        raise ValueError(
            f"a pickled DistTensor holds the rows of rank {rank} of {len(partition.sizes)} "
            f"alone, but this is rank {here[0]} of {here[1]}; store it with gs.save"  # type: ignore[index]
        )
    if state["ids"] is not None:
        partition = with_numbering(partition, Numbering._make((*state["ids"], not state["order"])))
    rows = wrap_local_rows(state["local"], Layout.of(partition, state["knows_ids"]), state["dim"])
    rows.order = state["order"]
    if state.get("is_parameter"):
        rows = torch.nn.Parameter(rows)  # type: ignore[assignment]
    swap_contents(x, rows)
    if state.get("requires_grad") is not None:
        x.requires_grad_(state["requires_grad"])


@own_rule("attribute")
def _attribute(x: RowShardedTensor, name: str) -> Any:
    """An edge_index has its graph's attributes, as they would be in one process."""
    if x.stands_for is not None:
        return getattr(x.stands_for, name)
    graph, (destinations, sources) = x.graph, x.rows.ends
    if name in ("num_nodes", "num_edges", "is_bipartite", "src_partition"):
        return getattr(graph, name)
    if name in ("edge_weight", "shifts", "unit_shifts"):
        value = getattr(graph, name)
        return None if value is None else split(value, x.rows, 0)
    if rows := {"node_ids": destinations, "src_node_ids": sources, "edge_ids": x.rows}.get(name):
        return split(rows.ids.clone(), rows, 0)
    if name in ("src", "dst", "edge_index"):
        return x if name == "edge_index" else x[int(name == "dst")]
    if in_model_code() and name in ("shard", "unshard", "row_of"):
        # There a tensor looks whole, however it is spread.
        return lambda given, *_, **__: given.to(x.device)
    raise AttributeError(f"a tensor has no attribute {name!r}")
