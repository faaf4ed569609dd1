"""Completing parameters' gradients at the end of a backward pass, where that takes other ranks.

Until then they are held back, so a pass that is refused leaves `.grad` as it was.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._backward import Backward, this_backward
from .._compat import without_torch_function
from .._control import Group, header, operation
from .._job import current_job
from .._torchlib import Call
from ..comm import all_gather, all_reduce_op
from ._hooks import TAKERS, watch
from ._wrappers import is_torchs

_OP = "DataParallel.backward"
_BOUNDARY = "gnnscatter boundary"
_ABSENT, _DENSE, _SPARSE = range(3)
NO_WHOLE_LOSS = (
    "a backward into gradients that are summed over ranks must start from a whole loss, but this "
    "one starts from a plain tensor, which may be each rank's own; pass the unreduced losses to "
    "gs.mean_loss, or spread the data with gs.distribute and use torch's own losses"
)
_MIXED = (
    "a parameter of the shape {} is used both by code on this rank's plain rows and with "
    "DistTensors, so its gradient is part share and part whole; apply its module with "
    "x.map(module), or end the step in gs.mean_loss of plain rows under gs.DataParallel"
)
_sums = WeakIdKeyDictionary()  # a weak reference to the GradientSum of each wrapped parameter
_turns = itertools.count()
_ADOPTED = -1  # the turn of the parameters that have no wrapper


def summed(
    group: Group, op: str, grads: list[Any], like: tuple[tuple, ...], origin: int = 0
) -> list[Any]:
    """Collective. The sums over the group; None only where no rank has a gradient.

    `like` has the shape, dtype and device of each.
    """
    if group.size == 1:
        return grads
    kinds = [_ABSENT if g is None else _SPARSE if g.is_sparse else _DENSE for g in grads]
    described = header(op, of=tuple(each[:2] for each in like))
    group.check_collective(described, origin, any(kind != _DENSE for kind in kinds))
    if group.flags:
        every = zip(*group.all_gather_json(kinds), strict=True)
        kinds = [_DENSE if _DENSE in found else max(found) for found in every]
    results: list[Any] = [None] * len(grads)
    by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
    for place, (grad, kind, (shape, dtype, device)) in enumerate(
        zip(grads, kinds, like, strict=True)
    ):
        if kind != _ABSENT and grad is None:
            grad = torch.zeros(shape, dtype=dtype, device=device)
        if kind == _SPARSE:
            results[place] = _sparse_sum(group, grad if grad.is_sparse else grad.to_sparse(1))
        elif kind == _DENSE:
            grad = grad.to_dense().to(group.device)
            grad = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
            by_dtype.setdefault(dtype, {})[place] = grad.reshape(-1)
    for dtype, parts in by_dtype.items():
        total = all_reduce_op(Call(op, group.name), torch.cat(list(parts.values())), "sum")
        total = torch.view_as_complex(total.view(-1, 2)) if dtype.is_complex else total
        for place, part in zip(
            parts, total.split([like[p][0].numel() for p in parts]), strict=True
        ):
            results[place] = part.view(like[place][0]).to(like[place][2])
    return results


def _sparse_sum(group: Group, grad: Tensor) -> Tensor:
    grad = grad.coalesce()
    indices = all_gather(grad.indices(), group.name, dim=1)
    values = all_gather(grad.values(), group.name)
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(indices, values, grad.shape)


def is_sharded(parameter: Tensor) -> bool:
    """Whether each rank of a graph group has other rows of it."""
    return hasattr(parameter, "row_ids") or getattr(parameter, "partition", None) is not None


def is_wrapped(parameter: Tensor) -> bool:
    """Whether a DataParallel of this job has it."""
    return sum_of(parameter) is not None


def sum_of(parameter: Tensor) -> GradientSum | None:
    found = _sums[parameter]() if parameter in _sums else None
    return found if found is not None and found.job is current_job() else None


class GradientSum:
    """The parameters of one DataParallel, for as long as this object lives. Not collective.

    Attributes:
        deferring: if set, each rank keeps its shares in `.grad`, for a later pass to sum.
        is_unsummed: whether `.grad` holds such shares.
        has_new_sharded_gradients: whether a ShardedParameter has got one since the last step.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.job, self.turn, self.parameters = current_job(), next(_turns), list(parameters)
        self.deferring = self.is_unsummed = self.has_new_sharded_gradients = False
        for parameter in self.parameters:
            _sums[parameter] = weakref.ref(self)
            watch(parameter)

    def add(self, shares: list[Any]) -> None:
        """Collective over all ranks, unless it is deferring. The shares add up over all holders."""
        job = self.job
        holders = [job.data if is_sharded(p) else job.world for p in self.parameters]
        if self.deferring and not self.is_unsummed:
            for parameter, group in zip(self.parameters, holders, strict=True):
                if parameter.grad is not None:
                    parameter.grad.div_(group.size)
        if not self.deferring and self.is_unsummed:
            for place, parameter in enumerate(self.parameters):
                if (earlier := _rows_of(parameter.grad)) is not None:
                    shares[place] = earlier if shares[place] is None else earlier + shares[place]
                    parameter.grad = None
        self.is_unsummed = self.deferring
        if self.deferring:
            _add(self.parameters, shares)
        else:
            _sum_and_add(self.parameters, shares, holders)

    @property
    def has_shares(self) -> bool:
        return self.deferring or self.is_unsummed


