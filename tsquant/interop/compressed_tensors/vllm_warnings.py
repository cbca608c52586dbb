"""Warns of exports that Transformers loads, but that vLLM 0.32 refuses or computes differently."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from tsquant.errors import warn
from tsquant.formats import Format
from tsquant.interop.compressed_tensors.vllm_layers import is_float_only, joined_key, model_type_at
from tsquant.interop.target import patterns_of
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, find_weights

# The kernels read this many columns at a time, or a multiple. Groups must nest with such a tile.
_TILE = 64
# On Hopper, vLLM unpacks symmetric integers in runs of this many, and takes no shorter last run.
SYMMETRIC_COLUMNS = 32


class _Problem(NamedTuple):
    description: str
    remedy: str


def is_packed_integer(format: Format) -> bool:
    return format.element == "int" and format.activations != "int8"


def codes_in_whole_words(format: Format) -> int:
    """Returns the fewest codes that fill whole int32 words. vLLM's kernels take no padded word."""
    return 32 // math.gcd(32, format.bits)


def _layer_problem(weight: Weight, format: Format) -> _Problem | None:
    place = weight.places[0]
    kind = model_type_at(place)
    if kind in ("mamba", "falcon_mamba"):
        return _Problem("vLLM cannot load a quantized Mamba layer", "use the float model")
    if is_float_only(weight):
        return _Problem("vLLM loads this layer only as floats", "leave it float")
    is_reordered = kind == "bloom" and place.module_name.endswith("query_key_value")
    if is_reordered and (is_packed_integer(format) or format.outer_scale):
        return _Problem(
            "vLLM reorders this layer's rows, which fails for this format", "use format='fp8'"
        )
    return None


def _experts_problem(weight: Weight, format: Format) -> _Problem | None:
    if weight.value.ndim != 3:
        return None
    if format.element == "e4m3" and format.activations != "fp8":
        return _Problem("vLLM refuses fp8 experts without fp8 activations", "add activations='fp8'")
    if format.element == "int" and format.group_size == "row":
        return _Problem(
            "vLLM refuses integer experts with one scale for each row, at least on Hopper",
            "give them a group_size such as 32",
        )
    return None


def _format_problem(weight: Weight, format: Format) -> _Problem | None:
    size, (rows, columns) = format.group_size, weight.value.shape[-2:]
    if format.scale_type == "e8m0":
        gpus = "Hopper and Blackwell" if format.bits == 4 else "Blackwell"
        return _Problem(
            f"vLLM also rounds the activations of {format.name} on {gpus}, which is less accurate",
            f"prefer format={'nvfp4' if format.bits == 4 else 'fp8'!r}",
        )
    if format.element == "e4m3" and size != "row":
        return _Problem("vLLM refuses fp8 in groups", "use group_size='row'")
    if not is_packed_integer(format):
        return None
    if size != "row" and size % _TILE and _TILE % size:
        return _Problem(
            f"vLLM has no kernel for groups of {size}", "use a group_size that is a power of two"
        )
    step = codes_in_whole_words(format)
    if columns % step:
        return _Problem(
            f"vLLM's kernels for {format.bits} bits take only a multiple of {step} inputs",
            "use more bits, or leave it float",
        )
    if not format.zero_point and columns % SYMMETRIC_COLUMNS:
        return _Problem(
            f"vLLM takes symmetric integers only for a multiple of {SYMMETRIC_COLUMNS} inputs, "
            "at least on Hopper",
            "add zero_point='int'" if weight.value.ndim == 2 else "use fp8 weights and activations",
        )
    if format.zero_point and rows % step:
        return _Problem(
            f"vLLM misreads {format.bits}-bit zero points except for a multiple of {step} outputs",
            "use zero_point=None",
        )
    return None


def _traits(weight: Weight, format: Format | None) -> Hashable:
    """Returns what the parts of a joined layer must have in common."""
    if format is None:
        return None
    value, tensor_scale = weight.value, None
    if isinstance(value, QuantizedTensor) and format.outer_scale and not value.is_meta:
        tensor_scale = value._components()["outer_scale"].item()
    activations = format.activations if format.activations in ("int8", "fp8") else None
    layout = format.element, format.bits, format.group_size, format.zero_point
    return layout, format.scale_type == "e8m0", activations, tensor_scale


def _problems(
    model: nn.Module, planned: Mapping[Weight, Format]
) -> Iterator[tuple[list[Weight], _Problem]]:
    formats = {weight.name: format for weight, format in planned.items()}
    first: dict[Hashable, tuple[Weight, Hashable]] = {}
    for weight in find_weights(model):
        value = weight.value
        format = value.format if isinstance(value, QuantizedTensor) else formats.get(weight.name)
        if format and (
            problem := _layer_problem(weight, format)
            or _experts_problem(weight, format)
            or _format_problem(weight, format)
        ):
            yield [weight], problem
        if value.ndim == 2:
            traits = _traits(weight, format)
            other, expected = first.setdefault(joined_key(weight), (weight, traits))
            if traits != expected:
                problem = _Problem(
                    "vLLM and SGLang join these into one layer, but they differ in format or in "
                    "nvfp4's tensor scale",
                    "quantize them together, in one format and with target='compressed-tensors'",
                )
                yield [other, weight], problem


def warn_of_vllm_problems(model: nn.Module, planned: Mapping[Weight, Format]) -> None:
    """Warns once for each kind of problem. `planned` has the formats of weights still to round."""
    found: dict[_Problem, list[Weight]] = {}
    for weights, problem in _problems(model, planned):
        found.setdefault(problem, []).extend(weights)
    for (description, remedy), weights in found.items():
        names = patterns_of(*weights)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warn(
            f"{', '.join(names[:3])}{more}: {description}. Transformers is not affected. "
            f"To serve the model in vLLM, {remedy}."
        )
