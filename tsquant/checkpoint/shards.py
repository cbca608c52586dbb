"""Writes a checkpoint one tensor at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME
from tsquant.checkpoint.manifest import METADATA_KEY, Manifest

SHARD_BYTES = 5 * 10**9
_COPY_BYTES = 1 << 23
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
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def raw_bytes(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor, without a copy."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("ab") as file:
            yield file
    except OSError as error:
        raise OSError(f"could not write {path}: {error}") from None


def _write_shard(path: Path, spool: Path, entries: Mapping[str, _Spooled], manifest: str) -> None:
    # Wider types come first, so that every tensor of a mapped file is aligned.
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", METADATA_KEY: manifest}}
    start = 0
    for key, (dtype, shape, _, nbytes) in ordered:
        span = (start, start + nbytes)
        header[key] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": span}
        start += nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    with spool.open("rb") as source, _appending(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, entry in ordered:
            source.seek(entry.offset)
            for done in range(0, entry.nbytes, _COPY_BYTES):
                file.write(source.read(min(_COPY_BYTES, entry.nbytes - done)))


class ShardWriter:
    """Fills a folder that holds no checkpoint yet.

    Every header has the whole manifest, which is known only after the last weight. So each shard's
    bytes wait in a spool file, and the disk needs room for one shard more than the result.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: list[dict[str, _Spooled]] = [{}]
        self._filled = 0  # Bytes in the last shard.

    def _spool(self, index: int) -> Path:
        return self._folder / f"{index}.spool"

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """They go into one shard."""
        if self._filled and self._filled + sum(t.nbytes for t in tensors.values()) > SHARD_BYTES:
            self._shards.append({})
            self._filled = 0
        with _appending(self._spool(len(self._shards) - 1)) as spool:
            for key, tensor in tensors.items():
                spool.write(raw_bytes(tensor))
                shape = tuple(tensor.shape)
                self._shards[-1][key] = _Spooled(tensor.dtype, shape, self._filled, tensor.nbytes)
                self._filled += tensor.nbytes

    def finish(self, manifest: Manifest) -> None:
        text, count = manifest.to_json(), len(self._shards)
        weight_map: dict[str, str] = {}
        for index, entries in enumerate(self._shards):
            name = SINGLE_NAME if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            _write_shard(self._folder / name, self._spool(index), entries, text)
            self._spool(index).unlink()
            weight_map |= dict.fromkeys(entries, name)
        if count > 1:
            total = sum(entry.nbytes for shard in self._shards for entry in shard.values())
            document = {"metadata": {"total_size": total}, "weight_map": weight_map}
            with _appending(self._folder / INDEX_NAME) as file:
                file.write(json.dumps(document, indent=2, sort_keys=True).encode())
