"""Predictions and embeddings, in the nodes' order. Rank 0 gets and writes a block at a time."""

import argparse
import contextlib
import csv
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gnnscatter as gs

from ._dataset import Nodes
from ._job import is_writer, say
from ._network import Network
from ._scaling import Scaling

_BLOCK_BYTES = 1 << 22
_ENDINGS = {"predictions": (".csv", ".parquet"), "embeddings": (".npz",)}
# A spreadsheet would run such a cell, unless it is a number.
_FORMULA = re.compile(r"\s*(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")
_Blocks = Iterator[Sequence[Any]]


def add_output_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results for every node").add_argument
    add(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="id, prediction and a class's confidence; .csv or .parquet",
    )
    add("--embeddings", type=Path, metavar="FILE.npz", help="the arrays id and embedding")


def check_outputs(args: argparse.Namespace) -> None:
    """Before minutes of work, and not after."""
    for name, endings in _ENDINGS.items():
        if (path := vars(args)[name]) is None:
            continue
        if path.suffix.lower() not in endings:
            raise ValueError(f"--{name} must end in {' or '.join(endings)}, but is {path}")
        if path.resolve() in (Path(each).resolve() for each in (args.file, args.node_data) if each):
            raise ValueError(f"--{name} would replace the input {path}; choose another name")
        if is_writer() and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise ValueError(
                f"--{name} must be a file in a folder that exists and can be written, but is {path}"
            )


@torch.no_grad()
def write_outputs(
    mesh: gs.Mesh,
    args: argparse.Namespace,
    model: Network,
    nodes: Nodes,
    names: Sequence[str] | None,
    target: Scaling | None,
) -> None:
    """Collective. Each file appears whole or not at all. `target` is that of a regression."""
    if not args.predictions and not args.embeddings:
        return
    embeddings, out = model.eval().outputs(nodes.x, nodes.edge_index)
    ids = _Ids(nodes.ids, out)
    if args.predictions:
        rows: _Blocks
        if target is None:
            confidence, classes = out.softmax(1).max(1)
            labels = np.array(names, object) if names else np.arange(out.shape[1])
            blocks = _in_order(mesh, ids.rows, classes, confidence)
            rows = ((ids.decoded(i), labels[c], p) for i, c, p in blocks)
        else:
            blocks = _in_order(mesh, ids.rows, target.undo(out).flatten())
            rows = ((ids.decoded(i), values) for i, values in blocks)
        header = ("id", "prediction", "confidence")[: 3 if target is None else 2]
        write = _write_csv if args.predictions.suffix.lower() == ".csv" else _write_parquet
        _publish(mesh, args.predictions, lambda draft: write(draft, header, rows), blocks)
    if args.embeddings:
        of_ids, vectors = (_in_order(mesh, each) for each in (ids.rows, embeddings))
        count = len(embeddings)
        arrays = {
            "id": ((count,), ids.dtype, (ids.decoded(block) for (block,) in of_ids)),
            "embedding": (
                (count, embeddings.shape[1]),
                np.float32,
                (block for (block,) in vectors),
            ),
        }
        _publish(mesh, args.embeddings, lambda draft: _write_npz(draft, arrays), of_ids, vectors)


class _Ids:
    """The ids as `rows`, a DistTensor that is spread as `like` is. Building it is collective."""

    def __init__(self, ids: Any, like: Any) -> None:
        self._as_text = not isinstance(ids, Tensor)
        self.dtype: np.dtype = np.dtype(np.int64)
        if isinstance(ids, Tensor):
            self.rows = ids
            return
        texts = [str(each).encode() for each in ids]
        is_unsigned = all(isinstance(each, int) and each >= 0 for each in ids)
        facts = torch.tensor([max(map(len, texts), default=1), not is_unsigned], device=like.device)
        width, spelled = gs.comm.all_reduce(facts, reduce="max").tolist()
        self.dtype = np.dtype(f"U{width}" if spelled else np.uint64)
        rows = np.array(texts, f"S{width}").view(np.uint8).reshape(len(texts), width)
        self.rows = gs.DistTensor(torch.from_numpy(rows).to(like.device), like.partition)

    def decoded(self, block: np.ndarray) -> np.ndarray:
        if not self._as_text:
            return block
        texts = block.view(f"S{block.shape[1]}").ravel().tolist()
        return np.array(
            list(map(bytes.decode if self.dtype.kind == "U" else int, texts)), self.dtype
        )


def _in_order(mesh: gs.Mesh, *rows: Any) -> _Blocks:
    """Collective. Blocks of these rows by node number, which are empty except on the first rank."""
    step = max(_BLOCK_BYTES // sum(each.shape[1:].numel() * each.itemsize for each in rows), 1)
    count = len(rows[0])
    for start in range(0, count, step):
        stop = start if mesh.graph_rank else min(start + step, count)
        wanted = gs.DistTensor(torch.arange(start, stop, device=mesh.device))
        yield [each[wanted].local.cpu().numpy() for each in rows]


def _publish(mesh: gs.Mesh, path: Path, write: Callable[[Path], None], *sources: _Blocks) -> None:
    """Collective. All ranks go through the `sources`, even after rank 0 has failed to write."""
    draft, failure = path.with_name(f".{path.name}.{secrets.token_hex(4)}"), None
    try:
        if mesh.rank == 0:
            try:
                write(draft)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.replace(path)
            except OSError as error:
                failure = OSError(f"cannot write {path}: {error}")
        for source in sources:
            for _ in source:
                pass
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    with gs.comm.checking("world"):
        if failure is not None:
            raise failure
    gs.comm.barrier("world")
    say(mesh, f"wrote {path}")


def _write_csv(path: Path, header: Sequence[str], blocks: _Blocks) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(header)
        for ids, labels, *confidence in blocks:
            cells = [map(_as_text, column.tolist()) for column in (ids, labels)]
            cells += [map("{:.6f}".format, column.tolist()) for column in confidence]
            table.writerows(zip(*cells, strict=True))


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _write_parquet(path: Path, header: Sequence[str], blocks: _Blocks) -> None:
    import duckdb
    import pandas as pd

    spilled = path.with_name(f"{path.name}.spilled")
    config: Any = {"memory_limit": "400MB", "threads": 1, "temp_directory": str(spilled)}
    try:
        with duckdb.connect(config=config | {"autoinstall_known_extensions": False}) as database:
            database.execute("SET enable_progress_bar = false")
            for count, columns in enumerate(blocks):
                table = pd.DataFrame(dict(zip(header, columns, strict=True)))
                database.register("block", table)
                database.execute(
                    f"{'INSERT INTO results' if count else 'CREATE TABLE results AS'} FROM block"
                )
            database.table("results").write_parquet(str(path.resolve()), compression="snappy")
    except duckdb.Error as error:
        raise OSError(str(error)) from None


def _write_npz(path: Path, arrays: dict[str, tuple]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, (shape, dtype, blocks) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(block.astype(dtype).tobytes())
