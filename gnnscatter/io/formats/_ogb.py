"""The folder of an Open Graph Benchmark dataset that holds one homogeneous graph."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._data import SPLITS, GraphData
from .._limits import check_size
from ._fields import INT64, float_dtype
from ._npz import from_arrays, load_arrays
from ._text import Convert, Text, read_numbers, real_numbers, whole_numbers

_COUNT = whole_numbers("the count", 0, INT64)


def read_ogb(folder: Path) -> GraphData:
    raw = folder / "raw" if (folder / "raw").is_dir() else folder
    if _find(raw, "triplet-type-list") or (raw / "edge_index_dict.npz").exists():
        raise ValueError(
            f"{raw}: a graph must have one type of edge, but this dataset is heterogeneous; read "
            "one relation's edge.csv.gz as an edge list"
        )
    arrays = _read_binary(raw) if (raw / "data.npz").exists() else _read_text(raw)
    if "y" in arrays:
        arrays["y"] = _labels(arrays["y"])
    dataset = raw.resolve().parent if raw == folder else folder
    schemes = sorted(d for d in dataset.glob("split/*") if _find(d, "train"))
    if len(schemes) > 1:
        raise ValueError(
            f"{schemes[0].parent}: it is ambiguous which of the splits "
            f"{[scheme.name for scheme in schemes]} to use; move all but one away"
        )
    for split, name in zip(SPLITS, ("train", "valid", "test"), strict=True):
        if schemes and (path := _find(schemes[0], name)):
            arrays[split] = read_numbers(path, _nodes(int(arrays["num_nodes"])), np.int64, 1)[:, 0]
    return from_arrays(str(raw), arrays)


def _read_text(raw: Path) -> dict[str, NDArray]:
    edge_file, node_list = _find(raw, "edge"), _find(raw, "num-node-list")
    if edge_file is None or node_list is None:
        raise ValueError(
            f"{raw}: a folder must be an OGB dataset, with edge.csv.gz and num-node-list.csv.gz or "
            "with data.npz, or a TU dataset, but this one is not; name a graph file"
        )
    nodes, edges = _single(node_list, read_numbers(node_list, _COUNT, np.int64, 1)), None
    if edge_list := _find(raw, "num-edge-list"):
        edges = _single(edge_list, read_numbers(edge_list, _COUNT, np.int64, 1))
        check_size(f"{edge_list}, line 1", 0, edges)
    per_node = _find(raw, "node-feat") or _find(raw, "node-label")
    check_size(f"{node_list}, line 1", nodes, edges or 0, per_node is not None)
    edge_index = read_numbers(edge_file, _nodes(nodes), np.int64, 2, edges).T
    arrays = {"edge_index": edge_index, "num_nodes": np.array(nodes)}
    if path := _find(raw, "node-feat"):
        arrays["x"] = read_numbers(path, real_numbers, float_dtype(), None, nodes)
    if path := _find(raw, "node-label"):
        arrays["y"] = read_numbers(path, _label, np.float64, None, nodes)
    if path := _find(raw, "edge_weight"):
        arrays["edge_weight"] = read_numbers(
            path, real_numbers, float_dtype(), 1, edge_index.shape[1]
        )[:, 0]
    return arrays


def _read_binary(raw: Path) -> dict[str, NDArray]:
    names = {"edge_index": "edge_index", "num_nodes_list": "num_nodes", "node_feat": "x"}
    path = raw / "data.npz"
    stored = load_arrays(path, [*names, "edge_weight"])
    if missing := {"edge_index", "num_nodes_list"} - stored.keys():
        raise ValueError(f"{path}: OGB's archive must hold {sorted(missing)}, but this one doesn't")
    arrays = {names.get(name, name): array for name, array in stored.items()}
    arrays["num_nodes"] = np.array(_single(path, arrays["num_nodes"]))
    if (path := raw / "node-label.npz").exists() and (labels := load_arrays(path, ["node_label"])):
        arrays["y"] = labels["node_label"]
    return arrays


def _find(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{name}.csv.gz", folder / f"{name}.csv")
    return next(filter(Path.is_file, paths), None)


def _single(path: Path, counts: NDArray) -> int:
    if counts.size != 1:
        raise ValueError(
            f"{path}: the dataset must hold one graph, but holds {counts.size:,}; load a dataset "
            "of many graphs with the ogb package, and give each batch to gs.DistGraph"
        )
    return int(counts.item())


def _nodes(count: int) -> Convert:
    return whole_numbers("a node", 0, count - 1, "count from 0, and check num-node-list")


def _label(text: Text, fields: pd.Series) -> NDArray:
    labels = pd.to_numeric(fields, errors="coerce").to_numpy(np.float64)
    if (unknown := np.isnan(labels)).any():
        spelled = fields[unknown].str.strip().str.lower().isin(["", "nan"])
        text.require(fields[unknown], spelled, "a label must be a number or nan", "correct it")
    return labels


def _labels(labels: NDArray) -> NDArray:
    """OGB stores classes as floats where some nodes have none. Those nodes get -1."""
    if labels.dtype.kind != "f":
        return labels
    classes = np.where(np.isnan(labels), -1, labels)
    whole = (classes == np.floor(classes)) & (np.abs(classes) < 2**53)
    return classes.astype(np.int64) if whole.all() else labels.astype(float_dtype())
