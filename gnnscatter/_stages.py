"""The two forms that one direction of a distributed linear map takes."""

from typing import NamedTuple

from torch import Tensor

from .kernels import Csr
from .transport._interface import Route


class Sparse(NamedTuple):
    csr: Csr
    weight: Tensor | None = None


class Copy(NamedTuple):
    """A stage that copies rows: the outbox is `x[served]`, and `y = cat([x, inbox])[slots]`."""

    route: Route
    served: Tensor
    slots: Tensor


class Sum(NamedTuple):
    """A stage that reduces rows: the outbox is `send @ x`, and `y = own @ x + remote @ inbox`."""

    route: Route
    send: Sparse
    own: Sparse
    remote: Sparse
