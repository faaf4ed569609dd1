"""Writing torch.distributed.checkpoint's files. Nothing here communicates.

Its own `save` waits in collectives that can neither name a dead rank nor be left, and keeps every
tensor until the end. So the caller does the exchanges, and gives the chunks one at a time.
"""

import io
import json
import pickle
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from .._compat import storage_info
from ..io.shards import sync

INDEX, CHECKSUMS = ".metadata", "checksums.json"


class Piece(NamedTuple):
    """The rows of a global array of `shape` that begin at `first` along `dim`."""

    tensor: Tensor
    shape: tuple[int, ...]
    dim: int = 0
    first: int = 0

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(self.first * (dim == self.dim) for dim in range(len(self.shape)))


class Chunk(NamedTuple):
    """A piece that has been written."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    place: tuple[str, int, int]  # the file, and the start and the length in it
    checksum: int


def pack(outline: object) -> Tensor:
    stream = io.BytesIO()
    try:
        torch.save(outline, stream)
        packed = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
        unpack(packed)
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


def unpack(packed: Tensor) -> Any:
    return torch.load(io.BytesIO(packed.numpy().tobytes()), weights_only=True)


class _Summing:
    """Passes bytes on to a file, and keeps their CRC-32."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.checksum, self.flush = file, 0, file.flush

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)


class Writer:
    """One rank's file. After a failure it writes no more, and `close` raises that failure."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path, self._chunks = folder / f"__{rank}_0.distcp", list[Chunk]()
        self._failure: Exception | None = None

    def add(self, key: str, piece: Piece) -> None:
        tensor = piece.tensor.detach().cpu()
        if self._failure is not None or not tensor.numel():
            return
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone(memory_format=torch.contiguous_format)  # a view saves its base
        try:
            with self._path.open("ab") as file:
                start, stream = file.tell(), _Summing(file)
                torch.save(tensor.as_subclass(Tensor), stream)  # type: ignore[arg-type]
                place = self._path.name, start, file.tell() - start
        except (OSError, RuntimeError) as error:
            self._failure = error
            return
        where = piece.offsets, tuple(tensor.shape), place
        self._chunks.append(Chunk(key, tuple(piece.shape), tensor.dtype, *where, stream.checksum))

    def close(self) -> list[Chunk]:
        """Write it down to the disk."""
        self._path.parent.stat()  # made by rank 0, so this fails on a host with a folder of its own
        if self._failure is not None:
            raise self._failure
        if self._chunks:
            sync(self._path)
        return self._chunks


def finish(folder: Path, chunks: list[Chunk]) -> int:
    """Write the index and the checksums of all ranks' chunks. Returns the checksum of those."""
    from torch.distributed.checkpoint import metadata as dcp

    arrays: dict[str, Any] = {}
    places = {}
    for chunk in chunks:
        kind, offsets = dcp.TensorProperties(chunk.dtype), torch.Size(chunk.offsets)
        array = dcp.TensorStorageMetadata(kind, torch.Size(chunk.shape), [])
        known = arrays.setdefault(chunk.key, array).chunks
        places[dcp.MetadataIndex(chunk.key, offsets, len(known))] = storage_info(*chunk.place)
        known.append(dcp.ChunkStorageMetadata(offsets, torch.Size(chunk.sizes)))
    index = pickle.dumps(dcp.Metadata(arrays, storage_data=places))
    sums = {f"{chunk.place[0]}:{chunk.place[1]}": chunk.checksum for chunk in chunks}
    listing = json.dumps(sums | {INDEX: zlib.crc32(index)}).encode()
    for name, content in (INDEX, index), (CHECKSUMS, listing):
        (folder / name).write_bytes(content)
        sync(folder / name)
    return zlib.crc32(listing)
