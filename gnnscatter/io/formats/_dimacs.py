"""DIMACS shortest-path files: `p sp NODES ARCS`, then `a FROM TO LENGTH`."""

from __future__ import annotations

import re

from .._data import Stored
from .._database import Workspace
from .._edges import append_edges, without_edges
from .._limits import check_size
from ._fields import clipped, float_dtype
from ._text import BLANKS, Text

_PROBLEM = re.compile(r"p\s+sp\s+(\d{1,20})\s+(\d{1,20})")


def read_dimacs(text: Text, space: Workspace | None) -> Stored:
    """Into the workspace, or else into memory."""
    text.skipped = re.compile(r"(?m)^[ \t]*c\b.*")
    line = next((line.strip() for line in text.lines() if line.strip()), "")
    if not (match := _PROBLEM.fullmatch(line)):
        raise text.error(
            f'a DIMACS file must begin like "p sp NODES ARCS", but begins with {clipped(line)}; '
            "end the name of an edge list in .txt"
        )
    nodes, arcs, size_line = int(match[1]), int(match[2]), text.number
    check_size(text.where(), nodes, arcs)
    graph, found = without_edges(nodes, float_dtype(), space), 0
    for table in text.tables(BLANKS, 4, (1, 2, 3)):
        text.require(table[0], table[0] == "a", 'an arc must begin with "a"', "correct the line")
        if (found := found + len(table)) > arcs:
            break
        fix = f"count from 1, and check the size on line {size_line}"
        src, dst = (text.integers(table[c], "a node", 1, nodes, fix) - 1 for c in (1, 2))
        append_edges(graph, src, dst, text.reals(table[3], "the length"))
    if found != arcs:
        raise text.error(
            f"line {size_line} declares {arcs:,} arcs, but there are {found:,} up to here; copy "
            "the file again, or correct the count"
        )
    return graph
