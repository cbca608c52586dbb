"""Reads a GGUF file as a Transformers config and its parameters, without rounding a weight."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import dropwhile
from typing import Any, NamedTuple

import gguf
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from tsquant.errors import CheckpointError, naming, warn
from tsquant.formats import StoredWeight
from tsquant.interop.gguf.architectures import ARCHITECTURES, Architecture, find_architecture
from tsquant.interop.gguf.architectures.base import Contents
from tsquant.interop.gguf.blocks import FLOAT_TYPES, READABLE_TYPES, decode_tensor
from tsquant.interop.gguf.container import GgufFile
from tsquant.interop.gguf.keys import Keys
from tsquant.interop.gguf.origin import Origin
from tsquant.interop.gguf.placement import EMBEDDINGS, OUTPUT, Placement, parts_of, place_parameters
from tsquant.interop.gguf.rope import ROPE_TENSORS
from tsquant.interop.gguf.storage import block_order, ordered

_MAX_ROPE_BYTES = 2**20


class _Source(NamedTuple):
    """Some rows of a tensor in the file."""

    name: str
    shape: tuple[int, ...]  # This is the shape that the whole tensor must have.
    rows: slice


_Plan = list[tuple[Placement, list[_Source]]]


def _block_of(name: str) -> int:
    """Returns the number of the block that a tensor belongs to, or -1."""
    match = re.match(r"blk\.([0-9]{1,9})\.", name)
    return int(match[1]) if match else -1


def _check_outline(file: GgufFile, keys: Keys) -> None:
    """Refuses a file that cannot hold a model, before anything of the claimed size is made."""
    if rotation := next((key for key in file.metadata if key.startswith("prism.")), None):
        raise ValueError(f"its weights are rotated, as {rotation!r:.80} says, which is not undone")
    if EMBEDDINGS not in file.tensors or len(file.tensors[EMBEDDINGS].shape) != 2:
        raise ValueError(f"it has no matrix {EMBEDDINGS}, so it is not a whole model")
    for name, info in file.tensors.items():
        if info.type not in READABLE_TYPES:
            raise ValueError(
                f"tensor {name!r} has the type {info.type}, and only {', '.join(READABLE_TYPES)} "
                "can be read"
            )
    blocks = len({*map(_block_of, file.tensors)} - {-1})
    # A file may leave out the blocks that draft tokens.
    if keys.count("block_count") > blocks + keys.count("nextn_predict_layers", 0, least=0):
        raise keys.invalid("block_count", f"the file has tensors for {blocks} blocks")


def _read_rope_tensors(file: GgufFile) -> dict[str, Tensor]:
    tensors = {}
    for name in file.tensors.keys() & set(ROPE_TENSORS):
        if file.tensors[name].type != "F32" or file.tensors[name].nbytes > _MAX_ROPE_BYTES:
            raise ValueError(f"{name} must be a short vector of F32")
        tensors[name] = file.read(name).view(torch.float32)
    return tensors


def _find_sources(file: GgufFile, placements: Mapping[str, Placement]) -> dict[str, _Source]:
    """Finds each tensor that `placements` names, by itself or inside a stack."""
    sources = {}
    for name in file.tensors:
        parts = [name] if name in placements else parts_of(name)
        if not parts or not all(part in placements and part not in sources for part in parts):
            continue
        total, first = sum(placements[part].share for part in parts), 0
        for part in parts:
            rows = slice(first, first := first + placements[part].share)
            sources[part] = _Source(name, placements[part].tensor_shape(total), rows)
    return sources


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """GGML gives every tensor four axes, so its tools drop leading axes of length 1."""
    return tuple(dropwhile((1).__eq__, shape))


def _check_sources(file: GgufFile, placement: Placement, sources: list[_Source]) -> None:
    for name, shape, _ in sources:
        info = file.tensors[name]
        if _without_leading_ones(info.shape) != _without_leading_ones(shape):
            raise ValueError(
                f"tensor {name} has the shape {list(info.shape)}, and the metadata calls for "
                f"{list(shape)}"
            )
        if placement.is_float32 and info.type not in FLOAT_TYPES:
            raise ValueError(f"tensor {name} has the type {info.type}, and must be float")
    if len({file.tensors[source.name].type for source in sources}) > 1:
        listed = " and ".join(f"{name} is {file.tensors[name].type}" for name, *_ in sources)
        raise ValueError(f"{placement.parameter} is one tensor in the model, but {listed}")


def _plan(file: GgufFile, architecture: Architecture) -> _Plan:
    """Matches the model's parameters with the file's tensors, of which none may be left over."""
    config, placements = architecture.config, place_parameters(architecture, architecture.shapes)
    if config.tie_word_embeddings:
        placements = [each for each in placements if each.names != (OUTPUT,)]
    wanted = {name: placement for placement in placements for name in placement.names}
    found = _find_sources(file, wanted)
    used = {source.name for source in found.values()} | architecture.rope_tensors().keys()
    drafts = range(config.num_hidden_layers, file.metadata[f"{architecture.name}.block_count"])
    if unused := [n for n in file.tensors if n not in used and _block_of(n) not in drafts]:
        raise ValueError(
            f"it has the tensor {unused[0]!r}, for which {architecture.class_name} has no place"
        )
    if missing := [name for name in wanted if name not in found]:
        raise ValueError(f"it lacks the tensor {missing[0]}")
    plan = [(placement, [found[name] for name in placement.names]) for placement in placements]
    for placement, sources in plan:
        _check_sources(file, placement, sources)
    return plan


def _make_config(kind: type[Architecture], settings: dict[str, Any]) -> Any:
    config_class = transformers.CONFIG_MAPPING[kind.model_type]
    settings = {config_class.attribute_map.get(name, name): v for name, v in settings.items()}
    # A class's own token ids belong to one published vocabulary.
    tokens: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    try:
        return config_class(architectures=[kind.class_name], **tokens, **settings)
    except StrictDataclassError as error:
        raise ValueError(f"Transformers refuses its settings: {error.__cause__ or error}") from None


def _origin(file: GgufFile, plan: _Plan, rope_tensors: Mapping[str, Tensor]) -> Origin:
    float_types, stacks = {}, set()
    for placement, sources in plan:
        for name, source in zip(placement.names, sources, strict=True):
            kind = file.tensors[source.name].type
            if kind in FLOAT_TYPES and not (placement.is_float32 and kind == "F32"):
                float_types[name] = kind
            if source.name != name:
                stacks.add(source.name)
    return Origin(float_types, sorted(stacks), {n: t.tolist() for n, t in rope_tensors.items()})


def read_config(file: GgufFile) -> transformers.PretrainedConfig:
    """Returns the model's config, after checking it against every tensor's name and shape."""
    with naming(str(file.path), CheckpointError):
        if (file_type := file.metadata.get(gguf.Keys.General.TYPE, "model")) != "model":
            raise ValueError(f"it holds no model, since its general.type is {file_type!r:.80}")
        name = file.metadata.get(gguf.Keys.General.ARCHITECTURE)
        kind = find_architecture(name, has_experts=bool(file.metadata.get(f"{name}.expert_count")))
        keys = Keys(file.metadata, kind.name)
        _check_outline(file, keys)
        shapes = {name: info.shape for name, info in file.tensors.items()}
        contents = Contents(keys, shapes, _read_rope_tensors(file))
        settings = kind.read_settings(contents)
        drafts = keys.count("block_count") - settings["num_hidden_layers"]
        keys.choice("nextn_predict_layers", drafts)
        keys.refuse_unread()
        config = _make_config(kind, settings)
        _origin(file, _plan(file, kind(config)), contents.rope_tensors).note_in(config)
    if any(_block_of(name) >= config.num_hidden_layers for name in file.tensors):
        warn(f"{file.path}: its blocks that draft tokens (MTP) are not loaded")
    return config


def model_options(config: Any) -> dict[str, Any]:
    """Returns the arguments, beside the config, with which the model's class must be called."""
    return ARCHITECTURES[config.model_type](config).model_options


