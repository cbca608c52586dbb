"""Reading and writing safetensors files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tsquant.checkpoint.hashes import require_one_save
from tsquant.checkpoint.manifest import METADATA_KEY, Manifest
from tsquant.errors import CheckpointError, naming, warn
from tsquant.formats.validation import check_signatures

SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """Every key that the manifest implies is there, with the right shape and dtype."""

    manifest: Manifest
    tensors: dict[str, Tensor]  # Mapped, so nothing is read until it is used.


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError("it must name files in its own folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not a valid index of shards: {error}") from None
    return names


def checkpoint_files(path: Path) -> list[Path]:
    """The file itself, or those of a `save_pretrained` folder."""
    if not path.is_dir():
        return [path]
    if (path / SINGLE_NAME).exists() or not (path / INDEX_NAME).exists():
        return [path / SINGLE_NAME]
    return [path / name for name in shard_names(path / INDEX_NAME)]


def _map_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            return tensors, file.metadata() or {}
    except (SafetensorError, RuntimeError) as error:
        raise CheckpointError(f"{path} is truncated or not a safetensors file ({error})") from None


def _check_keys(manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    described = {*manifest.quantized, *manifest.plain}
    for name, record in manifest.quantized.items():
        keys = record.component_keys(name)
        described.update(keys.values())
        found = {
            p: (tuple(tensors[k].shape), tensors[k].dtype) for p, k in keys.items() if k in tensors
        }
        with naming(repr(name)):
            check_signatures(found, record.format, record.shape)
            if name in tensors and tensors[name].numel():
                raise ValueError("it is stored both quantized and as a plain tensor")
    if missing := sorted(described - tensors.keys()):
        raise ValueError(f"the tensor {missing[0]!r} is missing")
    if extra := sorted(tensors.keys() - described):
        raise ValueError(f"the tsquant metadata does not describe the tensor {extra[0]!r}")


def _warn_of_hidden_shards(path: Path) -> None:
    """Saving shards leaves an earlier single file in place, and loaders prefer that."""
    if path.name == SINGLE_NAME and any(path.parent.glob("model-*-of-*.safetensors")):
        warn(f"{path} is being loaded, and not the shards beside it. Delete it if it is older.")


def open_checkpoint(paths: Sequence[Path]) -> Checkpoint | None:
    """None if these are ordinary files, with nothing from tsquant in them."""
    tensors: dict[str, Tensor] = {}
    _warn_of_hidden_shards(paths[0])
    shards = {path: _map_file(path) for path in paths}
    headers = {path: metadata for path, (_, metadata) in shards.items()}
    require_one_save(headers)
    for path, (shard, _) in shards.items():
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{path} holds {min(repeated)!r}, and so does another shard")
        tensors |= shard
    with naming(str(paths[0] if len(paths) == 1 else paths[0].parent), CheckpointError):
        if (text := headers[paths[0]].get(METADATA_KEY)) is None:
            if any(key.endswith("_qdata") for key in tensors):
                raise ValueError("it holds quantized components, but no tsquant metadata for them")
            return None
        manifest = Manifest.from_json(text)
        _check_keys(manifest, tensors)
    return Checkpoint(manifest, tensors)
