"""Finds the files of a tsquant checkpoint, and checks their tensors against the manifest."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tsquant.checkpoint.lazy import open_lazily
from tsquant.checkpoint.manifest import METADATA_KEY, Manifest
from tsquant.errors import CheckpointError, naming, warn
from tsquant.formats.validation import check_signatures

SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"  # diffusers has this in the place of "model".


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint, which has every tensor of its manifest in the right shape and dtype."""

    manifest: Manifest
    tensors: dict[str, Tensor]  # They are memory-mapped, so none is read until it is used.


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError("it must name files in its own folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not a valid index of shards: {error}") from None
    return names


def checkpoint_files(path: Path) -> list[Path]:
    """Returns the weight files of a `save_pretrained` folder, or `path` itself if it is a file.

    A variant, such as "fp16", is taken if the folder has no other weights.
    """
    if not path.is_dir():
        return [path]
    # If a folder has both, Transformers loads the single file, and diffusers the shards.
    theirs = (name.replace("model", DIFFUSERS_STEM) for name in (INDEX_NAME, SINGLE_NAME))
    names = (SINGLE_NAME, INDEX_NAME, *theirs)
    found = next((path / name for name in names if (path / name).exists()), None)
    if found is None:
        variants = [*path.glob("*model.safetensors.index.*.json")]
        variants = variants or [*path.glob("*model.*.safetensors")]
        found = variants[0] if len(variants) == 1 else path / SINGLE_NAME
    return [path / name for name in shard_names(found)] if found.suffix == ".json" else [found]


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


def open_checkpoint(paths: Sequence[Path]) -> Checkpoint | None:
    """Maps and checks a checkpoint's files. Returns None if tsquant did not write them."""
    # Saving shards leaves an earlier single file in place, and loaders prefer that file, so warn.
    if paths[0].name == SINGLE_NAME and any(paths[0].parent.glob("model-*-of-*.safetensors")):
        warn(f"{paths[0]} is being loaded, and not the shards beside it. Delete it if it is older.")
    with open_lazily(paths, backend="mmap") as files:
        tensors = {key: files.read(key) for key in files}
    with naming(str(paths[0] if len(paths) == 1 else paths[0].parent), CheckpointError):
        if (text := files.metadata.get(METADATA_KEY)) is None:
            if any(key.endswith("_qdata") for key in tensors):
                raise ValueError("it holds quantized components, but no tsquant metadata for them")
            return None
        manifest = Manifest.from_json(text)
        _check_keys(manifest, tensors)
    return Checkpoint(manifest, tensors)
