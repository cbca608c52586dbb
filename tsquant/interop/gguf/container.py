"""Opens a GGUF file, in one part or many: its metadata, and the bytes of its tensors.

gguf.GGUFReader trusts the header and takes many seconds on a large vocabulary, so the header is
parsed here. Every count is checked before anything of that size is allocated.
"""

import math
import os
import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import torch
from gguf import GGMLQuantizationType, GGUFValueType, Keys
from torch import Tensor

from tsquant.errors import CheckpointError, naming

# Each limit is three times or more what a vocabulary of 262,144 tokens or a large model needs.
_MAX_HEADER_BYTES = 2**26
_MAX_LIST_ITEMS = 2**22  # This holds for all the lists of a header together.
_MAX_ENTRIES = 2**16
_MAX_NAME_BYTES = 1024
_MAX_DIMENSIONS = 4

_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorInfo:
    """What a tensor is, and where its bytes lie."""

    type: str  # GGML's name, such as "Q4_K" or "F32".
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        elements, nbytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return self.shape[-1] // elements * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class GgufFile:
    """A GGUF file whose tensors all lie inside it. It holds no file open."""

    path: Path  # The first part, if the file is split.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        """Returns the metadata under `key`, which must have the type `kind` if it is there."""
        value = self.metadata.get(key, default)
        if key in self.metadata and type(value) is not kind:
            raise CheckpointError(f"{self.path}: {key!r} is not of the type {kind.__name__}")
        return value

    def values(self, key: str, *kinds: type) -> list[Any]:
        """Returns the list under `key`, or an empty one. Its items must be of one of `kinds`."""
        values = self.value(key, list, [])
        if values and type(values[0]) not in kinds:  # All the items of a list have one type.
            raise CheckpointError(f"{self.path}: {key!r} is not a list of {kinds[0].__name__}")
        return values

    def read(self, name: str) -> Tensor:
        """Returns a copy of a tensor's bytes, in the shape `[*shape[:-1], bytes per row]`."""
        info = self.tensors[name]
        data = torch.empty(info.nbytes, dtype=torch.uint8, device="cpu")
        with info.path.open("rb") as file:
            file.seek(info.offset)
            if file.readinto(data.numpy().data) != info.nbytes:
                raise CheckpointError(f"{info.path} has become shorter since it was opened")
        return data.view(*info.shape[:-1], info.row_bytes)


class _HeaderReader:
    """Reads the values of a header in order, and refuses those that are absurdly large."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._items_left = file, _MAX_LIST_ITEMS
        self.position, self.file_size = file.tell(), os.fstat(file.fileno()).st_size

    def _bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > self.file_size:
            raise ValueError(
                f"the header needs {self.position:,} bytes, and the file has {self.file_size:,}, "
                "so it is truncated or damaged"
            )
        if self.position > _MAX_HEADER_BYTES:
            raise ValueError(f"the header claims more than {_MAX_HEADER_BYTES:,} bytes")
        return self._file.read(count)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(code)))

    def count(self, what: str, limit: int, size: int = 8) -> int:
        if (count := int.from_bytes(self._bytes(size), "little")) > limit:
            raise ValueError(f"the header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def text(self, limit: int = _MAX_HEADER_BYTES) -> str:
        return self._bytes(self.count("bytes of text", limit)).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self.numbers("I")
        count = self.count("items in a list", self._items_left)
        self._items_left -= count
        return self._values(kind, count)

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _STRUCT_CODES:
            raise ValueError(f"its values have the unknown type {kind}")
        return list(self.numbers(_STRUCT_CODES[kind], count))


def _check_magic(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, and not the file itself; run `git lfs pull`")
    if not b"GGUF".startswith(start[:4]):
        raise ValueError(f"it is not a GGUF file, because it begins with {start[:4]!r}")


def _check_version(version: int) -> None:
    if version and not version & 0xFFFF:
        raise ValueError("it is big-endian; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise ValueError(f"it has GGUF version {version}, and only versions 2 and 3 can be read")


def _read_names(reader: _HeaderReader, count: int, what: str, read_entry: Any) -> dict[str, Any]:
    """Reads `count` entries, each of which begins with its name."""
    entries = {}
    for _ in range(count):
        name = reader.text(_MAX_NAME_BYTES)
        with naming(f"{what} {name!r}"):
            if name in entries:
                raise ValueError("it appears twice")
            entries[name] = read_entry(reader)
    return entries


def _read_layout(reader: _HeaderReader) -> tuple[str, tuple[int, ...], int]:
    """Reads a tensor's type, its shape, and its offset from the start of the data."""
    shape = reader.numbers("Q", reader.count("dimensions", _MAX_DIMENSIONS, 4))[::-1] or (1,)
    (number,), (offset,) = reader.numbers("I"), reader.numbers("Q")
    if number not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"it has GGML type {number}, which the gguf package does not know")
    kind, (block, _) = GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
    if 0 in shape:
        raise ValueError(f"its shape {list(shape)} is empty")
    if shape[-1] % block:
        raise ValueError(f"its rows of {shape[-1]:,} do not fill {kind}'s blocks of {block}")
    return kind, shape, offset


