"""Graphs as named arrays, and NumPy archives of them."""

from __future__ import annotations

import functools
import math
import os
import struct
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._data import SPLITS, GraphData, sides
from .._disk import spans
from .._limits import check_memory, check_size

_MASKS = {split: split.replace("idx", "mask") for split in SPLITS}
NODE_ARRAYS = ("x", "y", *SPLITS, *_MASKS.values())
_GRAPH = ("edge_index", "num_nodes", "edge_weight", *NODE_ARRAYS)
# Platonov et al.'s heterophilous graphs, which have several splits.
_HETEROPHILOUS = {"node_features": "x", "node_labels": "y", "edges": "edge_index"}
_HETEROPHILOUS |= {f"{mask}s": mask for mask in _MASKS.values()}
# Shchur et al.'s gnn-benchmark, in both its spellings.
_CSR = ("data", "indices", "indptr", "shape")
_BENCHMARK = [
    f"{m}{mark}{part}"
    for m in ("adj", "attr", "labels")
    for mark in ("_", "_matrix.")
    for part in _CSR
]
_BENCHMARK += ["attr_matrix", "labels"]
_SCIPY = ("format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets")


def read_npz(path: Path) -> GraphData:
    arrays = load_arrays(path, _GRAPH)
    if "edge_index" in arrays:
        return from_arrays(str(path), arrays)
    if {"format", "shape", "data"} <= (matrix := load_arrays(path, _SCIPY)).keys():
        return _read_sparse(path, matrix)
    if "edges" in (arrays := load_arrays(path, _HETEROPHILOUS)):
        if arrays["edges"].shape[1:] != (2,):
            raise ValueError(
                f"{path}: edges must have the shape [E, 2], but has "
                f"{list(arrays['edges'].shape)}; name an array of [2, E] edge_index"
            )
        arrays["edges"] = arrays["edges"].T
        splits = {
            name: a[0]
            for name, a in arrays.items()
            if name.endswith("masks") and a.ndim == 2 and len(a)
        }
        return from_arrays(str(path), {_HETEROPHILOUS[n]: a for n, a in (arrays | splits).items()})
    arrays = {n.replace("_matrix.", "_"): a for n, a in load_arrays(path, _BENCHMARK).items()}
    if "adj_indptr" in arrays:
        return _read_benchmark(path, arrays)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    raise ValueError(
        f"{path}: the archive must hold an array edge_index, but has {names}; "
        "write it with numpy.savez(path, edge_index=...)"
    )


def _read_benchmark(path: Path, arrays: dict[str, NDArray]) -> GraphData:
    from scipy import sparse

    def matrix(name: str) -> Any:
        try:
            *parts, shape = (arrays[f"{name}_{part}"] for part in _CSR)
            found = sparse.csr_array(tuple(parts), tuple(shape.tolist()))
            found.check_format(full_check=True)  # converting trusts the indices
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"{path}: {name} is no valid sparse matrix ({error!r})") from None
        if name != "adj":
            check_memory(str(path), name, 2 * math.prod(found.shape) * found.dtype.itemsize)
        return found

    links = matrix("adj").tocoo()
    graph = {
        "edge_index": np.stack([links.row, links.col]),
        "num_nodes": np.array(max(links.shape)),
    }
    if (links.data != 1).any():
        graph["edge_weight"] = links.data
    for field, name, dense in ("x", "attr", "attr_matrix"), ("y", "labels", "labels"):
        if f"{name}_indptr" in arrays or dense in arrays:
            graph[field] = arrays[dense] if dense in arrays else matrix(name).toarray()
    return from_arrays(str(path), graph)


def load_arrays(path: Path, names: Collection[str]) -> dict[str, NDArray]:
    """Those of `names` that the archive has. Their headers are checked before any is loaded."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_directory(file, archive)
                members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
                members = {name: info for name, info in members.items() if name in names}
                size = sum(_checked_size(path, archive, info) for info in members.values())
                check_memory(str(path), "its arrays", size)
                read = functools.partial(np.lib.format.read_array, allow_pickle=False)
                return {name: read(archive.open(info)) for name, info in members.items()}
        except Exception as error:  # a damaged archive fails in many ways
            if isinstance(error, ValueError) and str(error).startswith(str(path)):
                raise
            raise ValueError(
                f"{path}: this is no intact .npz archive ({error}); copy it again, or write it "
                "with numpy.savez"
            ) from None


def _check_directory(file: IO[bytes], archive: zipfile.ZipFile) -> None:
    """It has no checksum, and damage to it would make an array seem absent."""
    for info in archive.infolist():
        archive.open(info).close()  # compares the name with the member's own copy of it
    file.seek(-22 - len(archive.comment), os.SEEK_END)
    mark, stated = struct.unpack("<4s6xH", file.read(12))
    if mark == b"PK\5\6" and stated not in (len(archive.infolist()), 0xFFFF):
        raise zipfile.BadZipFile(f"it lists {len(archive.infolist())} of its {stated} arrays")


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
    fields: dict[str, Any] = node_fields(where, arrays, sides(num_nodes)[1])
    if "edge_weight" in arrays:
        fields["edge_weight"] = _rows(
            where, "edge_weight", arrays["edge_weight"], edges.shape[1], "edge"
        )
    return GraphData(torch.from_numpy(edges), num_nodes, **fields)


def node_fields(where: str, arrays: Mapping[str, NDArray], nodes: int) -> dict[str, Tensor]:
    fields = {
        name: _rows(where, name, arrays[name], nodes, "node")
        for name in ("x", "y")
        if name in arrays
    }
    for split, mask in _MASKS.items():
        if name := next((name for name in (split, mask) if name in arrays), None):
            fields[split] = _split(where, name, arrays[name], nodes)
    return fields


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
    check_memory(where, name, 8 * array.size * (array.dtype != np.int64))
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
    check_memory(where, name, (8 if name == "y" else 4) * array.size)
    if name == "x" and array.size and max(int(array.max()), -int(array.min())) > 2**24:
        from ._fields import survives_rounding

        if not survives_rounding(array[span].astype(np.float64) for span in spans(array)):
            return rows.double()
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
