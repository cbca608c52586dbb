"""Writes a GGUF file, one tensor at a time. Codes may get more bits, but keep their values."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch
from torch import Tensor

from tsquant.errors import warn
from tsquant.formats import decode
from tsquant.interop.gguf.architectures import Architecture, architecture_of
from tsquant.interop.gguf.blocks import FLOAT_TYPES, InexactScales, block_type, encode_blocks
from tsquant.interop.gguf.origin import Origin
from tsquant.interop.gguf.placement import EMBEDDINGS, OUTPUT, Placement, parts_of, place_parameters
from tsquant.interop.gguf.sampling import describe_sampling
from tsquant.interop.gguf.storage import block_order, ordered
from tsquant.interop.gguf.target import GGUF
from tsquant.interop.gguf.vocabulary import describe_tokenizer
from tsquant.interop.target import Unsupported
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, find_weights

_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
# llama.cpp's tools keep these in float32 as well: routers, and the table of positions.
_SENSITIVE = ("ffn_gate_inp", "position_embd")


class _Parameter(NamedTuple):
    weight: Weight
    placement: Placement
    type: gguf.GGMLQuantizationType

    @property
    def is_quantized(self) -> bool:
        return self.type.name not in FLOAT_TYPES

    @property
    def bits(self) -> float:
        elements, nbytes = gguf.GGML_QUANT_SIZES[self.type]
        return 8 * nbytes / elements


# A tensor of the file consists of shares of parameters, each of which is given by its index.
_Shares = list[tuple[_Parameter, int]]


def _own_weights(model: Any, architecture: Architecture) -> dict[str, Weight]:
    """Returns the weights to write by their names in the architecture, which must have them all."""
    places = {place.name: weight for weight in find_weights(model) for place in weight.places}
    if buffers := sorted(model.state_dict().keys() - places.keys()):
        raise ValueError(
            f"{buffers[0]}: a GGUF file has no room for a buffer; export to 'compressed-tensors'"
        )
    weights, left_out, shapes = {}, [], architecture.shapes
    for name, weight in places.items():
        if (own := architecture.own_name(name)) is None:
            left_out.append(name)
            continue
        layer, leaf = f".{own}".split(".")[-2:]
        is_extra_bias = own not in shapes and leaf == "bias"
        if is_extra_bias and layer in architecture.optional_biases:
            expected = shapes.get(own.removesuffix("bias") + "weight", ())[:1]
        else:
            expected = shapes.get(own, ())
        if tuple(weight.value.shape) != expected:
            raise ValueError(
                f"{name}: llama.cpp's {architecture.name}, which is {architecture.class_name}, has "
                f"no such tensor of shape {list(weight.value.shape)}; "
                "export to 'compressed-tensors'"
            )
        weights[own] = weight
    if missing := [n for n in shapes if n not in weights and not architecture.is_optional(n)]:
        raise ValueError(
            f"the model lacks {missing[0]}, which llama.cpp's {architecture.name} needs"
        )
    if left_out:
        warn(
            f"llama.cpp's {architecture.name} is only {architecture.class_name}, so the file "
            f"leaves out {left_out[0]} and {len(left_out) - 1} more tensors"
        )
    return weights


def _float_matrix(weight: Weight, placement: Placement) -> Tensor:
    """Returns the values to write for a float tensor, shaped `[experts,] rows, columns`."""
    value, storage = weight.value, placement.storage
    if isinstance(value, QuantizedTensor):  # float32 holds its values exactly.
        stored = value._stored().to("cpu")
        value = decode(stored.components, stored.format, stored.matrix_shape[-1])
        value = value.mT if stored.transposed else value
    value = value.detach().cpu()
    if storage.values:
        value = storage.values.to_file(value.float())
    return (value.mT if storage.transposed else value).reshape(placement.matrix_shape)


def _type_name(weight: Weight, placement: Placement, origin: Origin) -> str:
    value, name = weight.value, placement.names[0]
    if isinstance(value, QuantizedTensor) and not placement.is_float32:
        if value._stored().transposed != placement.storage.transposed:
            raise ValueError(
                f"{weight.name}: its groups run along its outputs, and GGUF's blocks along its "
                f"inputs. Quantize the float model with {GGUF.option}."
            )
        return str(block_type(value.format, placement.matrix_shape[-1]))
    if value.dtype not in _TYPE_NAMES:
        raise ValueError(
            f"{weight.name}: llama.cpp has no {value.dtype}; load the model in float32"
        )
    if dtype := origin.exact_dtype(name, _float_matrix(weight, placement)):
        return _TYPE_NAMES[dtype]
    is_float32 = placement.is_float32 or any(word in name for word in _SENSITIVE)
    return "F32" if is_float32 else _TYPE_NAMES[value.dtype]


def _rows_of_bytes(parameter: _Parameter) -> Tensor:
    """Returns a parameter's bytes as `[experts,] rows, bytes`, in the file's order."""
    weight, placement, kind = parameter
    value, storage, (*_, rows, columns) = weight.value, placement.storage, placement.matrix_shape
    order = ordered(storage.columns, columns) if storage.columns else None
    if isinstance(value, QuantizedTensor) and parameter.is_quantized:
        stored = value._stored().to("cpu")
        try:
            data = encode_blocks(stored)
        except InexactScales as error:
            raise GGUF.unsupported_error(weight, value.format, Unsupported(str(error))) from None
        if order is not None and value.format.permutation:
            order = stored.components["permutation"][0].argsort()[order]
    else:
        matrix = _float_matrix(weight, placement).to(FLOAT_TYPES[kind.name])
        data = matrix.contiguous().flatten().view(torch.uint8).view(*matrix.shape[:-1], -1)
    if order is not None:
        width, nbytes = gguf.GGML_QUANT_SIZES[kind]
        if (blocks := block_order(order, width)) is None:
            assert isinstance(value, QuantizedTensor)
            reason = "its columns are stored in another order than llama.cpp's"
            raise GGUF.unsupported_error(weight, value.format, Unsupported(reason))
        data = data.unflatten(-1, (-1, nbytes))[..., blocks, :].flatten(-2)
    return data[..., ordered(storage.rows, rows), :] if storage.rows else data


def _plan(model: Any, architecture: Architecture, origin: Origin) -> dict[str, _Shares]:
    """Lists the tensors of the file, with the parameters' shares that each consists of."""
    weights, tensors = _own_weights(model, architecture), dict[str, _Shares]()
    shapes = {name: tuple(weight.value.shape) for name, weight in weights.items()}
    for placement in place_parameters(architecture, shapes):
        weight = weights[placement.parameter]
        kind = gguf.GGMLQuantizationType[_type_name(weight, placement, origin)]
        for index, name in enumerate(placement.names):
            tensors[name] = [(_Parameter(weight, placement, kind), index)]
    if OUTPUT in tensors:
        is_tied = tensors[OUTPUT][0][0].weight is tensors[EMBEDDINGS][0][0].weight
        if "tie_word_embeddings" in architecture.fixed:
            architecture.require("tie_word_embeddings", is_tied, True)
        if is_tied and not architecture.needs_output:
            del tensors[OUTPUT]
    for name in origin.stacks:
        parts = parts_of(name)
        if parts and all(part in tensors for part in parts):
            shares = [share for part in parts for share in tensors[part]]
            if len({parameter.type for parameter, _ in shares}) == 1:
                tensors = {n: each for n, each in tensors.items() if n not in parts}
                tensors[name] = shares
    return tensors