class _HeldBack:
    """The gradients that one pass has found for a GradientSum, or for adopted parameters."""

    def __init__(self, owner: GradientSum | None) -> None:
        self.owner = owner
        self.parameters = {id(p): p for p in (owner.parameters if owner else ())}
        self.grads: dict[int, Tensor] = {}

    @operation(_OP)
    @torch.no_grad()
    def finish(self, backward: Backward) -> None:
        if not self.grads:
            return
        if not backward.from_whole_loss:
            raise ValueError(NO_WHOLE_LOSS)
        job, owner, parameters = current_job(), self.owner, list(self.parameters.values())
        local = self.parameters.keys() if backward.shares else backward.local_parameters.keys()
        _check_unmixed(backward, local & self.grads.keys())
        grads = [self.grads.get(key) for key in self.parameters]
        if owner is None:
            group = job.world if backward.loss_axes - {"graph"} else job.graph
            _sum_and_add(parameters, grads, [group] * len(grads))
            for parameter in parameters:
                if parameter.grad is not None:  # `gs.comm.all_reduce` refuses to sum it again
                    vars(parameter.grad)["is_summed_gradient"] = True
            return
        owner.has_new_sharded_gradients |= any(hasattr(p, "row_ids") for p in parameters)
        # Without `mean_loss` each replica has a loss of its own, and their mean is minimised.
        replicas = 1 if backward.loss_axes else job.data.size
        over_all = bool(local) or owner.has_shares
        for place, (key, parameter) in enumerate(self.parameters.items()):
            is_whole = key not in local and not is_sharded(parameter)
            copies = replicas * (job.graph.size if is_whole and over_all else 1)
            if (grad := grads[place]) is not None and copies > 1:
                grads[place] = grad / copies
        if over_all:
            owner.add(grads)
        else:
            _sum_and_add(parameters, grads, [job.data] * len(grads))


def _take(parameter: Tensor, grad: Tensor) -> bool:
    backward, job = this_backward(), current_job()
    if is_torchs(parameter, backward):
        return False
    if (owner := sum_of(parameter)) is None:
        held = backward.at_end.get(_ADOPTED)
        if held is None or id(parameter) not in held.parameters:
            return False
    else:
        is_complete = not backward.shares and id(parameter) not in backward.local_parameters
        if is_complete and backward.from_whole_loss and job.data.size == 1 and not owner.has_shares:
            return False
        held = backward.at_end.setdefault(owner.turn, None) or _HeldBack(owner)
        backward.at_end[owner.turn] = held
    grad, earlier = _rows_of(grad), held.grads.get(id(parameter))
    if hasattr(grad, "partition"):  # a whole DistTensor, from a user's autograd.Function
        with without_torch_function():
            grad = grad / (job.graph.size if backward.shares else 1)
    held.grads[id(parameter)] = grad if earlier is None else earlier + grad
    return True


TAKERS.append(_take)


def adopt(backward: Backward, leaves: Iterable[Tensor]) -> None:
    """Not collective. These get shares in this pass. Have those summed that no wrapper has."""
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter) and not is_wrapped(leaf) and not is_sharded(leaf):
            if _ADOPTED not in backward.at_end:
                backward.at_end[_ADOPTED] = _HeldBack(None)
            backward.at_end[_ADOPTED].parameters[id(leaf)] = leaf
            watch(leaf)


