"""The compiler. Importing dynamo takes seconds, so nothing here does that for an eager program."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch._functorch.config
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils.checkpoint import CheckpointPolicy

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_ALIASING = "check_custom_op_aliasing"


def skip_frame(function: _F, callees: bool) -> _F:
    """Dynamo does not begin a graph at this function, nor with `callees` at any that it calls.

    Unlike `opaque`, it costs nothing per call, and a caller that is traced still inlines it.
    """
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def opaque(function: _F) -> _F:
    """A decorator: as `torch.compiler.disable`, but an eager program does not import dynamo."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return skip_frame(call, callees=True)  # type: ignore[return-value]


def running_eagerly() -> Any:
    """A context in which compiled functions run as plain Python. Without dynamo there are none."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext()


def let_graphs_take_subclasses(cleanup: contextlib.ExitStack) -> None:
    """Until `cleanup`. Before 2.16, a check in a graph's first run raises for any such input."""
    if torch.__version__ < "2.16":
        config = torch._functorch.config
        cleanup.callback(setattr, config, _ALIASING, getattr(config, _ALIASING))
        setattr(config, _ALIASING, False)


def needs_one_graph() -> bool:
    """In code that dynamo is tracing: whether a graph break is an error, as with `fullgraph`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def thread_count() -> int:
    """`torch.get_num_threads`, which dynamo cannot trace. It compiles again after a change."""
    return torch.get_num_threads()


for _function in needs_one_graph, thread_count:  # `torch.compiler.assume_constant_result`
    _function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def break_graph() -> None:
    torch._dynamo.graph_break()


def mark_rows_dynamic(tensor: Tensor) -> None:
    """`torch._dynamo.maybe_mark_dynamic(tensor, 0)`, without the import."""
    tensor._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    tensor._has_dynamo_dim_marking = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """If the block is being traced, the backward gets its results saved, even in `checkpoint`."""
    mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY)
    nodes = () if mode is None else mode.tracer.graph.nodes
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        if isinstance(node.meta.get("val"), Tensor):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        else:  # a tuple of results, which cannot be saved as such
            node.meta.pop("recompute", None)


def decompose_when_compiled(operator: Any, replacement: Callable, library: Any) -> None:
    """Have compiled graphs hold the operators that `replacement` calls, in place of `operator`."""

    def rule(mode: Any, _: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        with mode:
            return replacement(*args, **kwargs)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule, lib=library)


def while_tracing(function: Callable[..., None], *values: Any) -> None:
    """In code that dynamo is tracing: run `function(*values)` for real, now.

    It gets fake tensors, and the sizes of the call that is being traced. Its exception reaches the
    caller of the compiled function if it is an AssertionError; dynamo replaces any other.
    """
    from torch._dynamo.comptime import comptime

    comptime(_run_traced_call)


def _run_traced_call(context: Any) -> None:
    function, values = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "values")
    )
    function.get_function()(*_traced_value(values))


def _traced_value(variable: Any) -> Any:
    from torch._dynamo import variables

    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.SymNodeVariable):
        return variable.sym_num.node.hint
    if isinstance(variable, variables.BaseListVariable):
        return (list if variable.python_type() is list else tuple)(
            map(_traced_value, variable.items)
        )
    if isinstance(variable, variables.StringFormatVariable):
        named = {name: _traced_value(value) for name, value in variable.sym_kwargs.items()}
        return variable.format_string.format(*map(_traced_value, variable.sym_args), **named)
    return variable.as_python_constant()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, or else this one."""
    return module._modules.get("_orig_mod") or module
