"""Matrix Market files. The entry in row i and column j is the edge i - 1 -> j - 1."""

from __future__ import annotations

import re

import numpy as np
from numpy.typing import NDArray

from .._data import Stored
from .._database import Workspace
from .._disk import Array, spans
from .._edges import (
    append_edges,
    append_reverses,
    first_flagged,
    lone_edges,
    new_column,
    no_loops,
    without_edges,
)
from .._limits import check_memory, check_size
from ._fields import clipped, float_dtype
from ._text import BLANKS, Text, read_counts

BANNER = re.compile(r"\s*%%?\s*MatrixMarket\s+(?=matrix|vector)", re.IGNORECASE)
_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("pattern", "real", "double", "integer", "unsigned-integer"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


# scipy.io.mmread stops at the first character that it doesn't expect, so it reads the value "1,5"
# as 1 and the entry "1 2.5" as row 1, column 2, value 0.5. The entries go through pandas instead.
def read_matrix_market(text: Text, space: Workspace | None) -> Stored:
    """Into the workspace, or else into memory."""
    layout, field, symmetry = _read_banner(text)
    dense, mirrored, skew = layout == "array", symmetry != "general", symmetry == "skew-symmetric"
    names = ("rows", "columns") if dense else ("rows", "columns", "entries")
    rows, columns, *stated = read_counts(text, names, len(names))
    if mirrored and rows != columns:
        raise text.error(f"a {symmetry} matrix must be square, but this is {rows} x {columns}")
    entries = rows * (rows + (-1 if skew else 1)) // 2 if mirrored else rows * columns
    entries, size_line = stated[0] if stated else entries, text.number
    check_size(text.where(), max(rows, columns), entries * (1 + mirrored))
    if space is None:
        check_memory(text.where(), f"reading {entries:,} entries", 48 * entries)

    width = 1 if dense else 2 if field == "pattern" else 3
    num_nodes = rows if rows == columns else (rows, columns)
    graph = without_edges(num_nodes, None if width == 2 else float_dtype(), space)
    lines, found = new_column(space, np.int64), 0
    for table in text.tables(BLANKS, width, range(width)):
        if found + len(table) > entries:
            cause = f"line {size_line} declares {entries:,} entries, but there are more"
            raise text.error(f"{cause}; correct the count", table.index[entries - found])
        if dense:
            weight = text.reals(table[0], "the value")
            places = np.flatnonzero(weight)
            append_edges(graph, *_entries_at(found + places, rows, symmetry), weight[places])
        else:
            fix = f"count from 1, and check the size on line {size_line}"
            row = text.integers(table[0], "the row", 1, rows, fix)
            column = text.integers(table[1], "the column", 1, columns, fix)
            values = text.reals(table[2], "the value") if width == 3 else None
            append_edges(graph, row - 1, column - 1, values)
            if mirrored:
                lines.append(table.index.to_numpy())
        found += len(table)
    if found < entries:
        raise text.error(
            f"line {size_line} declares {entries:,} entries, but the file ends after {found:,}; "
            "copy it again, or correct the count"
        )
    if mirrored:
        if (twice := _listed_twice(graph, space)) is not None:
            i, j, line = (_entry(each, twice) for each in (*_ends(graph), lines))
            raise text.error(
                f"a {symmetry} file must list one of two mirrored entries, but has both {i + 1} "
                f'{j + 1} and {j + 1} {i + 1}; write "general" on line 1, or keep one triangle',
                line,
            )
        append_reverses(graph, no_loops(graph), -1 if skew else 1)
    return graph


def _ends(graph: Stored) -> tuple[Array, Array]:
    return graph.arrays["src"], graph.arrays["dst"]


def _entry(column: Array, place: int) -> int:
    return int(column[place : place + 1][0])


def _listed_twice(graph: Stored, space: Workspace | None) -> int | None:
    """The first entry above the diagonal whose mirror image is listed too."""
    src, dst = _ends(graph)
    for side in np.less, np.greater:
        if not any(side(src[span], dst[span]).any() for span in spans(src)):
            return None
    lone = lone_edges(graph, space)
    return first_flagged((span, (src[span] < dst[span]) & ~mask) for span, mask in lone)


def _read_banner(text: Text) -> list[str]:
    line = next((line for line in text.lines() if line.strip()), "")
    match = BANNER.match(line)
    if not match or len(words := line[match.end() :].lower().split()) != len(_WORDS):
        raise text.error(
            'a Matrix Market file must begin like "%%MatrixMarket matrix coordinate real general", '
            f'but begins with {clipped(line)}; put that line above the size, with "pattern" for '
            '"real" if there are no values'
        )
    for word, (name, choices) in zip(words, _WORDS.items(), strict=True):
        if word not in choices:
            rule = f"the {name} of a graph's matrix must be one of {', '.join(choices)}"
            raise text.error(f"{rule}, but is {clipped(word)}")
    return words[1:]


def _entries_at(places: NDArray, rows: int, symmetry: str) -> tuple[NDArray, NDArray]:
    """Rows and columns. The array format goes down each column, from the diagonal if mirrored."""
    if symmetry == "general":
        return places % max(rows, 1), places // max(rows, 1)
    ends = np.arange(rows - (symmetry == "skew-symmetric"), 0, -1).cumsum()
    columns = np.searchsorted(ends, places, "right")
    return rows - (ends[columns] - places), columns