def _file_type(parameters: Sequence[_Parameter]) -> int:
    """Returns `general.file_type`, which names the type that most quantized tensors have."""
    kinds = Counter(each.type.name for each in parameters if each.is_quantized)
    names = (
        f"MOSTLY_{kind}{end}" for kind, _ in kinds.most_common(1) for end in ("", "_M", "_MOE")
    )
    known = gguf.LlamaFileType.__members__
    return next((known[name] for name in names if name in known), gguf.LlamaFileType.GUESSED)


def _warn_of_widening(parameters: Sequence[_Parameter]) -> None:
    for parameter in parameters:
        value = parameter.weight.value
        # A block's scale and offset take one bit for each weight at most.
        if isinstance(value, QuantizedTensor) and value.format.bits + 1 < parameter.bits < 32:
            warn(
                f"GGUF has no type as small as {value.format}, so weights such as "
                f"{parameter.weight.name} are stored exactly as {parameter.type.name}, in "
                f"{parameter.bits:g} bits each. lut4, int5 and int8, or bits= with target='gguf', "
                "use all their room."
            )
            return


def _describe_architecture(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    for key, value in architecture.keys().items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"{architecture.name}.{key}", value, kind)


def _declare(writer: gguf.GGUFWriter, name: str, shares: _Shares) -> None:
    first = shares[0][0]
    shape = first.placement.tensor_shape(sum(each.placement.share for each, _ in shares))
    elements, nbytes = gguf.GGML_QUANT_SIZES[first.type]
    # Declare float32, so that the writer reads the shape as a count of values, not of bytes.
    floats = numpy.dtype("float32")
    writer.add_tensor_info(name, shape, floats, math.prod(shape) // elements * nbytes, first.type)


def write_gguf(model: Any, path: Path, tokenizer: Any) -> None:
    architecture = architecture_of(model)
    origin = Origin.of(architecture.config)
    tensors = _plan(model, architecture, origin)
    parameters = [parameter for shares in tensors.values() for parameter, _ in shares]
    rope_tensors = origin.rope_tensors(architecture.rope_tensors())
    # A parameter that fills two tensors is packed once.
    rows_of_bytes = lru_cache(maxsize=1)(_rows_of_bytes)
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_name(Path(model.config.name_or_path).name.removesuffix(".gguf") or path.stem)
        writer.add_file_type(_file_type(parameters))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe_architecture(writer, architecture)
        describe_tokenizer(writer, tokenizer, model)
        if model.can_generate():
            describe_sampling(writer, model.generation_config)
        for name, shares in tensors.items():
            _declare(writer, name, shares)
        for name, values in rope_tensors.items():
            writer.add_tensor_info(name, values.shape, numpy.dtype("float32"), values.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for shares in tensors.values():
            parts = [
                rows_of_bytes(each).chunk(len(each.placement.names), -2)[index]
                for each, index in shares
            ]
            data = torch.cat(parts, -2) if len(parts) > 1 else parts[0].contiguous()
            writer.write_tensor_data(data.numpy())
        for values in rope_tensors.values():
            writer.write_tensor_data(values.numpy())
    _warn_of_widening(parameters)
