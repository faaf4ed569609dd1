"""Edge lists: as SNAP, KONECT and spreadsheets write them, in Parquet, and as one NumPy array."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from .._data import GraphData, with_reverses
from .._database import Workspace
from .._limits import check_memory, node_limit
from ._columns import (
    COLUMNS_FIX,
    Columns,
    Head,
    find_layout,
    layout_of_names,
    read_head,
    read_head_of_names,
    used_by_name,
)
from ._fields import INT64, Fields
from ._parquet import Parquet
from ._text import Text, joined, joined_edges, open_text

_KONECT = re.compile(r"%\s*(sym|asym|bip)(\s+(un|pos|multi|sign|weight|dyn)\w*)?")
_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,20})|%\s*(\d{1,20})\s+\d+\s+\d+")
_ROWS = 1 << 19


class DoubtfulFile(ValueError):
    """A refusal that holds whether the ids are read as numbers or as text."""


class Block(NamedTuple):
    """Some consecutive edges. Their ends are int64, or a Series of text."""

    src: Any
    dst: Any
    weight: NDArray | None


class EdgeList:
    """A file, to be read in blocks, perhaps more than once. The attributes follow the reading.

    Attributes:
        kind: KONECT's "sym", "asym" or "bip", or None.
        doubtful: whether the first row, which was read as names, could be a header.
        largest, place: the largest id that is a number, and where it stands.
    """

    def __init__(
        self,
        path: Path,
        columns: Columns | None,
        space: Workspace,
        encoding: str,
        decimal: str | None,
    ) -> None:
        self.path, self._columns, self._space, self._encoding = path, columns, space, encoding
        self._decimal = decimal
        self.kind: str | None = None
        self.doubtful, self.largest, self.place = False, -1, str(path)
        self._guessed = self._bare = False  # whether the weight, and the ends, go by position only
        self._plain = self._by_kind = False

    def blocks(self, names: bool = False, least: int = 0, plain: bool = False) -> Iterator[Block]:
        """With `names` the ids are any text, and else whole numbers from `least`.

        With `plain`, an id such as 007 is no number.
        """
        self._plain = plain and not names
        readers = {".parquet": self._parquet, ".npy": self._array}
        count, first = 0, None
        for file, table, used in readers.get(self.path.suffix.lower(), self._text)(names):
            fix = "correct the line, begin it with # if it is no edge, or use relabel for names"
            for ends in (table[c] for c in used[:2] if self._plain):
                if ends.dtype.kind not in "iufb":
                    padded = ends.astype(str).str.match(r"\s*(0\d|\+)")
                    file.require(ends, ~padded, "an id must be a plain number", fix)
            src, dst = (
                file.names(table[c], what)
                if names
                else file.integers(table[c], what, least, INT64, fix)
                for c, what in zip(used, ("the source", "the target"), strict=False)
            )
            fix = "correct the line, or name only the source and target in columns or --columns"
            weight = file.reals(table[used[2]], "the weight", fix) if used[2:] else None
            if not count and self._guessed and weight is not None:
                _check_no_times(file, table[used[2]])
            if not count and self._by_kind:
                _check_ends_meet(file, src, dst)
            if not count and self._bare and not names:
                _check_no_labels(file, src, dst, weight)
                first = table.index[0], src[0], dst[0], None if weight is None else weight[0]
            if not names and (higher := np.maximum(src, dst)).max() > self.largest:
                self.largest, self.place = (
                    int(higher.max()),
                    file.where(table.index[higher.argmax()]),
                )
            count += len(table)
            yield Block(src, dst, weight)
        if (
            first
            and first[3] == count - 1 > 1
            and self.largest == max(first[1:3])
            and min(first[1:3]) > 1
        ):
            raise DoubtfulFile(
                f"{file.where(first[0])}: this row looks like a matrix's size, since {count - 1:,} "
                'entries follow; put "%%MatrixMarket matrix coordinate real general" above it, or '
                f"if it is an edge, {COLUMNS_FIX}"
            )

    def check_node_count(self, edges: int) -> None:
        if self.largest >= (limit := node_limit(edges)):
            raise ValueError(
                f"{self.place}: ids are kept as node numbers, and the limit for {edges:,} edges is "
                f"{limit:,} nodes, but an id is {self.largest}; pass relabel=True or --relabel to "
                "number the nodes without gaps"
            )

    def _text(self, names: bool) -> Iterator[tuple[Fields, pd.DataFrame, Sequence[int]]]:
        with open_text(self.path, True, self._encoding, self._decimal) as text:
            head, count = (read_head_of_names if names else read_head)(text, self._columns), 0
            banner = _KONECT.fullmatch(next(iter(head.comments.values()), ""))
            self.kind = banner[1] if banner else None
            if head.row:
                find = layout_of_names if names else find_layout
                layout = find(text, head, self._columns, self.kind is not None)
                self._guessed = layout.guessed and not (
                    banner and banner[3] not in (None, "un", "dyn")
                )
                self._by_kind = layout.by_kind
                self._bare = not (layout.named or self._columns or banner)
                self.doubtful = names and not layout.named
                used, words = layout.used, layout.used[:2] if names else ()
                numbers, ids = used[len(words) :], used[len(words) : 2]
                shape = layout.separator, layout.width
                for table in text.tables(*shape, numbers, words, ids, spelled=self._plain):
                    count += len(table)
                    yield text, table, used
            _compare_count(text, head, count, banner is not None)

    def _parquet(self, names: bool) -> Iterator[tuple[Fields, pd.DataFrame, Sequence[int]]]:
        file = Parquet(self.path, self._space)
        sample = [
            "1" if file.is_numeric(c) and "[" not in kind else "text"
            for c, kind in enumerate(file.types)
        ]
        used, self._guessed, self._by_kind = used_by_name(
            file, file.header, sample, self._columns, 1
        )
        words = used[:2] if names else ()
        for table in file.tables(used[len(words) :], words):
            yield file, table, used

    def _array(self, names: bool) -> Iterator[tuple[Fields, pd.DataFrame, Sequence[int]]]:
        file, columns = Fields(self.path), self._columns
        shape = (array := self._mapped()).shape
        by_row = len(shape) == 2 and (columns is not None or shape[0] != 2)
        unclear = shape == (2, 2) and not by_row and array[0, 1] != array[1, 0]
        fits = (
            all(isinstance(c, int) and c < shape[-1] for c in columns)
            if columns and shape
            else 2 in shape
        )
        if len(shape) != 2 or not fits or unclear or array.dtype.kind not in "iufU":
            raise ValueError(
                f"{self.path}: edges must be [2, E] or [E, 2], and not both, but this is "
                f"{array.dtype} of {list(shape)}; if each row is an edge, {COLUMNS_FIX}"
            )
        used: Any = columns or (0, 1)
        for start in range(0, shape[not by_row], _ROWS):
            rows = (self._mapped() if by_row else self._mapped().T)[start : start + _ROWS]
            native = {c: rows[:, c].astype(rows.dtype.newbyteorder("=")) for c in used}
            yield file, pd.DataFrame(native, range(start + 1, start + 1 + len(rows))), used

    def _mapped(self) -> NDArray:
        """Anew for each block, so that the pages that were read are given back."""
        try:
            return np.load(self.path, "r", allow_pickle=False)
        except Exception as error:  # NumPy parses the header as Python
            raise ValueError(f"{self.path}: this is no intact array of numbers ({error})") from None


def read_edge_list(edges: EdgeList) -> GraphData:
    """With the file's ids as the node numbers."""
    ends, weights, count = [], [], 0
    for src, dst, weight in edges.blocks():
        ends.append((src, dst))
        weights += [] if weight is None else [weight]
        count += len(src)
        check_memory(str(edges.path), "the rows up to here", 24 * count)  # for joining them
    edges.check_node_count(count)
    index = joined_edges(ends)
    data = GraphData(
        torch.from_numpy(index),
        edges.largest + 1,
        torch.from_numpy(joined(weights)) if weights else None,
    )
    if edges.kind == "bip":
        sources, targets = (index.max(axis=1, initial=-1) + 1).tolist()
        return dataclasses.replace(data, num_nodes=(sources, targets))
    return with_reverses(data, index[0] != index[1]) if edges.kind == "sym" else data


