"""The torch calls that are known to treat each row alone, whatever the number of rows.

A tape made only of these holds for every tile, and for rows of nodes as well as of edges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tape import Step, Value, drop_edges, name_of

_Rule = Callable[[Step, int], Step | None]
_RULES: dict[Any, _Rule] = {}
_OPERATORS = ["add", "sub", "mul", "truediv", "pow", "and", "or"]
_ELEMENTWISE = """
    abs acos add addcmul asin atan atan2 bool bfloat16 ceil celu clamp clamp_max clamp_min clip
    clone contiguous cos cosh detach div double elu eq erf exp expm1 float floor ge gelu gt half
    hardsigmoid hardswish hardtanh le leaky_relu lerp log log1p logsigmoid logical_and logical_not
    logical_or long lt masked_fill maximum minimum mish mul nan_to_num ne neg pow reciprocal relu
    relu6 round rsqrt rsub selu sigmoid sign silu sin sinh softplus softsign sqrt square sub tan
    tanh tanhshrink to true_divide where __rdiv__ __eq__ __invert__
"""


def _functions(names: str) -> list[Any]:
    """Only torch's own: another library's function of the same name may do anything."""
    spaces = torch, Tensor, F, torch.linalg
    found = (getattr(space, name, None) for name in names.split() for space in spaces)
    return [function for function in found if callable(function)]


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(_functions(names), rule))
        return rule

    return register


def rowwise(step: Step, dim: int) -> Step | None:
    """The step in a form for any number of rows along `dim`, if it is known to have one.

    Its inputs that are `per_edge` have their rows along `dim`, and so have its results.
    """
    first = next(value for value in step.inputs if value.per_edge)
    rows = first.shape[dim : dim + 1]
    if not step.grad or "out" in step.kwargs or not step.results:
        return None
    if any(result.shape[dim : dim + 1] != rows for result in step.results):
        return None
    if step.function is drop_edges:
        return step if first is step.args[0] else None
    rule = _RULES.get(step.function)
    return None if rule is None or not step.args else rule(step, dim)


def out_of_place(step: Step) -> Step | None:
    """The form that makes a new tensor, of a step that overwrites its first argument."""
    name, kwargs = name_of(step.function), step.kwargs
    if kwargs.get("inplace"):
        return step._replace(kwargs=kwargs | {"inplace": False})
    if step.function is Tensor.copy_ and step.args[0].shape == getattr(step.args[1], "shape", None):
        return step._replace(function=_converted, args=(step.args[1], step.args[0].dtype))
    function = getattr(Tensor, f"__{name[3:]}" if name.startswith("__i") else name[:-1], None)
    same_types = len({value.dtype for value in step.inputs}) == 1
    return step._replace(function=function) if function and same_types else None


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _argument(step: Step, place: int, *names: str, default: Any = None) -> Any:
    if place < len(step.args):
        return step.args[place]
    return next((step.kwargs[name] for name in names if name in step.kwargs), default)


def _only_first_has_rows(step: Step) -> bool:
    first, *others = step.inputs
    return first is step.args[0] and not any(value.per_edge for value in others)


def _after_the_rows(dims: Any, rank: int, dim: int) -> bool:
    dims = dims if isinstance(dims, tuple | list) else [dims]
    return bool(dims) and all(type(each) is int and each % rank > dim for each in dims)


@_rule(_ELEMENTWISE + " ".join(f"__{r}{name}__" for name in _OPERATORS for r in ("", "r")))
def _elementwise(step: Step, dim: int) -> Step | None:
    rank = len(step.results[0].shape)
    for value in step.inputs:
        place = dim - (rank - len(value.shape))  # of the rows, after broadcasting
        if place != dim if value.per_edge else place >= 0 and value.shape[place] != 1:
            return None
    only_a_condition = name_of(step.function) == "where" and len(step.args) + len(step.kwargs) < 3
    return None if only_a_condition else step


_RULES[_converted] = _elementwise


@_rule("type_as")
def _type_as(step: Step, dim: int) -> Step | None:
    converted = step._replace(function=_converted, args=(step.args[0], step.results[0].dtype))
    return converted._replace(kwargs={}) if step.args[0].per_edge else None


@_rule("linear")
def _linear(step: Step, dim: int) -> Step | None:
    """It is given all three arguments by position, for `_program.py`."""
    x, weight, bias = step.args[0], _argument(step, 1, "weight"), _argument(step, 2, "bias")
    fits = len(weight.shape) == 2 and (bias is None or len(bias.shape) == 1)
    if not (fits and _only_first_has_rows(step) and dim < len(x.shape) - 1):
        return None
    return step._replace(args=(x, weight, bias), kwargs={})


@_rule("matmul mm __matmul__")
def _matmul(step: Step, dim: int) -> Step | None:
    a, b = step.inputs
    rank, by_a_matrix = len(step.results[0].shape), not b.per_edge and len(b.shape) <= 2
    if by_a_matrix and dim < len(a.shape) - 1:
        return step
    both = a.per_edge and b.per_edge and len(a.shape) == len(b.shape) == rank
    return step if both and dim < rank - 2 else None


_RULES[torch.bmm] = _RULES[Tensor.bmm] = _matmul


@_rule("cat concat concatenate stack")
def _joining(step: Step, dim: int) -> Step | None:
    along, rank = _argument(step, 1, "dim", "axis", default=0), len(step.results[0].shape)
    if not all(value.per_edge for value in step.inputs) or not _after_the_rows(along, rank, dim):
        return None
    function = torch.stack if step.function is torch.stack else torch.cat
    return step._replace(function=function, args=(list(step.args[0]), along % rank), kwargs={})


def _along(names: str, place: int, default: int | None = None) -> None:
    """For functions that work along the dimensions in the argument at `place`."""

    @_rule(names)
    def rule(step: Step, dim: int) -> Step | None:
        dims = _argument(step, place, "dim", "axis", default=default)
        alike = all(value.per_edge and value.shape == step.args[0].shape for value in step.inputs)
        return step if alike and _after_the_rows(dims, len(step.args[0].shape), dim) else None


_along("sum mean amax amin max min prod logsumexp softmax log_softmax cumsum unbind narrow glu", 1)
_along("norm vector_norm normalize chunk split cross cosine_similarity", 2)


@_rule("layer_norm rms_norm")
def _norm(step: Step, dim: int) -> Step | None:
    first = len(step.args[0].shape) - len(_argument(step, 1, "normalized_shape"))
    return step if _only_first_has_rows(step) and first > dim else None


@_rule("batch_norm prelu")
def _per_channel(step: Step, dim: int) -> Step | None:
    """A BatchNorm in training has been refused before."""
    fixed = step.function is not torch.batch_norm
    return step if fixed and _only_first_has_rows(step) and dim == 0 else None


@_rule("embedding")
def _embedding(step: Step, dim: int) -> Step | None:
    plainly = not any(step.kwargs.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))
    return step if step.function is F.embedding and plainly and _only_first_has_rows(step) else None


@_rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(step: Step, dim: int) -> Step | None:
    x, y = step.args[0], step.results[0]
    if not x.per_edge or x.dtype != y.dtype or x.shape[: dim + 1] != y.shape[: dim + 1]:
        return None
    return step._replace(function=reshaped, args=(x, dim, y.shape[dim + 1 :]), kwargs={})


def reshaped(x: Tensor, dim: int, row: Sequence[int]) -> Tensor:
    return x.reshape(*x.shape[: dim + 1], *row)


@_rule("transpose")
def _transpose(step: Step, dim: int) -> Step | None:
    fits = len(step.args) == 3 and _after_the_rows(step.args[1:], len(step.args[0].shape), dim)
    return step if fits else None


@_rule("__getitem__")
def _indexing(step: Step, dim: int) -> Step | None:
    x, index = step.args
    if isinstance(index, Value):  # a table, looked up for each edge
        return step if not x.per_edge and index.dtype in (torch.int64, torch.int32) else None
    parts = list(index) if isinstance(index, tuple) else [index]
    if len(step.inputs) > 1 or not all(
        part is None or part is ... or type(part) in (int, slice) for part in parts
    ):
        return None
    if ... in parts:
        named, at = sum(part is not None for part in parts) - 1, parts.index(...)
        parts[at : at + 1] = [slice(None)] * (len(x.shape) - named)
    return step if all(part == slice(None) for part in parts[: dim + 1]) else None
