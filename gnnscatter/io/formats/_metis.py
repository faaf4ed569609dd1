"""METIS graph files: a line of neighbours per node, numbered from 1."""

from __future__ import annotations

from itertools import chain

import numpy as np
import pandas as pd

from .._data import Stored
from .._database import Workspace
from .._edges import append_edges, first_flagged, lone_edges, without_edges
from .._limits import check_memory, check_size
from ._fields import float_dtype
from ._text import COMMENTS, Text, joined, read_counts, uncommented

_FORMATS = (0, 1, 10, 11, 100, 101, 110, 111)
_MOST_SURPLUS = 1 << 20  # up to here, reading on gives the better error


def read_metis(text: Text, space: Workspace | None) -> Stored:
    """Into the workspace, or else into memory."""
    nodes, pairs, *options = read_counts(text, ("nodes", "edges", "fmt", "ncon"), 2)
    fmt, constraints, size_line = *[*options, 0, 0][:2], text.number
    check_size(text.where(), nodes, 2 * pairs)
    if space is None:
        check_memory(text.where(), f"reading {pairs:,} edges", 112 * pairs)
    if fmt not in _FORMATS or constraints >= 2**31:
        raise text.error(
            f"fmt must be up to three digits 0 or 1, and ncon a count of node weights, but they "
            f"are {fmt} and {constraints}; correct them, or end the name of an edge list in .txt"
        )
    # A line begins with the node's size and weights, which a graph has no place for.
    skipped, step = fmt // 100 + fmt // 10 % 10 * max(constraints, 1), 1 + fmt % 10
    graph = without_edges(nodes, float_dtype() if step == 2 else None, space)
    node_lines, found, count, loops = [], 0, 0, 0
    for first, block in text.blocks():
        rows = {
            number: (uncommented(line) if "%" in line or "#" in line else line).split()
            for number, line in enumerate(block.split("\n")[:-1], first)
            if not line.lstrip().startswith(COMMENTS)
        }
        lines, lengths = np.fromiter(rows, np.int64), np.fromiter(map(len, rows.values()), np.int64)
        room = nodes - found
        if lengths[room:].any():
            raise text.error(
                f"line {size_line} declares {nodes:,} nodes, but there are more lines; correct the "
                "count, and note that an empty line is a node without neighbours",
                lines[room:][np.flatnonzero(lengths[room:])[0]],
            )
        lines, lengths = lines[:room], lengths[:room]
        if (wrong := (lengths < skipped) | ((lengths - skipped) % step != 0)).any():
            raise text.error(
                f"with fmt {fmt:03}, a line must have {skipped} numbers for the node and {step} "
                f"for each neighbour, but has {lengths[wrong.argmax()]}; correct it or fmt",
                lines[wrong.argmax()],
            )
        listed = list(chain.from_iterable(row[skipped:] for row in rows.values()))
        fields = pd.Series(listed, lines.repeat(lengths - skipped), object)
        fix = f"count from 1, and check the size on line {size_line}"
        targets = text.integers(fields.iloc[::step], "a neighbour", 1, nodes, fix) - 1
        sources = np.arange(found, found + len(lines)).repeat((lengths - skipped) // step)
        weight = text.reals(fields.iloc[1::2], "an edge's weight") if step == 2 else None
        append_edges(graph, sources, targets, weight)
        loops += int((sources == targets).sum())
        node_lines.append(lines)
        found += len(lines)
        if (count := count + len(targets)) > 2 * pairs + _MOST_SURPLUS:
            raise text.error(
                f"{pairs:,} edges are declared, but the file lists far more", size_line
            )

    complete = 2 * pairs in (count, count + loops)
    # Editors drop the last line's end, and with it the empty line of a last, isolated node.
    if found < nodes - complete:
        raise text.error(
            f"line {size_line} declares {nodes:,} nodes, but the file ends after {found:,}; copy "
            "it again, and keep an empty line for each node without neighbours"
        )
    if (lone := first_flagged(lone_edges(graph, space))) is not None:
        u, v = (graph.arrays[end][lone : lone + 1][0] for end in ("src", "dst"))
        raise text.error(
            f"an edge must be listed at both ends, but node {u + 1} lists {v + 1} and not the "
            "reverse; add it, or write a directed graph as an edge list",
            joined(node_lines)[u],
        )
    if not complete:
        raise text.error(
            f"{pairs:,} edges are declared, which makes {2 * pairs:,} neighbours, but the file "
            f"lists {count:,}; count each edge once, and check fmt",
            size_line,
        )
    return graph
