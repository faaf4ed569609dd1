"""Edge lists, as SNAP, KONECT and spreadsheets write them."""

from __future__ import annotations

import dataclasses
import re
import warnings

import numpy as np
import torch

from .._data import GraphData, node_limit, with_reverses
from ._columns import Columns, Head, find_layout, read_head
from ._text import INT64, Text, joined, joined_edges

_KONECT = re.compile(r"%\s*(sym|asym|bip)(\s+(un|pos|multi|sign|weight|dyn)\w*)?")
_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,20})|%\s*(\d{1,20})\s+\d+\s+\d+")


def read_edge_list(text: Text, columns: Columns | None, relabel: bool) -> GraphData:
    head = read_head(text, columns)
    banner = _KONECT.fullmatch(next(iter(head.comments.values()), ""))
    kind = banner[1] if banner else None
    blocks, weights, largest, line = [], [], -1, 0
    if head.row:
        separator, width, used = find_layout(text, head, columns, kind is not None)
        for table in text.tables(separator, width, used):
            fix = "correct the line, or begin it with # if it is no edge"
            ends = [
                text.integers(table[column], what, 0, INT64, fix)
                for column, what in zip(used, ("the source", "the target"), strict=False)
            ]
            blocks.append(ends)
            fix = "correct the line, or name only the source and target in columns or --columns"
            weights += [text.reals(table[column], "the weight", fix) for column in used[2:]]
            if (higher := np.maximum(*ends)).max() > largest:
                largest, line = int(higher.max()), table.index[higher.argmax()]
    edges = joined_edges(blocks)
    del blocks
    _compare_count(text, head, edges.shape[1])
    weight = torch.from_numpy(joined(weights)) if weights else None
    data = GraphData(torch.from_numpy(edges), largest + 1, weight)
    if relabel:
        data = _relabelled(data, kind == "bip")
    elif largest >= (limit := node_limit(edges.shape[1])):
        raise text.error(
            f"ids are kept as node numbers, and the limit for {edges.shape[1]:,} edges is "
            f"{limit:,} nodes, but an id is {largest}; pass relabel=True or --relabel to number "
            "the nodes without gaps",
            line,
        )
    elif kind == "bip":
        sources, targets = (edges.max(axis=1, initial=-1) + 1).tolist()
        data = dataclasses.replace(data, num_nodes=(sources, targets))
    return with_reverses(data, edges[0] != edges[1]) if kind == "sym" else data


def _relabelled(data: GraphData, bipartite: bool) -> GraphData:
    if bipartite:
        (sources, src), (targets, dst) = (e.unique(return_inverse=True) for e in data.edge_index)
        edges, counts = torch.stack([src, dst]), (len(sources), len(targets))
        return GraphData(
            edges, counts, data.edge_weight, original_ids=targets, src_original_ids=sources
        )
    ids, edges = data.edge_index.unique(return_inverse=True)
    return GraphData(edges, len(ids), data.edge_weight, original_ids=ids)


def _compare_count(text: Text, head: Head, edges: int) -> None:
    """Only a warning: the count is a comment, and stays behind when people filter a file."""
    for line, comment in head.comments.items():
        if (match := _COUNT.fullmatch(comment)) and (stated := int(match[1] or match[2])) > edges:
            warnings.warn(
                f"{text.where(line)}: the comment states {stated:,} edges, but the file has "
                f"{edges:,}; it may be cut short",
                stacklevel=5,
            )
