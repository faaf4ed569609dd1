"""Graphs as named arrays, and NumPy archives of them."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._data import SPLITS, GraphData, check_memory, check_size, sides

_MASKS = {split: split.replace("idx", "mask") for split in SPLITS}
_GRAPH = ("edge_index", "num_nodes", "edge_weight", "x", "y", *SPLITS, *_MASKS.values())
_SCIPY = ("format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets")


def read_npz(path: Path) -> GraphData:
    arrays = load_arrays(path, _GRAPH)
    if "edge_index" in arrays:
        return from_arrays(str(path), arrays)
    if {"format", "shape", "data"} <= (matrix := load_arrays(path, _SCIPY)).keys():
        return _read_sparse(path, matrix)
    with np.load(path) as archive:
        raise ValueError(
            f"{path}: the archive must hold an array edge_index, but has {archive.files}; "
            "write it with numpy.savez(path, edge_index=...)"
        )


def load_arrays(path: Path, names: Collection[str]) -> dict[str, NDArray]:
    """Those of `names` that the archive has. Their headers are checked before any is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            members = {name: info for name, info in members.items() if name in names}
            size = sum(_checked_size(path, archive, info) for info in members.values())
            check_memory(str(path), "its arrays", size)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in members}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{path}: this is no intact .npz archive ({error}); copy it again, or write it with "
            "numpy.savez"
        ) from None


def _checked_size(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> int:
    name, npy = info.filename.removesuffix(".npy"), np.lib.format
    with archive.open(info) as member:
        try:
            old = npy.read_magic(member) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                member
            )
        except ValueError as error:
            raise ValueError(f"{path}: {name} is no NumPy array ({error})") from None
        held = info.file_size - member.tell()
    if dtype.hasobject:
        raise ValueError(
            f"{path}: {name} holds pickled Python objects, which are never loaded because that can "
            "run code; save it as an array of numbers, or leave it out"
        )
    if (size := math.prod(shape) * dtype.itemsize) != held:
        raise ValueError(
            f"{path}: {name} declares the shape {list(shape)}, which is {size:,} bytes, but holds "
            f"{held:,}; write the file again"
        )
    return size


def _read_sparse(path: Path, arrays: Mapping[str, NDArray]) -> GraphData:
    """What `scipy.sparse.save_npz` writes."""
    from scipy import sparse

    check_size(str(path), int(arrays["shape"].max()), arrays["data"].size)
    try:
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # converting trusts the indices
            matrix.check_format(full_check=True)
        if matrix.format == "bsr":  # its blocks are padded with zeros
            matrix = matrix.tocsr()
            matrix.eliminate_zeros()
        entries, (rows, columns) = matrix.tocoo(), matrix.shape
    except (ValueError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{path}: this is no valid SciPy sparse matrix ({error})") from None
    graph = {
        "edge_index": np.stack([entries.row, entries.col]),
        "num_nodes": np.array(rows if rows == columns else (rows, columns)),
        "edge_weight": entries.data,
    }
    return from_arrays(str(path), graph)


def from_arrays(where: str, arrays: Mapping[str, NDArray]) -> GraphData:
    """Check that the arrays describe one graph. Their names are those of `GraphData`."""
    edges = _integers(where, "edge_index", arrays["edge_index"])
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(
            f"{where}: edge_index must have the shape [2, E], but has {list(edges.shape)}; "
            "transpose a list of pairs"
        )
    per_node = [arrays[name] for name in ("x", "y", *_MASKS.values()) if name in arrays]
    rows = next((len(array) for array in per_node if array.ndim and array.size), None)
    num_nodes: int | tuple[int, int] = int(edges.max(initial=-1)) + 1 if rows is None else rows
    if "num_nodes" in arrays:
        counts = _integers(where, "num_nodes", arrays["num_nodes"]).ravel().tolist()
        if len(counts) not in (1, 2):
            raise ValueError(f"{where}: num_nodes must be one count or two, but has {len(counts)}")
        num_nodes = counts[0] if len(counts) == 1 else (counts[0], counts[1])
    for side, count in enumerate(sides(num_nodes)):
        check_size(where, count, edges.shape[1], count == rows)
        check_ids(where, f"edge_index[{side}]", edges[side], count)
    nodes = sides(num_nodes)[1]
    fields = {
        name: _rows(where, name, arrays[name], count, unit)
        for name, count, unit in [
            ("edge_weight", edges.shape[1], "edge"),
            ("x", nodes, "node"),
            ("y", nodes, "node"),
        ]
        if name in arrays
    }
    for split, mask in _MASKS.items():
        if name := next((name for name in (split, mask) if name in arrays), None):
            fields[split] = _split(where, name, arrays[name], nodes)
    return GraphData(torch.from_numpy(edges), num_nodes, **fields)


def check_ids(where: str, name: str, ids: NDArray, high: int, low: int = 0) -> None:
    if ids.size and (ids.min() < low or ids.max() >= high):
        place = int(((ids < low) | (ids >= high)).argmax())
        raise ValueError(
            f"{where}: {name} must be at least {low} and less than {high}, but {name}[{place}] is "
            f"{ids[place]}; number the nodes from 0, and check the node count"
        )


def _integers(where: str, name: str, array: NDArray) -> NDArray[np.int64]:
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(
            f"{where}: {name} must hold integers, but holds {array.dtype}; save it as int64"
        )
    return array.astype(np.int64, order="C", copy=False)


def _rows(where: str, name: str, array: NDArray, count: int, unit: str) -> Tensor:
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise ValueError(f"{where}: {name} must hold real numbers, but holds {array.dtype}")
    if array.shape[:1] != (count,) or (name == "edge_weight" and array.ndim > 2):
        raise ValueError(
            f"{where}: {name} must have a row for each of the {count:,} {unit}s, but has the shape "
            f"{list(array.shape)}"
        )
    if name != "x" and array.shape[1:] == (1,):
        array = array[:, 0]
    rows = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
    if rows.is_floating_point():
        return rows
    return rows.to(torch.int64 if name == "y" else torch.get_default_dtype())


def _split(where: str, name: str, array: NDArray, nodes: int) -> Tensor:
    masked = name.endswith("mask") or array.dtype == bool
    if array.ndim != 1 or (masked and len(array) != nodes):
        raise ValueError(
            f"{where}: {name} must be a list of nodes or a mask of the shape [{nodes}], but has "
            f"the shape {list(array.shape)}; save one split"
        )
    ids = np.flatnonzero(array) if masked else _integers(where, name, array)
    check_ids(where, name, ids, nodes)
    return torch.from_numpy(ids)
