"""The options of a node table."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class NodeColumns:
    """How to read a node table whose columns or labels are not the usual. Not collective.

    Attributes:
        id, label, split: default: the column of that name, in any case, if there is one. As the
            id, "" is a first column without a name. As the split, "" reads none.
        features: default: all other columns that hold numbers, and do not just number the rows.
        owner: each node's part, from 0, for `partition_file`.
        unlabelled: the labels that mean "no label", besides an empty cell. Default: NA, N/A, #N/A,
            NaN and NULL, in any case.
        classes: all classes, exactly as they are written, in the order of their numbers in `y`.
            With an empty list, no label is read.
    """

    id: str | None = None
    label: str | None = None
    split: str | None = None
    features: Sequence[str] | None = None
    owner: str | None = None
    unlabelled: Sequence[str] | None = None
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in "features", "unlabelled", "classes":
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} must be a list, but is {value!r}; write [{value!r}]")
