"""Matrix Market files. The entry in row i and column j is the edge i - 1 -> j - 1."""

from __future__ import annotations

import re

import numpy as np
import torch
from numpy.typing import NDArray

from .._data import GraphData, lacks_reverse, with_reverses
from .._limits import check_memory, check_size
from ._fields import clipped, float_dtype
from ._text import BLANKS, Text, joined, joined_edges, read_counts

BANNER = re.compile(r"\s*%%?\s*MatrixMarket\s+(?=matrix|vector)", re.IGNORECASE)
_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("pattern", "real", "double", "integer", "unsigned-integer"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


# scipy.io.mmread stops at the first character that it doesn't expect, so it reads the value "1,5"
# as 1 and the entry "1 2.5" as row 1, column 2, value 0.5. The entries go through pandas instead.
def read_matrix_market(text: Text) -> GraphData:
    layout, field, symmetry = _read_banner(text)
    dense, mirrored, skew = layout == "array", symmetry != "general", symmetry == "skew-symmetric"
    names = ("rows", "columns") if dense else ("rows", "columns", "entries")
    rows, columns, *stated = read_counts(text, names, len(names))
    if mirrored and rows != columns:
        raise text.error(f"a {symmetry} matrix must be square, but this is {rows} x {columns}")
    entries = rows * (rows + (-1 if skew else 1)) // 2 if mirrored else rows * columns
    entries, size_line = stated[0] if stated else entries, text.number
    check_size(text.where(), max(rows, columns), entries * (1 + mirrored))

    check_memory(text.where(), f"reading {entries:,} entries", 48 * entries)

    width = 1 if dense else 2 if field == "pattern" else 3
    blocks, values, lines, found = [], [], [], 0
    for table in text.tables(BLANKS, width, range(width)):
        if found + len(table) > entries:
            cause = f"line {size_line} declares {entries:,} entries, but there are more"
            raise text.error(f"{cause}; correct the count", table.index[entries - found])
        found += len(table)
        lines.append(table.index)
        if not dense:
            fix = f"count from 1, and check the size on line {size_line}"
            row = text.integers(table[0], "the row", 1, rows, fix)
            blocks.append([row - 1, text.integers(table[1], "the column", 1, columns, fix) - 1])
        if width != 2:
            values.append(text.reals(table[width - 1], "the value"))
    if found < entries:
        raise text.error(
            f"line {size_line} declares {entries:,} entries, but the file ends after {found:,}; "
            "copy it again, or correct the count"
        )

    edges, weight = joined_edges(blocks), joined(values, float_dtype())
    if dense:
        edges = _places(rows, columns, mirrored, skew).compress(weight != 0, axis=1)
        weight = weight[weight != 0]
    num_nodes = rows if rows == columns else (rows, columns)
    weights = None if width == 2 else torch.from_numpy(weight)
    data = GraphData(torch.from_numpy(edges), num_nodes, weights)
    if not mirrored:
        return data
    above, below = edges[0] < edges[1], edges[0] > edges[1]
    if above.any() and below.any() and (twice := above & ~lacks_reverse(edges, rows)).any():
        i, j = edges[:, twice.argmax()] + 1
        raise text.error(
            f"a {symmetry} file must list one of two mirrored entries, but has both {i} {j} and "
            f'{j} {i}; write "general" on line 1, or keep one triangle',
            np.concatenate(lines)[twice.argmax()],
        )
    return with_reverses(data, above | below, -1 if skew else 1)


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


def _places(rows: int, columns: int, mirrored: bool, skew: bool) -> NDArray[np.int64]:
    """The array format goes down each column, from the diagonal if it is mirrored."""
    places = np.triu_indices(rows, int(skew)) if mirrored else np.indices((columns, rows))
    return np.stack([places[1].ravel(), places[0].ravel()]).astype(np.int64)