def _check_places(tensors: dict[str, TensorInfo], alignment: int, file_size: int) -> None:
    for name, info in tensors.items():
        if info.offset % alignment:
            raise ValueError(f"the offset of tensor {name!r} is no multiple of {alignment}")
        if (end := info.offset + info.nbytes) > file_size:
            raise ValueError(
                f"tensor {name!r} of shape {list(info.shape)} ends at byte {end:,}, and the file "
                f"has {file_size:,}, so it is truncated or damaged"
            )
    for first, second in pairwise(sorted(tensors, key=lambda name: tensors[name].offset)):
        if tensors[first].offset + tensors[first].nbytes > tensors[second].offset:
            raise ValueError(f"the tensors {first!r} and {second!r} overlap")


def _open_part(path: Path) -> GgufFile:
    with path.open("rb") as file, naming(str(path), CheckpointError):
        _check_magic(file.read(32))
        file.seek(4)
        reader = _HeaderReader(file)
        _check_version(*reader.numbers("I"))
        tensor_count = reader.count("tensors", _MAX_ENTRIES)
        key_count = reader.count("metadata keys", _MAX_ENTRIES)
        metadata = _read_names(reader, key_count, "key", _HeaderReader.value)
        layouts = _read_names(reader, tensor_count, "tensor", _read_layout)
        alignment = metadata.get(Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"{Keys.General.ALIGNMENT} is not a power of two")
        start = -(-reader.position // alignment) * alignment
        tensors = {
            name: TensorInfo(kind, shape, path, start + offset)
            for name, (kind, shape, offset) in layouts.items()
        }
        _check_places(tensors, alignment, reader.file_size)
    return GgufFile(path, metadata, tensors)


def is_gguf(path: Path) -> bool:
    """Tells a GGUF file by its first bytes. Ollama, for one, stores them without a suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def part_names(name: str) -> list[str]:
    """Returns the names of all the parts of the file that `name` is one part of, in order."""
    if not (match := _PART_NAME.fullmatch(name)) or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]


def _join(parts: list[GgufFile]) -> GgufFile:
    tensors: dict[str, TensorInfo] = {}
    for index, part in enumerate(parts):
        number = part.metadata.get(Keys.Split.LLM_KV_SPLIT_NO, 0)
        count = part.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or 1
        if (number, count) != (index, len(parts)):
            raise CheckpointError(
                f"{part.path} is named as part {index + 1} of {len(parts)}, and its header has "
                f"split.no={number!r:.20} and split.count={count!r:.20}. The parts of a split "
                "file must keep their names, such as model-00001-of-00002.gguf."
            )
        if twice := sorted(tensors.keys() & part.tensors.keys()):
            raise CheckpointError(f"{part.path}: tensor {twice[0]!r} is in an earlier part too")
        tensors |= part.tensors
    first = parts[0]
    expected = first.metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors))
    if len(parts) > 1 and expected != len(tensors):
        raise CheckpointError(
            f"{first.path}: its parts hold {len(tensors)} tensors, and should hold {expected!r:.20}"
        )
    return GgufFile(first.path, first.metadata, tensors)


def open_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Reads and checks the header of a GGUF file. For a split file, any part's path will do."""
    path = Path(path)
    paths = [path.with_name(name) for name in part_names(path.name)]
    if path.exists() and (missing := next((p for p in paths if not p.exists()), None)):
        raise CheckpointError(f"{path} is one of {len(paths)} parts, and {missing.name} is missing")
    return _join([_open_part(part) for part in paths])
