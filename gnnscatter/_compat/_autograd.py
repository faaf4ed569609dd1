"""Autograd's engine and its nodes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

_C: Any = torch._C


#: Unlike `torch.autograd.Function`, it can be an operator's autograd kernel under `torch.func`.
SingleLevelFunction = _SingleLevelFunction
allow_single_level_function = enable_single_level_autograd_function
is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


def in_forward_mode() -> bool:
    """Whether any tensor may carry a tangent of `torch.autograd.forward_ad`."""
    return forward_ad._current_level >= 0


def current_backward() -> int:
    """A number for the backward pass that this thread is in, or -1."""
    return _C._current_graph_task_id()


#: The number that autograd will give to the next node that this thread makes.
next_autograd_node: Callable[[], int] = _C._autograd._get_sequence_nr


def was_made_since(tensor: Tensor, first: float) -> bool:
    """Whether its node has a number that this thread has given out, from `first` on.

    Each thread counts for itself, and a GPU's backward has a thread of its own.
    """
    node = tensor.grad_fn
    return node is not None and first <= node._sequence_nr() < next_autograd_node()


def wanted_gradients(ctx: Any) -> list[bool]:
    """In a backward: for each tensor among the inputs, whether this pass needs its gradient.

    `needs_input_grad` also names the weights when `autograd.grad` asks for positions alone.
    """
    return [
        node is not None and (hasattr(node, "variable") or _C._will_engine_execute_node(node))
        for node, _ in ctx.next_functions
    ]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_this_backward_node(callback: Callable[[], None]) -> None:
    """Call it once, when the node that autograd is running returns, if there is one."""

    def hook(*_: Any) -> None:
        handle.remove()
        callback()

    if (node := _C._current_autograd_node()) is not None:
        handle = node.register_hook(hook)


#: The node that autograd is running on this thread, or None.
running_node: Callable[[], Any] = _C._current_autograd_node


def is_a_checkpoint(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is CheckpointFunction


def in_a_functions_forward() -> bool:
    """That is the one place outside inference mode where torch turns forward mode off."""
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def in_a_functions_backward() -> bool:
    """Whether autograd is in the backward of an autograd.Function that is no checkpoint."""
    return hasattr(node := running_node(), "_forward_cls") and not is_a_checkpoint(node)


def replaying_views(on: bool = True) -> contextlib.AbstractContextManager:
    """Within it, autograd repeats a view's own operation when the view is changed in place.

    Else such a view has no second derivative on a rank without rows.
    """
    return torch.autograd._force_original_view_tracking(on)


def saved_tensors_hook() -> Callable | None:
    """The function that packs what autograd saves now, as under an activation checkpoint."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))
