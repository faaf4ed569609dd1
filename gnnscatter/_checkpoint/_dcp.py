"""Writing and reading torch.distributed.checkpoint's files. Nothing here communicates.

Its own `save` and `load` wait in collectives that can neither name a dead rank nor be left, so the
caller does the exchanges between these steps.
"""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.utils.serialization import config

from ._state import OUTLINE

_Written = tuple[SavePlan, list[WriteResult]]


class Piece(NamedTuple):
    """The rows of a global array of `shape` that begin at `first` along `dim`."""

    tensor: Tensor
    shape: tuple[int, ...]
    dim: int = 0
    first: int = 0

    @property
    def chunk(self) -> ChunkStorageMetadata:
        offsets = (self.first * (dim == self.dim) for dim in range(len(self.shape)))
        return ChunkStorageMetadata(torch.Size(offsets), self.tensor.shape)


def pack(outline: object) -> Tensor:
    stream = io.BytesIO()
    try:
        torch.save(outline, stream)
        packed = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
        _unpack(packed)
    except Exception as error:  # pickling fails with any kind
        found = str(error)
        if isinstance(error, pickle.UnpicklingError):
            stream.seek(0)
            found = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(stream))
        raise TypeError(
            "beside tensors and objects with a state_dict, state may hold only Python's numbers, "
            f"strings and containers, but it holds something else ({found}); convert that"
        ) from error
    return packed


def write(folder: Path, pieces: dict[str, Piece], rank: int, size: int) -> _Written:
    """Write this rank's file, down to the disk."""
    folder.stat()  # made by rank 0, so this fails on a host that has a folder of its own
    items = [
        WriteItem(
            MetadataIndex(key, piece.chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(
                piece.chunk, TensorProperties(piece.tensor.dtype), torch.Size(piece.shape)
            ),
        )
        for key, piece in pieces.items()
        if piece.tensor.numel()
    ]
    if not items:
        return SavePlan([]), []
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    plan = writer.prepare_global_plan([SavePlan(items)] * size)[rank]
    # `Reader` relies on the checksums, which a program may have switched off.
    with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        return plan, writer.write_data(plan, _Source(pieces)).wait()


def finish(folder: Path, written: list[_Written]) -> None:
    """Write the index of all ranks' files."""
    _, metadata = create_default_global_save_plan([plan for plan, _ in written])
    FileSystemWriter(folder).finish(metadata, [results for _, results in written])


class Reader:
    def __init__(self, folder: Path) -> None:
        self._files = FileSystemReader(folder)
        metadata = self._files.read_metadata()
        self._files.set_up_storage_reader(metadata, False)
        self._arrays: dict[str, Any] = metadata.state_dict_metadata
        self._folder, self._places = folder, metadata.storage_data

    def outline(self) -> Any:
        packed = torch.empty(self._arrays[OUTLINE].size, dtype=torch.uint8, device="cpu")
        self.read({OUTLINE: Piece(packed, packed.shape)})
        return _unpack(packed)

    def read(self, pieces: dict[str, Piece]) -> None:
        items = [
            item
            for key, piece in pieces.items()
            if piece.tensor.numel()
            for item in create_read_items_for_chunk_list(key, self._arrays[key], [piece.chunk])
        ]
        for item in items:
            self._verify(item.storage_index)
        self._files.read_data(LoadPlan(items), _Target(pieces)).wait()

    def _verify(self, index: MetadataIndex) -> None:
        """Each chunk is a zip archive, whose checksums torch writes and never compares."""
        place = self._places[index]
        with (self._folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip():
                raise ValueError(f"{index.fqn} in {place.relative_path} fails its checksum")


class _Source(DefaultSavePlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor


class _Target(DefaultLoadPlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor


def _unpack(packed: Tensor) -> Any:
    return torch.load(io.BytesIO(packed.numpy().tobytes()), weights_only=True)
