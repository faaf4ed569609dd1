"""TorchScript, run one step at a time as Python, so that each step meets its rule.

TorchScript's own interpreter would take this rank's rows for the whole tensor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import (
    functions_named,
    operator_for,
    script_attribute,
    script_dtype,
    tree_leaves,
    with_torch_function,
)
from .._level import in_model_code
from ..tensor import Count, DistTensor, raise_unsupported, splits_in
from ._generated import Generated, Watch, as_one_step
from ._table import DIRECT, rule_for

# Steps on sizes and containers. Python's own keep a size's knowledge of how it is split.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::device": lambda x: x.device,
    "prim::dtype": lambda x: script_dtype(x.dtype),
    "prim::requires_grad": lambda x: x.requires_grad,
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "aten::len": lambda x: x.size(0) if isinstance(x, Tensor) else len(x),
    "aten::list": list,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::Bool": bool,
    "aten::Float": float,
    "aten::Int": lambda x: x if isinstance(x, Count) else int(x),
    "aten::index": lambda x, key: x[_key(key)],
    "aten::index_put_": lambda x, key, values, add=False: _assign(x, key, values, add),
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "aten::add": operator.add,
    "aten::slice": lambda items, *span: items[slice(*span)],
}


def call_script(script: Any, its_own_call: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """In place of TorchScript's call, while a parallelized model runs."""
    given = tree_leaves((args, kwargs)) if in_model_code() else ()
    if any(isinstance(leaf, Count | DistTensor) for leaf in given):
        return interpret(script, args, kwargs)
    return its_own_call(script, *args, **kwargs)


