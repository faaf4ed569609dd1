"""The options of a node table."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class NodeColumns:
    """The columns of a node table that have other names than the usual. Not collective.

    Attributes:
        id, label, split: default: the column of that name, in any case, if there is one.
        features: default: all other columns that hold numbers.
        owner: each node's part, from 0, for `partition_file`.
    """

    id: str | None = None
    label: str | None = None
    split: str | None = None
    features: Sequence[str] | None = None
    owner: str | None = None
