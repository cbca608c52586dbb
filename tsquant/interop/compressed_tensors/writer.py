"""Writes the folder."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME
from tsquant.errors import warn
from tsquant.interop.compressed_tensors.names import OriginalNames
from tsquant.interop.compressed_tensors.write_config import (
    quantization_config,
    warn_of_unlike_neighbours,
)
from tsquant.interop.compressed_tensors.write_weights import layer_tensors
from tsquant.interop.huggingface import declare_untied
from tsquant.tensor import QuantizedTensor
from tsquant.weights import find_weights, identity

_SHARD_BYTES = 4 << 30


def _tensors(
    model: Any, keys: Mapping[str, str], names: OriginalNames
) -> Iterator[tuple[str, Tensor]]:
    state, weights = model.state_dict(keep_vars=True), {w.name: w for w in find_weights(model)}
    for name, tensor in state.items():
        source = state.get(model.all_tied_weights_keys.get(name))
        if isinstance(tensor, QuantizedTensor):
            layers = [(keys[name], tensor)] if name in keys else names.layers_of(name, tensor)
            for key, layer in layers:
                for suffix, part in layer_tensors(weights[name], layer).items():
                    yield key + suffix, part.contiguous()
        elif name not in (model._keys_to_ignore_on_save or ()) and (
            source is None or identity(source) != identity(tensor)
        ):
            plain = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            yield keys[name], plain


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    nbytes = 0
    for name, tensor in tensors:
        if shard and nbytes + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard.clear()
            nbytes = 0
        shard[name] = tensor
        nbytes += tensor.nbytes
    yield shard


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    keys, nbytes = [], 0
    for number, shard in enumerate(_shards(tensors), 1):
        save_file(shard, folder / str(number), {"format": "pt"})
        keys.append(list(shard))
        nbytes += sum(tensor.nbytes for tensor in shard.values())
    # A shard's name holds their count, which is known only now.
    files: dict[str, str] = {}
    for number, names in enumerate(keys, 1):
        file = f"model-{number:05}-of-{len(keys):05}.safetensors" if keys[1:] else SINGLE_NAME
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    if keys[1:]:
        index = {"metadata": {"total_size": nbytes}, "weight_map": files}
        (folder / INDEX_NAME).write_text(json.dumps(index, indent=2))


def write_compressed_tensors(model: Any, folder: Path, tokenizer: Any) -> None:
    names, keys = OriginalNames(model), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_quantized = isinstance(tensor, QuantizedTensor)
        if not (is_quantized and tensor.ndim == 3):  # A stack gets a key for each of its layers.
            keys[name] = names.key_of(name, is_quantized)
    config = copy.deepcopy(model.config)
    config.quantization_config = quantization_config(model, keys)
    folder.mkdir()
    _write_weights(_tensors(model, keys, names), folder)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is not None and identity(head) != identity(model.get_input_embeddings().weight):
        declare_untied(config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    warn_of_unlike_neighbours(model)
    if names.kept:
        warn(
            f"the export has Transformers' present name {names.kept[0]}, and not that of the "
            "original checkpoint. Transformers loads it, but vLLM and SGLang may not."
        )