def adopt_below(y: Tensor) -> None:
    """Not collective. The same for the parameters of plain code, in each pass through `y`."""
    if y.grad_fn is not None and (parameters := list(parameters_below([y.grad_fn]).values())):
        y.grad_fn.register_prehook(lambda _: adopt(this_backward(), parameters))


def note_local_code(rows: Tensor, inputs: Sequence[Tensor] | None = None) -> None:
    """Not collective. For plain rows that become a DistTensor.

    Parameters that they were computed from get shares, whatever the loss. If the code's `inputs`
    are known, any other tensor that it learns is refused.
    """
    if rows.grad_fn is None or current_job().graph.size == 1:
        return
    leaves = _leaves_below([rows.grad_fn])
    parameters = {id(x): x for x in leaves if isinstance(x, nn.Parameter)}
    given = parameters.keys() | map(id, leaves if inputs is None else inputs)
    strays = [list(x.shape) for x in leaves if id(x) not in given]
    if not (parameters or strays):
        return

    def before(_: object) -> None:
        if not (backward := this_backward()).shares:
            if strays and backward.from_whole_loss:
                raise ValueError(
                    "what a function of each rank's rows learns must be an nn.Parameter, but a "
                    f"plain tensor of the shape {strays[0]} needs a gradient; make it one"
                )
            backward.local_parameters |= parameters
            adopt(backward, parameters.values())

    rows.grad_fn.register_prehook(before)


def summed_if_local(backward: Backward, x: Tensor, grad: Tensor | None) -> Tensor | None:
    """Collective. What `autograd.grad` has found for `x`, as its whole gradient."""
    if id(x) not in backward.local_parameters or backward.shares:
        return grad
    _check_unmixed(backward, {id(x)})
    if grad is not None and grad.requires_grad:
        raise ValueError(_MIXED.format(list(x.shape)))
    return summed(current_job().graph, "gradients", [grad], ((x.shape, x.dtype, x.device),))[0]


def stop_searches_at(node: Any) -> None:
    """What lies below this node of autograd's is no part of the plain code above it."""
    node.metadata[_BOUNDARY] = True


def parameters_below(tops: list[Any], mark: str = _BOUNDARY) -> dict[int, Tensor]:
    """By id, the whole ones that plain code has used on its way to these nodes of autograd's.

    The search also stops at nodes that have `mark` in their metadata.
    """
    return {id(x): x for x in _leaves_below(tops, mark) if isinstance(x, nn.Parameter)}


def _leaves_below(tops: list[Any], mark: str = _BOUNDARY) -> list[Tensor]:
    nodes, found = list(dict.fromkeys(tops)), list[Tensor]()
    seen = set(nodes)
    for node in nodes:
        leaf = getattr(node, "variable", None)
        if leaf is not None and not is_sharded(leaf):
            found.append(leaf)
        if node is not None and _BOUNDARY not in node.metadata and mark not in node.metadata:
            for below, _ in node.next_functions:
                if below not in seen:
                    seen.add(below)
                    nodes.append(below)
    return found


def _check_unmixed(backward: Backward, with_shares: set[int]) -> None:
    if with_shares and backward.given_whole:
        for key, parameter in parameters_below(backward.given_whole).items():
            if key in with_shares:
                raise ValueError(_MIXED.format(list(parameter.shape)))


def _rows_of(x: Any) -> Any:
    return x.local if getattr(x, "partition", None) is not None else x


def _sum_and_add(parameters: list[Tensor], grads: list[Any], holders: Sequence[Group]) -> None:
    for group in dict.fromkeys(holders):
        places = [place for place, holder in enumerate(holders) if holder is group]
        chosen = [parameters[place] for place in places]
        like = tuple((rows.shape, rows.dtype, rows.device) for rows in map(_rows_of, chosen))
        _add(chosen, summed(group, _OP, [grads[place] for place in places], like), group.size > 1)


def _add(parameters: list[Any], grads: list[Any], are_new: bool = False) -> None:
    """`are_new` if nothing else has the gradients' memory."""
    for parameter, grad in zip(parameters, grads, strict=True):
        if grad is None:
            continue
        if parameter.grad is not None:
            _rows_of(parameter.grad).add_(grad)
        elif grad.is_sparse or (
            are_new and type(parameter) is nn.Parameter and parameter.is_contiguous()
        ):
            parameter.grad = grad
        else:
            parameter.grad = torch.empty_like(parameter)
            _rows_of(parameter.grad).copy_(grad)