def _read_rows(file: GgufFile, placement: Placement, sources: list[_Source]) -> Tensor:
    """Returns a parameter's bytes as `[experts,] rows, bytes`, with rows in the model's order."""
    *experts, count, _ = placement.matrix_shape
    order, result = placement.storage.rows, None
    places = ordered(order or torch.clone, count).chunk(len(sources))
    for (name, shape, rows), place in zip(sources, places, strict=True):
        data = file.read(name).view(*experts, shape[len(experts)], -1)[..., rows, :]
        if not order and len(sources) == 1:
            return data.contiguous()
        if result is None:
            result = data.new_empty(*experts, count, data.shape[-1])
        result.index_copy_(-2, place, data)
    assert result is not None
    return result


def _read_parameter(
    file: GgufFile, placement: Placement, sources: list[_Source]
) -> Tensor | StoredWeight:
    storage, shape = placement.storage, placement.matrix_shape
    kind, data = file.tensors[sources[0].name].type, _read_rows(file, placement, sources)
    columns = None
    if storage.columns:
        columns = ordered(storage.columns, shape[-1])
        width, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        if (blocks := block_order(columns, width)) is not None:
            data, columns = data.unflatten(-1, (-1, nbytes))[..., blocks.argsort(), :], None
            data = data.flatten(-2)
    value = decode_tensor(kind, data, shape)
    if isinstance(value, StoredWeight):
        if columns is not None:  # A block spans several heads, so it keeps the file's order.
            components = value.components | {"permutation": columns.int()[None]}
            value = StoredWeight(components, replace(value.format, permutation=True), shape)
        return value.with_transposed(storage.transposed)
    if storage.values:
        value = storage.values.from_file(value.float())
    return (value.mT if storage.transposed else value).reshape(placement.shape).contiguous()


def read_tensors(
    file: GgufFile, config: Any, only: str | None = None
) -> Iterator[tuple[str, Tensor | StoredWeight]]:
    """Yields the model's parameters by name, one at a time. A tied output head is left out.

    Float tensors keep the file's dtype. `only` names a type, to which the result is limited.
    """
    with naming(str(file.path), CheckpointError):
        plan = _plan(file, ARCHITECTURES[config.model_type](config))
    for placement, sources in plan:
        if only in (None, file.tensors[sources[0].name].type):
            yield placement.parameter, _read_parameter(file, placement, sources)
