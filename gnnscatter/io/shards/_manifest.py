"""A folder of shards, and replacing its contents in one step.

A part's name holds a digest of its bytes, so new parts lie beside the old ones without harm until
the manifest, which lists the names, is replaced.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._disk import Array, spans

FORMAT, VERSION = "gnnscatter-shards", 2
MANIFEST = "shards.json"
_PENDING = "shards.pending"
_PART = re.compile(r"part-\d{5,}-([0-9a-f]{16})\.npz")
_AGAIN = "copy the folder again, or run `gnnscatter partition` again"


def is_sharded(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder of shards, for `load_shard`. Not collective."""
    return (Path(path) / MANIFEST).is_file()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not is_sharded(folder):
        raise FileNotFoundError(
            f"{folder}: a folder of shards must hold {MANIFEST}, but there is none; write one with "
            "`gnnscatter partition`, and let it finish"
        )
    if (manifest := _ours(path)) is None:
        raise ValueError(f"{path}: this is no intact manifest of shards; {_AGAIN}")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path}: this release reads the shard format up to version {VERSION}, but this has "
            f"version {manifest.get('version')!r}; upgrade gnnscatter, or partition the graph again"
        )
    return manifest


def checked_part(folder: Path, name: object) -> Path:
    if not isinstance(name, str) or not (match := _PART.fullmatch(name)):
        raise ValueError(f"{folder / MANIFEST}: {name!r} is not the name of a part; {_AGAIN}")
    if not (path := folder / name).is_file():
        raise FileNotFoundError(f"{path}: this rank's part is missing; {_AGAIN}")
    if _digest(path) != match[1]:
        raise ValueError(f"{path}: the file is damaged, or is another part; {_AGAIN}")
    return path


def check_writable(folder: Path) -> None:
    """Refuse a folder that holds anything but shards or the remains of an interrupted write."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder}: shards need a folder, but this is a file")
    others = sorted(path.name for path in folder.iterdir() if not _is_disposable(path))
    if others and not (is_sharded(folder) and _ours(folder / MANIFEST)):
        raise FileExistsError(
            f"{folder}: the folder must be new, empty or hold earlier shards, but it holds "
            f"{others[0]}; choose another"
        )


def replace_contents(
    folder: Path, facts: Mapping[str, object], parts: Iterable[Mapping[str, Array]]
) -> None:
    """At every moment the folder loads as the old shards, as the new ones, or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        before, names = set(folder.iterdir()), []
        try:
            for rank, arrays in enumerate(parts):
                pending = _write(folder, lambda file, arrays=arrays: _archive(file, arrays))
                names.append(f"part-{rank:05}-{_digest(pending)}.npz")
                pending.replace(folder / names[-1])
            manifest = {"format": FORMAT, "version": VERSION, **facts, "parts": names}
            pending = _write(
                folder, lambda file: file.write(json.dumps(manifest, indent=1).encode())
            )
            sync(folder)
        except BaseException:
            _remove(set(folder.iterdir()) - before)
            raise
        pending.replace(folder / MANIFEST)
        sync(folder)
        _remove(before - {folder / name for name in names})


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"{folder}: shards must have one writer, but another is at work here; partition "
                "in a single process, not under torchrun"
            ) from None
        except OSError:
            pass  # network file systems may have no locks; the digests still expose a collision
        yield
    finally:
        os.close(descriptor)


def _write(folder: Path, fill: Callable[..., object]) -> Path:
    with (folder / _PENDING).open("wb") as file:
        fill(file)
    sync(folder / _PENDING)
    return folder / _PENDING


def _archive(file: Any, arrays: Mapping[str, Array]) -> None:
    """What `numpy.savez` writes, a block at a time."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in sorted(arrays.items()):
            kind = np.lib.format.dtype_to_descr(array.dtype)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": kind, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for span in spans(array):
                    member.write(array[span].tobytes())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(paths: Iterable[Path]) -> None:
    for path in filter(_is_disposable, paths):
        path.unlink(missing_ok=True)


def _is_disposable(path: Path) -> bool:
    return path.name == _PENDING or bool(_PART.fullmatch(path.name))


def _ours(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        manifest = json.loads(path.read_bytes())
        if isinstance(manifest, dict) and manifest.get("format") == FORMAT:
            return manifest
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
