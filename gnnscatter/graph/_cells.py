"""The `cell` and `pbc` of `from_points`, checked and in one form. Nothing communicates."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._checks import check_range, check_tensor


def periodic_cells(cell: Any, pbc: Any, batch: Tensor | None, dims: int) -> NDArray | None:
    """`[1 or samples, D, D]`, with zeros for a direction that is not periodic. None if none is."""
    periodic = _array("pbc", cell is not None if pbc is None else pbc)
    if not np.isin(periodic, (0, 1)).all():
        raise ValueError(f"pbc must hold only True and False, but is {pbc}; lengths go in cell")
    if cell is None and periodic.any():
        raise ValueError(f"pbc={pbc} needs a cell, but cell is None; pass the lattice vectors")
    cells = np.zeros((dims, dims)) if cell is None else _array("cell", cell)
    if cells.ndim > 3 or cells.shape[-2:] != (dims, dims):
        raise ValueError(
            f"cell must have the shape [{dims}, {dims}], a lattice vector in each row, or "
            f"[samples, {dims}, {dims}], but has {list(cells.shape)}; for a box, pass "
            "torch.diag(lengths)"
        )
    samples = {*cells.shape[:-2], *periodic.shape[:-1]}
    if periodic.ndim > 2 or periodic.shape[-1:] not in ((), (dims,)) or len(samples) > 1:
        raise ValueError(
            f"pbc must be one boolean, {dims} of them, or {dims} for each sample, but has the "
            f"shape {list(periodic.shape)} beside a cell of {list(cells.shape)}; give one for each "
            "direction"
        )
    for count in samples:
        if batch is not None:
            check_range("batch", batch, 0, count, "give each sample its cell and its pbc")
        elif count != 1:
            raise ValueError(
                f"a cell or pbc for each of {count} samples needs batch, but that is None; pass "
                "each point's sample"
            )
    cells, kept = (
        a.reshape(-1, dims, dims) for a in np.broadcast_arrays(cells, periodic[..., None])
    )
    for sample in np.flatnonzero(~np.isfinite(cells).all((1, 2)) | _is_flat(cells, kept)):
        raise ValueError(
            "cell must hold finite, independent vectors for the periodic directions, but "
            f"{f'that of sample {sample} ' * (len(cells) > 1)}is {cells[sample].tolist()}; name a "
            "direction that is not periodic in pbc, as in pbc=(True, True, False)"
        )
    return np.where(kept, cells, 0.0) if kept.any() else None


def _is_flat(cells: NDArray, kept: NDArray) -> NDArray:
    return np.linalg.matrix_rank(np.nan_to_num(cells) * kept) < kept[:, :, 0].sum(1)


def _array(name: str, value: Any) -> NDArray:
    if isinstance(value, Tensor):
        return check_tensor(name, value).detach().cpu().double().numpy()
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be a tensor, an array or nested lists of numbers, but is {value!r}; "
            "join the samples' tensors with torch.stack"
        ) from None
