"""Writes a model as a compressed-tensors folder: its weight files, configs and tokenizer."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.checkpoint.shards import ShardWriter
from tsquant.errors import warn
from tsquant.formats import StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.interop.compressed_tensors import write_config
from tsquant.interop.compressed_tensors.names import OriginalNames
from tsquant.interop.compressed_tensors.target import COMPRESSED_TENSORS
from tsquant.interop.huggingface import declare_untied
from tsquant.interop.target import Unsupported
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, find_weights, identity


def _words(stream: Tensor) -> Tensor:
    """Views rows of bytes as int32 words. Both layouts pack a row as little-endian bits."""
    padded = F.pad(stream, (0, -stream.shape[-1] % 4))
    return padded.flatten().clone().view(torch.int32).view(len(stream), -1)


def _layer_tensors(weight: Weight, stored: StoredWeight) -> dict[str, Tensor]:
    """Returns the tensors of `stored`, which is `weight` or a layer cut from it, by key suffix."""
    format, components = stored.format, stored.components
    codes, scale = components["qdata"], components["scale"]
    if format.scale_type == "e4m3":
        scale = scale.view(torch.float8_e4m3fn)
    elif format.scale_type != "e8m0":
        dtype = weight.value.dtype
        remark = "" if dtype == torch.float32 else " (but none if the model is loaded in float32)"
        scale = COMPRESSED_TENSORS.cast_scales(weight, format, scale, dtype, remark)
    tensors = {"_scale": scale}
    if format.element == "e4m3":
        tensors[""] = codes.view(torch.float8_e4m3fn)
    elif format.levels:
        tensors["_packed"] = codes
    elif write_config.layout_of(format) == "int-quantized":
        tensors[""] = (codes ^ 0x80).view(torch.int8)  # Flipping the top bit subtracts 128.
    else:
        tensors |= {"_packed": _words(codes), "_shape": torch.tensor(stored.shape, device="cpu")}
    if format.zero_point:
        if int(components["zero_point"].amax()) >= 2**format.bits:
            reason = f"a zero point takes more than {format.bits} bits"
            raise COMPRESSED_TENSORS.unsupported_error(weight, format, Unsupported(reason))
        tensors["_zero_point"] = _words(pack_bits(components["zero_point"].T, format.bits)).T
    if format.outer_scale:
        tensors["_global_scale"] = 1 / components["outer_scale"].flatten()
    return tensors


def _write_weights(model: Any, keys: Mapping[str, str], names: OriginalNames, folder: Path) -> None:
    state, weights = model.state_dict(keep_vars=True), {w.name: w for w in find_weights(model)}
    shards = ShardWriter(folder)
    for name, tensor in state.items():
        source = state.get(model.all_tied_weights_keys.get(name))
        is_tied = source is not None and identity(source) == identity(tensor)
        if isinstance(tensor, QuantizedTensor):
            layers = [(keys[name], tensor)] if name in keys else names.layers_of(name, tensor)
            for key, layer in layers:
                parts = _layer_tensors(weights[name], layer._stored().to("cpu"))
                shards.add({key + suffix: part.contiguous() for suffix, part in parts.items()})
        elif not is_tied and name not in (model._keys_to_ignore_on_save or ()):
            shards.add({keys[name]: tensor.detach().cpu().contiguous()})
    shards.finish()


def write_compressed_tensors(model: Any, folder: Path, tokenizer: Any) -> None:
    names, keys = OriginalNames(model), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_quantized = isinstance(tensor, QuantizedTensor)
        if not (is_quantized and tensor.ndim == 3):  # A stack gets a key for each of its layers.
            keys[name] = names.key_of(name, is_quantized)
    config = copy.deepcopy(model.config)
    config.quantization_config = write_config.quantization_config(model, keys)
    folder.mkdir()
    _write_weights(model, keys, names, folder)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is not None and identity(head) != identity(model.get_input_embeddings().weight):
        declare_untied(config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if names.kept:
        warn(
            f"the export has Transformers' present name {names.kept[0]}, and not that of the "
            "original checkpoint. Transformers loads it, but vLLM and SGLang may not."
        )
