"""A checkpoint's folder: each save gets a subfolder, and a manifest names the whole one.

Replacing the manifest is the one step that changes which checkpoint the folder holds.
"""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..io.shards import sync

VERSION = 2
_MANIFEST, _FORMAT = "checkpoint.json", "gnnscatter checkpoint"
_SAVE = re.compile(r"save-[0-9a-f]{16}")


def current(root: Path) -> tuple[str, int | None]:
    """The name of the subfolder that holds the checkpoint, and the checksum of its checksums."""
    if not (root / _MANIFEST).exists():
        raise FileNotFoundError(f"there is no checkpoint in {root}: it has no {_MANIFEST}")
    with explained("read", root):
        manifest = json.loads((root / _MANIFEST).read_bytes())
        kind, version = manifest["format"], manifest["version"]
        if kind != _FORMAT or not isinstance(version, int) or version < 1:
            raise ValueError(f"{_MANIFEST} is of the kind {kind!r}, version {version!r}")
    if version > VERSION:
        raise ValueError(
            f"this gnnscatter knows checkpoints up to version {VERSION}, but {root} holds one of "
            f"version {version}; upgrade gnnscatter, or use another folder"
        )
    with explained("read", root):
        if not _SAVE.fullmatch(manifest["folder"]):
            raise ValueError(f"{_MANIFEST} names {manifest['folder']!r}, which is no save")
        return manifest["folder"], None if version == 1 else int(manifest["checksum"])


def prepare(root: Path) -> str:
    """Make a subfolder for a new save, and return its name."""
    with contextlib.suppress(FileNotFoundError):
        current(root)  # never write over what we cannot read
    remove_unused(root)  # a save that was killed may have left the disk full
    name = f"save-{secrets.token_hex(8)}"
    with explained("write", root):
        (root / name).mkdir(parents=True)
    return name


def commit(root: Path, name: str, checksum: int) -> None:
    draft = root / name / _MANIFEST
    manifest = {"format": _FORMAT, "version": VERSION, "folder": name, "checksum": checksum}
    draft.write_text(json.dumps(manifest) + "\n")
    for path in draft, root / name, root:
        sync(path)
    draft.replace(root / _MANIFEST)
    sync(root)


def remove_unused(root: Path, pattern: str = "*") -> None:
    with contextlib.suppress(OSError):  # the next save tries again
        keep = current(root)[0] if (root / _MANIFEST).exists() else None
        for path in root.glob(pattern):
            if _SAVE.fullmatch(path.name) and path.name != keep:
                shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def explained(verb: str, root: Path) -> Iterator[None]:
    """A full disk or a damaged file surfaces as any kind of error. Make it an OSError."""
    try:
        yield
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        advice = {
            "read": "It is damaged, or not all ranks see this folder.",
            "write": "All ranks must see this folder, and it needs room for two checkpoints.",
        }
        raise OSError(
            f"cannot {verb} the checkpoint in {root}: {type(cause).__name__}: {cause}. "
            f"{advice[verb]}"
        ) from error
