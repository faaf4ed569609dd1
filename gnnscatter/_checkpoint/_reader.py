"""Reading a checkpoint's files, trusting none of them. Nothing here communicates.

torch's index is a pickle. It is read into inert records, so that no code runs. Version 1 has no
checksum for the index or for the zip directories, so there they must agree with the data instead.
"""

import io
import itertools
import json
import math
import pickle
import pickletools
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._dcp import CHECKSUMS, INDEX, Piece, unpack
from ._state import OUTLINE

_FILE = re.compile(r"__\d+_\d+\.distcp")
_HOMES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


class _Record:
    """Stands in for any object of the index."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _Index(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module in (*_HOMES, "pathlib", "pathlib._local") or name == "_get_layout":
            return type(name, (_Record,), {})
        raise ValueError(f"its index names {module}.{name}, which no checkpoint holds")


class Reader:
    """`checksum` is that of the list of checksums, or None for version 1."""

    def __init__(self, folder: Path, checksum: int | None) -> None:
        self._folder, self._sums = folder, None
        if checksum is not None:
            self._sums = json.loads(
                _checked((folder / CHECKSUMS).read_bytes(), checksum, CHECKSUMS)
            )
        content = (folder / INDEX).read_bytes()
        if self._sums is not None:
            _checked(content, self._sums[INDEX], INDEX)
        # Unpickling allocates whatever a length or a memo's number says. This pass checks them.
        for opcode, number, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and number > len(content):  # type: ignore[operator]
                raise ValueError("its index is no sound pickle")
        index = _Index(io.BytesIO(content)).load()
        self._arrays = index.state_dict_metadata
        self._places = {(each.fqn, each.offset): p for each, p in index.storage_data.items()}
        self._check_index()

    def _check_index(self) -> None:
        """Each array is covered exactly once, and each byte of a file belongs to one chunk."""
        ends: dict[str, int] = {}
        for place in sorted(self._places.values(), key=lambda place: place.offset):
            name = place.relative_path
            if not _FILE.fullmatch(name) or place.offset != ends.get(name, 0) or place.length < 1:
                raise ValueError(f"its index misplaces a chunk in {name}")
            ends[name] = place.offset + place.length
        for name, end in ends.items():
            if (size := (self._folder / name).stat().st_size) != end:
                raise ValueError(f"{name} must have {end} bytes, but has {size}")
        for key, array in self._arrays.items():
            boxes = sorted((chunk.offsets, chunk.sizes) for chunk in array.chunks)
            inside = all(_overlap(*box, (0,) * len(array.size), array.size) == box for box in boxes)
            apart = all(_overlap(*a, *b) is None for a, b in itertools.pairwise(boxes))
            if (
                not inside
                or not apart
                or sum(math.prod(b[1]) for b in boxes) != math.prod(array.size)
            ):
                raise ValueError(f"its index does not cover {key}")

    def outline(self) -> Any:
        (chunk,) = self._arrays[OUTLINE].chunks
        return unpack(self._chunk(OUTLINE, chunk))

    def read(self, pieces: dict[str, Piece]) -> None:
        for key, piece in pieces.items():
            if not piece.tensor.numel():
                continue
            if self._arrays[key].size != tuple(piece.shape):
                raise ValueError(f"its index has another shape for {key}")
            for chunk in self._arrays[key].chunks:
                common = _overlap(chunk.offsets, chunk.sizes, piece.offsets, piece.tensor.shape)
                if common is not None:
                    stored = self._chunk(key, chunk)
                    if stored.dtype != piece.tensor.dtype:
                        raise ValueError(f"its index has another dtype for {key}")
                    target = piece.tensor[_slices(common, piece.offsets)]
                    target.copy_(stored[_slices(common, chunk.offsets)])

    def _chunk(self, key: str, chunk: Any) -> Tensor:
        place = self._places[key, chunk.offsets]
        with (self._folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            content = file.read(place.length)
        if self._sums is None:
            content = _rewritten(content)
        else:
            checksum = self._sums[f"{place.relative_path}:{place.offset}"]
            _checked(content, checksum, f"{key} in {place.relative_path}")
        tensor = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        if tensor.shape != chunk.sizes:
            raise ValueError(f"its index has another shape for a chunk of {key}")
        return tensor


def _checked(content: bytes, checksum: int, what: str) -> bytes:
    if zlib.crc32(content) != checksum:
        raise ValueError(f"{what} fails its checksum")
    return content


def _rewritten(content: bytes) -> bytes:
    """A chunk is a zip archive. Python compares its checksums and its directory; torch does not."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(copy := io.BytesIO(), "w") as new,
    ):
        for member in old.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{member.filename} is compressed, which torch never does")
            new.writestr(member.filename, old.read(member))
    return copy.getvalue()


def _overlap(starts: Any, sizes: Any, other_starts: Any, other_sizes: Any) -> tuple | None:
    """The starts and the sizes of what two boxes share."""
    sides = list(zip(starts, sizes, other_starts, other_sizes, strict=True))
    first = tuple(max(a, b) for a, _, b, _ in sides)
    common = tuple(min(a + m, b + n) - max(a, b) for a, m, b, n in sides)
    return (first, common) if all(size > 0 for size in common) else None


def _slices(box: tuple, origin: tuple) -> tuple[slice, ...]:
    return tuple(slice(a - o, a - o + n) for a, n, o in zip(*box, origin, strict=True))