def interpret(script: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Collective. The result of a scripted or traced function or method."""
    given = [script.owner, *args] if hasattr(script, "owner") else list(args)
    for parameter in script.schema.arguments[len(given) :]:
        if parameter.name not in kwargs and not parameter.has_default_value():
            raise TypeError(f"{script.name} needs the argument {parameter.name}")
        given.append(kwargs.get(parameter.name, parameter.default_value))
    owner = given[:1] if hasattr(script, "owner") else []

    def in_a_rule(args: Sequence, watch: Watch | None) -> Any:
        from ._dispatch import RowShardingMode  # which is built on this module

        with with_torch_function(), RowShardingMode():
            return whole_graph([*owner, *args], watch)

    def whole_graph(args: list, watch: Watch | None) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # also if it raises under no_grad
            return _run(script.inlined_graph, args, {}, watch)[0]

    code = Generated(script.graph, getattr(script, "owner", None), script, in_a_rule)
    found = as_one_step(code, given[len(owner) :])
    return whole_graph(given, None) if found is None else found


def _run(block: Any, given: list, values: dict[int, Any], watch: Watch | None) -> list:
    values.update(zip((each.unique() for each in block.inputs()), given, strict=True))
    for node in block.nodes():
        args = [values[each.unique()] for each in node.inputs()]
        step = functools.partial(_step, node, args, values, watch)
        results = step() if watch is None else _watched(watch, node, args, step)
        values.update(zip((each.unique() for each in node.outputs()), results, strict=True))
    return [values[each.unique()] for each in block.outputs()]


def _watched(watch: Watch, node: Any, args: list, step: Callable[[], Any]) -> Any:
    space, _, name = node.kind().partition("::")
    if space not in ("aten", "prim"):
        raise NotImplementedError(f"{node.kind()} may do anything")
    written = []
    if node.schema() != "(no schema)" and name != "append":
        pairs = zip(operator_for(node)[1].arguments, args, strict=False)
        written = [
            x for parameter, x in pairs if parameter.alias_info and parameter.alias_info.is_write
        ]
    results = watch.step(name, args, written, step)
    if name == "GetAttr" and node.output().type().kind() != "ClassType":
        path: list[str] = []
        while node.kind() == "prim::GetAttr":
            path, node = [node.s("name"), *path], node.input().node()
        watch.attribute(path, results[0])
    return results


def _step(node: Any, args: list, values: dict[int, Any], watch: Watch | None) -> Any:
    """A value for each of the node's outputs."""
    match kind := node.kind():
        case "prim::Constant":
            output = node.output()
            return [None if output.type().kind() == "FunctionType" else output.toIValue()]
        case "prim::GetAttr":
            return [script_attribute(args[0], node.s("name"))]
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return args[0]
        case "prim::If":
            return _run(list(node.blocks())[0 if args[0] else 1], [], values, watch)
        case "prim::Loop":
            (body,), (turns, going, *carried) = node.blocks(), args
            for turn in range(turns):
                if not going:
                    break
                going, *carried = _run(body, [turn, *carried], values, watch)
            return carried
        case "prim::RaiseException":
            raise torch.jit.Error(args[0])
        case "prim::CreateObject" if str(node.output().type()).endswith("grad_mode.no_grad"):
            return [torch.no_grad()]
        case "prim::SetAttr" if isinstance(args[0], torch.no_grad):
            return []
        case "prim::Enter":
            return [args[0].__enter__()]
        case "prim::Exit":
            return [args[0].__exit__(None, None, None)]
        case "aten::warn":
            return []
        case "prim::NumToTensor":  # how a traced graph holds a size
            return [args[0] if isinstance(args[0], Count) else torch.tensor(args[0])]
    if kind in _ON_LISTS and isinstance(args[0], list):
        return [_ON_LISTS[kind](*args)]
    if kind in _IN_PYTHON:
        return [_IN_PYTHON[kind](*args)]
    if node.schema() == "(no schema)":
        raise_unsupported(f"{kind} in TorchScript")
    results = _operate(*operator_for(node), args)
    return [results] if node.outputsSize() == 1 else results or ()


def _operate(overload: Any, schema: Any, args: list) -> Any:
    """The rules are written for torch's Python functions, so call the one of this name."""
    named, leaves = [], tree_leaves(args)
    for parameter, value in zip(schema.arguments, args, strict=False):
        if "ScalarType" in str(parameter.real_type) and isinstance(value, int):
            value = script_dtype(value)
        named.append((parameter, value))
    space, _, name = schema.name.partition("::")
    makes_tensor = any("Tensor" in str(result.type) for result in schema.returns)
    if not splits_in(leaves) and not (makes_tensor and any(isinstance(x, Count) for x in leaves)):
        name = ""
    if name == "slice":
        x, dim, start, end, step = args
        return x[(*[slice(None)] * (dim % x.dim()), slice(start, end, step))]
    if name == "einsum":  # its last argument only speeds it up
        return torch.einsum(args[0], *args[1])
    if name == "broadcast_tensors":
        return list(torch.broadcast_tensors(*args[0]))
    if name == "batch_norm":
        return torch.nn.functional.batch_norm(args[0], *args[3:5], *args[1:3], *args[5:8])
    if name == "tensordot":
        return torch.tensordot(args[0], args[1], args[2:4])
    known = [
        f
        for f in functions_named(name)
        if space == "aten" and name and (rule_for(f) or f in DIRECT)
    ]
    positional = [value for parameter, value in named if not parameter.kwarg_only]
    options = {p.name: value for p, value in named if p.kwarg_only and value != p.default_value}
    if not known:
        return overload(*positional, *args[len(named) :], **options)
    while positional and _is_default(named[len(positional) - 1][0], positional[-1]):
        positional.pop()
    if name == "embedding":
        return torch.nn.functional.embedding(
            args[1],
            args[0],
            padding_idx=args[2] if args[2] >= 0 else None,
            scale_grad_by_freq=args[3],
        )
    if name == "layer_norm":
        positional = positional[:5]
    results = known[0](*positional, **options)
    return (
        list(results)
        if schema.returns and str(schema.returns[0].type).startswith("List")
        else results
    )


def _is_default(parameter: Any, value: Any) -> bool:
    plain = value is None or isinstance(value, int | float | str)
    return plain and parameter.has_default_value() and parameter.default_value == value


def _key(entries: list) -> tuple:
    return tuple(slice(None) if entry is None else entry for entry in entries)


def _assign(x: Tensor, key: list, values: Tensor, add: bool) -> Tensor:
    if add:
        return x.index_put_(_key(key), values, True)
    x[_key(key)] = values
    return x
