"""A compressed-tensors folder, which Transformers loads and vLLM and SGLang serve."""

import copy
import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from tsquant.checkpoint import identity
from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME
from tsquant.errors import warn
from tsquant.formats import Format
from tsquant.formats.bits import pack_bits
from tsquant.integrations.exports.checking import exactly
from tsquant.integrations.transformers.traits import declare_untied
from tsquant.model.targets import TARGETS, Obstacle
from tsquant.model.targets.compressed_tensors import standard_name
from tsquant.model.weights import Weight, find_weights
from tsquant.tensor import QuantizedTensor

_TARGET = TARGETS["compressed-tensors"]
_SHARD_BYTES = 4 << 30
_STANDARD_LAYOUTS = {
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}

Quantized = Mapping[Weight, QuantizedTensor]


def _layout(format: Format) -> str:
    if name := standard_name(format):
        return _STANDARD_LAYOUTS[name]
    if format.element == "e4m3":
        return "float-quantized"
    return "int-quantized" if format.activations == "int8" else "pack-quantized"


def _scheme(format: Format) -> dict[str, Any]:
    kind = {"num_bits": format.bits, "type": "int" if format.element == "int" else "float"}
    weights = kind | {"symmetric": not format.zero_point, "dynamic": False, "strategy": "channel"}
    if format.group_size != "row":
        strategy = "tensor_group" if format.outer_scale else "group"
        weights |= {"strategy": strategy, "group_size": format.group_size}
    if standard_name(format):
        is_power = format.scale_type == "e8m0"
        weights["scale_dtype"] = str(torch.uint8 if is_power else torch.float8_e4m3fn)
    inputs = None
    if format.activations in ("int8", "fp8"):
        inputs = kind | {"symmetric": True, "dynamic": True, "strategy": "token"}
    return {"format": _layout(format), "weights": weights, "input_activations": inputs}


def _quantization_config(model: nn.Module, quantized: Quantized) -> dict[str, Any]:
    layers: dict[str, list[str]] = {}
    for weight, value in quantized.items():
        layers.setdefault(json.dumps(_scheme(value.format)), []).append(
            weight.places[0].module_name
        )
    groups = [
        json.loads(scheme) | {"targets": names if len(layers) > 1 else ["Linear"]}
        for scheme, names in layers.items()
    ]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [
            name
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, nn.Linear) and not isinstance(module.weight, QuantizedTensor)
        ],
    }


def _words(stream: Tensor) -> Tensor:
    """Both libraries pack a row as one little-endian stream of bits."""
    padded = F.pad(stream, (0, -stream.shape[-1] % 4))
    return padded.flatten().clone().view(torch.int32).view(len(stream), -1)


def _layer_tensors(weight: Weight, value: QuantizedTensor) -> dict[str, Tensor]:
    """By what follows `weight` in their keys."""
    format, parts = value.format, {name: part.cpu() for name, part in value._components().items()}
    codes, scale, layout = parts["qdata"], parts["scale"], _layout(format)
    if format.scale_type == "e4m3":
        scale = scale.view(torch.float8_e4m3fn)
    elif format.scale_type != "e8m0":
        scale = exactly(scale, value.dtype, weight, _TARGET)
    tensors = {"_scale": scale}
    if format.element == "e4m3":
        tensors[""] = codes.view(torch.float8_e4m3fn)
    elif format.levels:
        tensors["_packed"] = codes
    elif layout == "int-quantized":
        tensors[""] = (codes ^ 0x80).view(torch.int8)
    else:
        tensors |= {"_packed": _words(codes), "_shape": torch.tensor(value.shape, device="cpu")}
    if format.zero_point:
        if int(parts["zero_point"].amax()) >> format.bits:
            reason = f"a zero point takes more than {format.bits} bits"
            raise _TARGET.refusal(weight, format, Obstacle(reason))
        tensors["_zero_point"] = _words(pack_bits(parts["zero_point"].T, format.bits)).T
    if format.outer_scale:
        tensors["_global_scale"] = 1 / parts["outer_scale"].flatten()
    return tensors


def _tensors(model: Any, quantized: Quantized) -> Iterator[tuple[str, Tensor]]:
    state, by_name = model.state_dict(keep_vars=True), {w.name: w for w in quantized}
    for name, tensor in state.items():
        source = state.get(model.all_tied_weights_keys.get(name))
        if name in by_name:
            for suffix, part in _layer_tensors(by_name[name], tensor).items():
                yield name + suffix, part.contiguous()
        elif name not in (model._keys_to_ignore_on_save or ()) and (
            source is None or identity(source) != identity(tensor)
        ):
            yield name, tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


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


def _warn_of_unlike_neighbours(model: nn.Module) -> None:
    first: dict[Hashable, tuple[str, object]] = {}
    for weight in find_weights(model):
        value, traits = weight.value, None
        if value.ndim != 2:
            continue
        if isinstance(value, QuantizedTensor):
            outer = value._components()["outer_scale"].item() if value.format.outer_scale else None
            traits = (_scheme(value.format), outer)
        name, expected = first.setdefault(_TARGET.bundle(weight), (weight.name, traits))
        if traits != expected:
            warn(
                f"{name} and {weight.name} differ in format, or in nvfp4's tensor scale. "
                "Transformers loads that, but vLLM and SGLang join the two into one layer. "
                "To serve the model there, give both one format other than nvfp4."
            )
            return


def _warn_of_new_names(model: Any) -> None:
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    for undo in (each.reverse_transform() for each in conversions):
        for name in model.state_dict():
            if undo.rename_source_key(name)[0] != name:
                warn(
                    f"the export has Transformers' present names, such as {name}, and not those of "
                    "the original checkpoint. Transformers loads it, but vLLM and SGLang may not."
                )
                return


def write_compressed_tensors(model: Any, folder: Path, tokenizer: Any) -> None:
    quantized = {w: w.value for w in find_weights(model) if isinstance(w.value, QuantizedTensor)}
    folder.mkdir()
    _write_weights(_tensors(model, quantized), folder)
    config = copy.deepcopy(model.config)
    config.quantization_config = _quantization_config(model, quantized)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is not None and identity(head) != identity(model.get_input_embeddings().weight):
        declare_untied(config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    _warn_of_unlike_neighbours(model)
    _warn_of_new_names(model)