def _check_no_times(file: Fields, fields: pd.Series) -> None:
    """For a column that nothing names a weight."""
    values = pd.to_numeric(fields, errors="coerce").to_numpy(np.float64)
    whole, middle = (values == np.floor(values)).all(), np.median(values)
    days = (values // 10_000 >= 1900) & (values // 10_000 <= 2100) & (values % 10_000 <= 1231)
    fix = f"if it is a time, leave it out, and else name it: {COLUMNS_FIX}"
    years = values.min() >= 1900 and values.max() <= 2100
    if middle >= 1e8 or (whole and (days.all() or years)):
        cause = f"a number such as {fields.iloc[0]} is more likely a time than a weight"
        raise file.error(f"{cause}; {fix}", fields.index[0])


def _check_ends_meet(file: Fields, src: Any, dst: Any) -> None:
    """Columns of one kind of value, as in "country,payer,amount", need not both hold nodes."""
    if not pd.Series(src).isin(dst).any():
        raise DoubtfulFile(
            f"{file.where()}: it is ambiguous which columns make an edge, since nothing names them "
            f"and the first two have no node in common; {COLUMNS_FIX}"
        )


def _check_no_labels(file: Fields, src: NDArray, dst: NDArray, weight: Any) -> None:
    """A tree that is given by each node's parent may look the same, and then needs `columns`."""
    in_turn = weight is None and len(src) >= 32 and (np.diff(src) == 1).all()
    if in_turn and 1 < len(np.unique(dst)) <= len(src) // 8 and dst.max() < len(src) // 8:
        raise DoubtfulFile(
            f"{file.where()}: each node has one row and a small number, as in a table of labels; "
            f"if these are edges, {COLUMNS_FIX}"
        )


def _compare_count(text: Text, head: Head, edges: int, konect: bool) -> None:
    for line, comment in head.comments.items():
        match = _COUNT.fullmatch(comment)
        if match and (match[1] or konect) and (stated := int(match[1] or match[2])) > edges:
            raise DoubtfulFile(
                f"{text.where(line)}: the comment states {stated:,} edges, but the file has "
                f"{edges:,}; copy it again if it is cut short, and else correct the comment"
            )
