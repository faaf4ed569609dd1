"""Code that the user has declared row-wise. It runs on this rank's rows, unseen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat import tree_leaves, tree_map_only
from .._control import header
from .._job import current_job
from ._layout import OP
from ._tensor import RowShardedTensor, outside_the_model, refuse, rows_of, split_all, splits_in


def on_local_rows(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Collective. Each tensor in the result has the rows of the first split argument."""
    if not (found := splits_in(args, kwargs)):
        with outside_the_model():
            return function(*args, **kwargs)
    rows, axis = found[0].rows, found[0].axis

    def local(x: Tensor) -> Tensor:
        if isinstance(x, RowShardedTensor):
            return rows_of(x, rows, x.axis)
        if x.shape[axis : axis + 1] == (rows.total,) and not (x.is_leaf and x.requires_grad):
            refuse(f"a whole argument of {name} that may or may not have a row for each row")
        return x

    with outside_the_model():
        args, kwargs = tree_map_only(Tensor, local, (args, kwargs))
        group = current_job().graph
        results = function(*args, **kwargs)
        with group.checking():
            for y in tree_leaves(results):
                if isinstance(y, Tensor) and y.shape[axis : axis + 1] != (len(rows.ids),):
                    raise ValueError(
                        f"{name} is declared row_wise, so each result must have this rank's "
                        f"{len(rows.ids)} rows in dimension {axis}, but one has the shape "
                        f"{list(y.shape)}; declare only the part of it that treats each row alone"
                    )
        group.check_collective(header(OP, step=f"leaving {name}"))
        return split_all(results, rows, axis)
