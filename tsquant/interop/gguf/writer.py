"""Writes the file, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy

from tsquant.errors import warn
from tsquant.interop.gguf.architecture import Architecture
from tsquant.interop.gguf.blocks import row_bytes, type_of
from tsquant.interop.gguf.sampling import describe_sampling
from tsquant.interop.gguf.vocabulary import describe_tokenizer
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, find_weights


def _nbytes(weight: Weight) -> int:
    elements, nbytes = gguf.GGML_QUANT_SIZES[type_of(weight)]
    return math.prod(weight.value.shape) // elements * nbytes


def _file_type(weights: Sequence[Weight]) -> int:
    """A label: the type that most of the quantized tensors have."""
    kinds = Counter(type_of(w).name for w in weights if isinstance(w.value, QuantizedTensor))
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
                    f"{weight.name} are stored exactly as {type_of(weight).name}, in {bits:g} bits "
                    "each. lut4, int5 and int8, or bits= with target='gguf', use all their room."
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
        del tensors["output.weight"]  # llama.cpp ties a head that is missing.
    divisors = architecture.rope_divisors()
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_name(Path(model.config.name_or_path).name or path.stem)
        writer.add_file_type(_file_type(weights))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.describe(writer)
        describe_tokenizer(writer, tokenizer, model)
        describe_sampling(writer, model.generation_config)
        # With this dtype, the writer takes a shape as that of the values, whatever their type.
        floats = numpy.dtype("float32")
        for name, weight in tensors.items():
            shape = tuple(weight.value.shape)
            writer.add_tensor_info(name, shape, floats, _nbytes(weight), type_of(weight))
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, floats, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in tensors.items():
            writer.write_tensor_data(architecture.in_row_order(name, row_bytes(weight)).numpy())
        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())
    _warn_of_widening(weights)
