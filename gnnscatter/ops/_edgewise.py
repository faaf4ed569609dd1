"""Local sums over a graph's edges, differentiable in rows and weights to any order.

All three are partial derivatives of one form that is linear in each of its arguments:

    T(x, w, g) = sum over edges e = u -> v, heads h and features f of  w[e, h] x[u, h, f] g[v, h, f]

By g it is aggregation, by x aggregation on the transpose, and by w a dot product per edge. So the
derivative of each is made of the other two. A max or min is the same form, restricted to the
messages that were chosen. `x` has a row for each of the graph's source slots, remote ones too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import Combine, Term, Ties, kernels_for, plain
from ..graph import DistGraph

X, W, G = range(3)


class Form(NamedTuple):
    graph: DistGraph
    heads: tuple[int, ...] = ()  # the weights' shape after the edges
    ties: Ties | None = None


def _evaluate(form: Form, by: int, x: Any, w: Any, g: Any) -> Tensor:
    graph, heads, ties = form
    like = g if x is None else x
    kernels, csr = kernels_for(like.device), graph._incoming
    if by == W:
        out = kernels.empty((csr.entries, *heads), like.dtype, like.device)
        kernels.edge_dot(out, csr, g, x, ties)
        return out
    if by == X:
        csr, edges = graph._outgoing
        w = _reordered(w, edges)
        ties = ties and ties._replace(weight=_reordered(ties.weight, edges))
    out = kernels.empty((csr.rows, *like.shape[1:]), like.dtype, like.device)
    if ties is None:
        kernels.reduce(out, [Term(csr, w, like)])
    else:
        kernels.tied_sum(out, Term(csr, w, like), ties, by == X)
    return out


def _reordered(weight: Tensor | None, edges: Tensor) -> Tensor | None:
    if weight is None:
        return None
    kernels = kernels_for(weight.device)
    out = kernels.empty(weight.shape, weight.dtype, weight.device)
    kernels.gather(out, edges, weight)
    return out


class _Partial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, by: int, *operands: Tensor | None) -> Tensor:
        ctx.form, ctx.by = form, by
        ctx.save_for_backward(*operands)
        return _evaluate(form, by, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        operands[ctx.by] = grad
        return None, None, *_partials(ctx.form, ctx.needs_input_grad[2:], operands)


def partial(form: Form, by: int, x: Tensor | None, w: Tensor | None, g: Tensor | None) -> Tensor:
    """The derivative of the form by one argument, whose value is ignored. `w=None` means ones."""
    operands = [t if t is None else plain(t) for t in (x, w, g)]
    operands[by] = None
    return _Partial.apply(form, by, *operands)


def _partials(form: Form, needed: tuple[bool, ...], operands: list[Any]) -> list[Tensor | None]:
    return [partial(form, by, *operands) if need else None for by, need in enumerate(needed)]


def _extreme(graph: DistGraph, how: Combine, x: Tensor, w: Tensor | None) -> Tensor:
    kernels, csr = kernels_for(x.device), graph._incoming
    y = kernels.empty((csr.rows, *x.shape[1:]), x.dtype, x.device)
    kernels.reduce(y, [Term(csr, w, x)], how)
    return y


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, how: Combine, x: Tensor, w: Tensor | None) -> Tensor:
        y = _extreme(form.graph, how, x, w)
        ctx.form = form
        # A copy, so that the caller may change the result in place.
        ctx.save_for_backward(x, w, y.clone() if any(ctx.needs_input_grad) else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w, y = ctx.saved_tensors
        form = ctx.form._replace(ties=Ties(x.detach(), w if w is None else w.detach(), y))
        ties = _evaluate(form, G, torch.ones_like(x), None, None).clamp_(min=1)
        return None, None, *_partials(form, ctx.needs_input_grad[2:], [x, w, grad / ties])


def extreme(form: Form, how: Combine, x: Tensor, w: Tensor | None) -> Tensor:
    """Each destination's largest or smallest message `w[e] * x[u]`; 0 if it has none."""
    return _Extreme.apply(form, how, plain(x), w if w is None else plain(w))
