"""What torch does for CUDA tensors and has no CPU code for, written with what it has."""

import functools
from typing import Any

import torch
from torch import Tensor

_kernels: list[torch.library.Library] = []


def _softmax(op: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = x.float() if half_to_float else x
    return op.out(x, dim, False, out=x.new_empty(x.shape))


def _softmax_backward(op: Any, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out = {op.out._schema.arguments[-1].name: grad.new_empty(grad.shape)}
    return op.out(grad, y, dim, grad.dtype, **out).to(dtype)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _gru_cell(
    ins: Tensor, hids: Tensor, h: Tensor, b_in: Tensor | None = None, b_hid: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    a, b = _biased(ins, b_in).chunk(3, 1), _biased(hids, b_hid).chunk(3, 1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return new + (a[1] + b[1]).sigmoid() * (h - new), h.new_empty(0)


def _lstm_cell(
    ins: Tensor, hids: Tensor, c: Tensor, b_in: Tensor | None = None, b_hid: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    enter, forget, new, leave = (_biased(ins, b_in) + _biased(hids, b_hid)).chunk(4, 1)
    c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * c.tanh(), c, c.new_empty(0)


def _new_storage(cls: type, *args: Any, **options: Any) -> torch.UntypedStorage:
    """Loading a pickled tensor makes one."""
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options)
    return torch.empty(args or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()


def install() -> None:
    _kernels.append(kernels := torch.library.Library("aten", "IMPL"))
    for forward in ("_softmax", "_log_softmax"):
        for name, kernel in ((forward, _softmax), (f"{forward}_backward_data", _softmax_backward)):
            kernels.impl(name, functools.partial(kernel, getattr(torch.ops.aten, name)), "CUDA")
    for key in ("CUDA", "AutogradCUDA"):  # so autograd sees the parts, and needs no fused backward
        kernels.impl("_thnn_fused_gru_cell", _gru_cell, key)
        kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
