"""Writes a GGUF file, one tensor at a time. Codes may get more bits, but keep their values."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor

from tsquant.errors import warn
from tsquant.formats import StoredWeight
from tsquant.formats.bits import pack_bits, unpack_bits
from tsquant.formats.codec import group_parameters
from tsquant.interop.gguf.architecture import Architecture, describe_sampling
from tsquant.interop.gguf.target import BLOCK, GGUF, block_type
from tsquant.interop.gguf.vocabulary import describe_tokenizer
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, find_weights

_FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# The code that means zero in each symmetric type.
_ZERO_CODES = {"Q4_0": 8, "Q5_0": 16, "Q8_0": 0}


def _type_of(weight: Weight) -> gguf.GGMLQuantizationType:
    value = weight.value
    if isinstance(value, QuantizedTensor):
        return gguf.GGMLQuantizationType[str(block_type(value.format))]
    if value.dtype not in _FLOAT_TYPES:
        raise ValueError(
            f"{weight.name}: llama.cpp has no {value.dtype}; load the model in float32"
        )
    # llama.cpp takes norms and biases only in float32.
    return gguf.GGMLQuantizationType[_FLOAT_TYPES[value.dtype] if value.ndim > 1 else "F32"]


def _blocks(weight: Weight, stored: StoredWeight) -> Tensor:
    """Packs a weight into GGML blocks, as bytes of shape `[out, blocks, block size]`."""
    components, format, columns = stored.components, stored.format, stored.shape[1]
    kind = _type_of(weight).name
    codes = unpack_bits(components["qdata"], format.bits, columns).unflatten(1, (-1, BLOCK))
    scale, zero = group_parameters(components, format)
    groups = torch.arange(0, columns, BLOCK, device="cpu") // format.group_width(columns)

    def float16_field(values: Tensor) -> Tensor:
        cast = GGUF.cast_scales(weight, format, values, torch.float16)
        return cast[:, groups].contiguous().view(torch.uint8)

    fields = [components["scale"][:, groups, None] if kind == "MXFP4" else float16_field(scale)]
    if kind in _ZERO_CODES:
        # Bytes wrap around, which gives Q8_0 its two's complement.
        centre = format.midpoint if zero is None else zero[:, groups].to(torch.uint8)
        codes = codes - centre + _ZERO_CODES[kind]
    elif zero is not None:
        fields.append(float16_field(zero))
    if kind == "Q8_0":
        return torch.cat([*fields, codes], -1)
    if kind.startswith("Q5"):
        fields.append(pack_bits(codes >> 4, 1))  # The fifth bits have a field of their own.
    # Byte i of a block has code i in its low nibble, and code i + 16 in its high nibble.
    low, high = (codes & 15).chunk(2, -1)
    return torch.cat([*fields, low | (high << 4)], -1)


def _tensor_bytes(weight: Weight) -> Tensor:
    """Returns a weight's bytes in the file, with one row for each row of the weight."""
    value = weight.value
    if isinstance(value, QuantizedTensor):
        return _blocks(weight, value._stored().to("cpu")).flatten(1)
    value = value.detach().cpu()
    return (value if value.ndim > 1 else value.float()[:, None]).contiguous().view(torch.uint8)


def _nbytes(weight: Weight) -> int:
    elements, nbytes = gguf.GGML_QUANT_SIZES[_type_of(weight)]
    return math.prod(weight.value.shape) // elements * nbytes


def _file_type(weights: Sequence[Weight]) -> int:
    """Returns `general.file_type`, which names the type that most quantized tensors have."""
    kinds = Counter(_type_of(w).name for w in weights if isinstance(w.value, QuantizedTensor))
    ((kind, _),) = kinds.most_common(1)
    return gguf.LlamaFileType["MOSTLY_MXFP4_MOE" if kind == "MXFP4" else f"MOSTLY_{kind}"]


def _warn_of_widening(weights: Sequence[Weight]) -> None:
    for weight in weights:
        if isinstance(value := weight.value, QuantizedTensor):
            bits = 8 * _nbytes(weight) / value.numel()
            # A block's scale and offset take one bit for each weight at most.
            if bits > value.format.bits + 1:
                warn(
                    f"GGUF has no type as small as {value.format}, so weights such as "
                    f"{weight.name} are stored exactly as {_type_of(weight).name}, in {bits:g} "
                    "bits each. lut4, int5 and int8, or bits= with target='gguf', use all their "
                    "room."
                )
                return


def write_gguf(model: Any, path: Path, tokenizer: Any) -> None:
    architecture, weights = Architecture(model.config), find_weights(model)
    tensors = {
        architecture.tensor_name(place.name): weight
        for weight in weights
        for place in weight.places
    }
    if buffers := sorted(model.state_dict().keys() - {p.name for w in weights for p in w.places}):
        raise ValueError(
            f"{buffers[0]}: a GGUF file has no room for a buffer; export to 'compressed-tensors'"
        )
    if tensors.get("output.weight") is tensors["token_embd.weight"]:
        del tensors["output.weight"]  # llama.cpp uses the embedding if the head is missing.
    divisors = architecture.rope_divisors()
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_name(Path(model.config.name_or_path).name or path.stem)
        writer.add_file_type(_file_type(weights))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.describe(writer)
        describe_tokenizer(writer, tokenizer, model)
        describe_sampling(writer, model.generation_config)
        # Declare float32, so that the writer reads each shape as a count of values, not of bytes.
        floats = numpy.dtype("float32")
        for name, weight in tensors.items():
            shape = tuple(weight.value.shape)
            writer.add_tensor_info(name, shape, floats, _nbytes(weight), _type_of(weight))
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, floats, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in tensors.items():
            writer.write_tensor_data(architecture.permute_qk(name, _tensor_bytes(weight)).numpy())
        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())
    _warn_of_widening(weights)
