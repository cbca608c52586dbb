"""Writes and verifies the SHA-256 hashes in a checkpoint's headers (docs/reference/checkpoint.md).

Every shard (one file of a checkpoint) lists the hashes of all tensors. So comparing headers tells
whether shards belong together, and only a search for damage has to read the data.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from tsquant.checkpoint.manifest import METADATA_KEY, Manifest
from tsquant.errors import CheckpointError

HASHES_KEY = "tsquant_sha256"
CHUNK_BYTES = 1 << 23
_MOST_LISTED = 10


class Verified(NamedTuple):
    hash: str | None  # The algorithm's name, or None if the checkpoint has no hashes.
    tensors: int = 0
    nbytes: int = 0


def raw_bytes(tensor: Tensor) -> memoryview:
    """Returns the bytes of a contiguous tensor. Nothing is copied if it is on the CPU."""
    # A tensor of one element counts as contiguous with any stride, but `view` needs a stride of 1.
    return tensor.cpu().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def hash_tensors(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {key: hashlib.sha256(raw_bytes(tensor)).hexdigest() for key, tensor in tensors.items()}


def header_metadata(manifest: Manifest, hashes: Mapping[str, str]) -> dict[str, str]:
    text = manifest.to_json()
    document = {"metadata": hashlib.sha256(text.encode()).hexdigest(), "tensors": hashes}
    listing = json.dumps(document, separators=(",", ":"), sort_keys=True)
    return {METADATA_KEY: text, HASHES_KEY: listing}


def require_one_save(headers: Mapping[Path, Mapping[str, str]]) -> None:
    """Refuses a shard whose metadata differs from that of most shards."""
    saves: dict[tuple[str | None, str | None], list[Path]] = {}
    for path, metadata in headers.items():
        saves.setdefault((metadata.get(METADATA_KEY), metadata.get(HASHES_KEY)), []).append(path)
    if len(saves) > 1:
        most, *others = sorted(saves.values(), key=len, reverse=True)
        foreign = ", ".join(path.name for paths in others for path in paths)
        rest = most[0].name if len(most) == 1 else f"the other {len(most)} shards"
        raise CheckpointError(
            f"{most[0].parent}: the tsquant metadata of {foreign} differs from that of {rest}, so "
            "they come from different saves. Copy or download the whole checkpoint again."
        )


def _read_header(file: BinaryIO) -> dict[str, Any]:
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))


def _hash_file(path: Path) -> Iterator[tuple[str, str, int]]:
    """Yields the key, hash and size of each tensor, reading one chunk at a time."""
    with path.open("rb") as file:
        header = _read_header(file)
        del header["__metadata__"]
        # safetensors allows no gap between tensors, so this reads the file from front to back.
        for (start, end), key in sorted((e["data_offsets"], key) for key, e in header.items()):
            digest = hashlib.sha256()
            for done in range(start, end, CHUNK_BYTES):
                digest.update(file.read(min(CHUNK_BYTES, end - done)))
            yield key, digest.hexdigest(), end - start


def verify(paths: Sequence[Path]) -> Verified:
    """Compares the data with its hashes, in files that `open_checkpoint` has accepted."""
    with paths[0].open("rb") as file:
        metadata = _read_header(file)["__metadata__"]
    if HASHES_KEY not in metadata:
        return Verified(None)
    try:
        document = json.loads(metadata[HASHES_KEY])
        metadata_hash, expected = document["metadata"], {**document["tensors"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CheckpointError(f"{paths[0]} is damaged: its list of hashes is not valid") from None
    if metadata_hash != hashlib.sha256(metadata[METADATA_KEY].encode()).hexdigest():
        raise CheckpointError(f"{paths[0]} is damaged: its metadata does not match its hash")
    damaged, sizes = [], []
    for path in paths:
        for key, digest, nbytes in _hash_file(path):
            sizes.append(nbytes)
            if digest != expected.get(key):
                damaged.append(f"\n  {key!r} in {path}")
    if damaged:
        listed = damaged[:_MOST_LISTED]
        if len(damaged) > _MOST_LISTED:
            listed.append(f"\n  and {len(damaged) - _MOST_LISTED} more")
        raise CheckpointError(
            f"the checkpoint is damaged. The hash does not match for {len(damaged)} of its "
            f"{len(sizes)} tensors:{''.join(listed)}"
        )
    return Verified("sha256", len(sizes), sum(sizes))
