"""Writes the shard files of a safetensors checkpoint, with one tensor in memory at a time."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME
from tsquant.checkpoint.hashes import CHUNK_BYTES, header_metadata, raw_bytes
from tsquant.checkpoint.manifest import Manifest

SHARD_BYTES = 5 * 10**9
_HEADER_ALIGNMENT = 8
_TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class _Spooled(NamedTuple):
    """A tensor whose bytes wait in a spool file, as one or more equal slices of its first axis."""

    dtype: torch.dtype
    shape: list[int]
    offsets: list[int]  # The position of each slice in the spool file.
    slice_nbytes: int
    digest: "hashlib._Hash"  # The hash of the slices so far.

    @property
    def nbytes(self) -> int:
        return len(self.offsets) * self.slice_nbytes


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("ab") as file:
            yield file
    except OSError as error:
        raise OSError(f"could not write {path}: {error}") from None


def _write_shard(
    path: Path, spool: Path, entries: Mapping[str, _Spooled], metadata: Mapping[str, str]
) -> None:
    # Wider types come first, so that every tensor of a mapped file is aligned.
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for key, entry in ordered:
        type_name, span = _TYPE_NAMES[entry.dtype], (start, start + entry.nbytes)
        header[key] = {"dtype": type_name, "shape": entry.shape, "data_offsets": span}
        start += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    with spool.open("rb") as source, _appending(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, entry in ordered:
            for offset in entry.offsets:
                source.seek(offset)
                for done in range(0, entry.slice_nbytes, CHUNK_BYTES):
                    file.write(source.read(min(CHUNK_BYTES, entry.slice_nbytes - done)))


class ShardWriter:
    """Writes shards into a folder that contains no checkpoint yet.

    Every header has the whole manifest and all hashes, which are known only after the last weight.
    So each shard's bytes wait in a spool file, and the disk needs room for one shard more than the
    result.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: list[dict[str, _Spooled]] = [{}]
        self._filled = 0  # The number of bytes in the last shard.

    def _spool(self, index: int) -> Path:
        return self._folder / f"{index}.spool"

    def _append(self, tensor: Tensor) -> int:
        with _appending(self._spool(len(self._shards) - 1)) as spool:
            spool.write(raw_bytes(tensor))
        self._filled += tensor.nbytes
        return self._filled - tensor.nbytes

    def add(self, tensors: Mapping[str, Tensor], slices: int = 1) -> None:
        """Adds tensors to one shard, with room for `extend` to bring each to `slices` slices."""
        nbytes = slices * sum(tensor.nbytes for tensor in tensors.values())
        if self._shards[-1] and self._filled + nbytes > SHARD_BYTES:
            self._shards.append({})
            self._filled = 0
        for key, tensor in tensors.items():
            offsets, digest = [self._append(tensor)], hashlib.sha256(raw_bytes(tensor))
            entry = _Spooled(tensor.dtype, [*tensor.shape], offsets, tensor.nbytes, digest)
            self._shards[-1][key] = entry

    def extend(self, tensors: Mapping[str, Tensor]) -> None:
        """Adds a further slice to each of the tensors that were added last."""
        for key, tensor in tensors.items():
            entry = self._shards[-1][key]
            entry.digest.update(raw_bytes(tensor))
            entry.offsets.append(self._append(tensor))
            entry.shape[0] += len(tensor)

    def withdraw(self, keys: Iterable[str]) -> None:
        """Removes the tensors that were added last."""
        self._filled -= sum(self._shards[-1].pop(key).nbytes for key in keys)
        os.truncate(self._spool(len(self._shards) - 1), self._filled)

    def finish(self, manifest: Manifest | None = None) -> None:
        """Writes the shards and their index. With no manifest, they get no tsquant metadata."""
        hashes = {key: e.digest.hexdigest() for shard in self._shards for key, e in shard.items()}
        metadata = header_metadata(manifest, hashes) if manifest else {}
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for index, entries in enumerate(self._shards):
            name = SINGLE_NAME if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            _write_shard(self._folder / name, self._spool(index), entries, metadata)
            self._spool(index).unlink()
            weight_map |= dict.fromkeys(entries, name)
        if count > 1:
            total = sum(entry.nbytes for shard in self._shards for entry in shard.values())
            document = {"metadata": {"total_size": total}, "weight_map": weight_map}
            with _appending(self._folder / INDEX_NAME) as file:
                file.write(json.dumps(document, indent=2, sort_keys=True).encode())
