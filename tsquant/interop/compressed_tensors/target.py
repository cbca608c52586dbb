"""The compressed-tensors target: which weights and formats vLLM and SGLang can load exactly."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from tsquant.checkpoint.atomic import is_vacant
from tsquant.formats import FORMATS, Activations, Format
from tsquant.formats.format import GroupSize, ScaleType
from tsquant.interop.compressed_tensors.vllm_layers import is_float_only, joined_key
from tsquant.interop.compressed_tensors.vllm_warnings import (
    SYMMETRIC_COLUMNS,
    codes_in_whole_words,
    is_packed_integer,
    warn_of_vllm_problems,
)
from tsquant.interop.huggingface import fusable_stacks
from tsquant.interop.target import Target, Unsupported, patterns_of, skip_option
from tsquant.weights import Weight, role_of

_HALF_TYPES: dict[torch.dtype, ScaleType] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_SERVED_GROUPS = (32, 64, 128)


def has_float_scales(format: Format) -> bool:
    return format.scale_type in ("float16", "bfloat16", "float32") and not format.outer_scale


def standard_name(format: Format) -> str | None:
    """Returns the name of the MX or NVFP4 format that `format` is, ignoring its group size."""
    for name in ("mxfp4", "mxfp8", "nvfp4"):
        standard = FORMATS[name]
        same = replace(format, name=name, group_size=standard.group_size, activations="auto")
        if same == standard:
            return name
    return None


def _unsupported_activation(format: Format) -> Unsupported | None:
    if (kind := format.activations) not in ("int8", "fp8"):
        return None
    layout = (format.element, format.bits, format.group_size, format.zero_point)
    if layout == (FORMATS[kind].element, 8, "row", None) and has_float_scales(format):
        return None
    return Unsupported(
        f"{kind} activations are served with symmetric {kind} weights and one scale for each row",
        f"format={kind!r}, group_size='row', or else activations='auto'",
    )


def _suits_experts(format: Format) -> bool:
    is_packed = is_packed_integer(format) and not format.zero_point
    is_fp8 = (format.element, format.group_size) == ("e4m3", "row")
    return has_float_scales(format) and (is_packed or is_fp8)


def _experts_scheme(format: Format) -> Hashable:
    return format.element, format.bits, format.group_size, format.activations == "fp8"


def _overriding(stacks: Collection[Weight], format: Format) -> str:
    """Returns the text of an option that gives all experts one format, close to `format`."""
    width = math.gcd(*(stack.value.shape[-1] for stack in stacks))
    size = next((each for each in _SERVED_GROUPS if not width % each), "row")
    choice = {"format": f"int{format.bits}", "group_size": size}
    plain = choice | {"zero_point": None, "activations": "auto"}
    return f"overrides={dict.fromkeys(patterns_of(*stacks), plain)!r}"


def _shared_width(weight: Weight) -> int:
    """Returns the width that a group size must divide. A module's expert stacks share one."""
    if weight.value.ndim == 2:
        return weight.value.shape[-1]
    stacks = weight.places[0].module.parameters(recurse=False)
    return math.gcd(*(stack.shape[-1] for stack in stacks if stack.ndim == 3))


class CompressedTensors(Target):
    name = "compressed-tensors"

    def check_destination(self, path: Path) -> None:
        if not is_vacant(path):
            raise FileExistsError(f"{path} exists and is not an empty folder; choose a new one")

    def check_model(self, model: nn.Module) -> None:
        if any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
            raise ValueError(
                "Llama 4 cannot be exported to compressed-tensors, whose readers expect its "
                "experts in another form even if they are float"
            )

    def check_all_weights(
        self, model: nn.Module, formats: Mapping[Weight, Format], budgeted: Collection[Weight] = ()
    ) -> None:
        self._check_experts(model, formats, budgeted)
        warn_of_vllm_problems(model, formats)

    def _check_experts(
        self, model: nn.Module, formats: Mapping[Weight, Format], budgeted: Collection[Weight]
    ) -> None:
        stacks = {weight: format for weight, format in formats.items() if weight.value.ndim == 3}
        fusable = fusable_stacks(model) if stacks else ()
        if loose := [w for w in stacks if w.name not in fusable or role_of(w).transposed]:
            reason = "it holds each expert as a layer, and Transformers cannot fuse this model's"
            raise self.unsupported_error(
                loose[0], stacks[loose[0]], Unsupported(reason, skip_option(*loose))
            )
        for weight, format in stacks.items():
            first = next(iter(stacks))
            if not _suits_experts(format):
                reason = "Transformers reads experts only as packed symmetric integers, or row fp8"
            elif (weight in budgeted) != (first in budgeted) or (
                _experts_scheme(format) != _experts_scheme(stacks[first])
            ):
                reason = f"all experts have one format, and that of {first.name} differs"
            else:
                continue
            raise self.unsupported_error(
                weight, format, Unsupported(reason, _overriding(stacks, format))
            )

    def why_unsupported(self, weight: Weight, format: Format) -> Unsupported | None:
        return (
            self._unsupported_place(weight)
            or self.unsupported_layout(format)
            or self._unsupported_element(format)
            or self._unsupported_group(weight.value.shape[-1 - role_of(weight).transposed], format)
            or _unsupported_activation(format)
        )

    def _unsupported_place(self, weight: Weight) -> Unsupported | None:
        role = role_of(weight)
        if role.is_embedding and (len(weight.places) > 1 or not role.is_head):
            return Unsupported("its readers expect float embeddings", "embeddings=None")
        if len(weight.places) > 1:
            return Unsupported("it has no tied quantized weights", skip_option(weight))
        if weight.value.ndim == 3 and role.is_known:
            return None  # `check_all_weights` checks experts.
        (place,) = weight.places
        if not isinstance(place.module, nn.Linear) or place.leaf != "weight":
            reason = f"it quantizes nn.Linear, and this is in a {type(place.module).__name__}"
            return Unsupported(reason, skip_option(weight))
        return None

    def _unsupported_element(self, format: Format) -> Unsupported | None:
        if format.zero_point == "float":
            return Unsupported("its zero points are integers", "zero_point='int'")
        if standard_name(format) or (has_float_scales(format) and not format.levels):
            return None
        return Unsupported(
            f"it has no type that matches {format.name}", f"format='int{format.bits}'"
        )

    def _unsupported_group(self, columns: int, format: Format) -> Unsupported | None:
        name, size = standard_name(format), format.group_size
        if name and size != (standard := FORMATS[name].group_size):
            return Unsupported(f"its {name} has groups of {standard}", f"group_size={standard}")
        if size != "row" and columns % size:
            fitting = next((each for each in (128, 64, 32, 16) if not columns % each), "row")
            if format.element == "e4m3" and not name:
                fitting = "row"  # vLLM has no fp8 in groups.
            option = f"group_size={fitting!r}" + (f" and format='int{format.bits}'" if name else "")
            if columns % SYMMETRIC_COLUMNS and (name or is_packed_integer(format)):
                option += " and zero_point='int'"
            return Unsupported(f"{columns} inputs are not whole groups of {size}", option)
        return None

    def with_export_scales(self, weight: Weight, format: Format) -> Format:
        # Engines cast scales to the model's dtype, which is exact if that dtype is float32.
        if has_float_scales(format) and weight.value.dtype in _HALF_TYPES:
            return replace(format, scale_type=_HALF_TYPES[weight.value.dtype])
        return format

    def why_left_float(self, weight: Weight) -> str | None:
        return "vLLM loads it only as floats" if is_float_only(weight) else None

    def candidate_formats(self, weight: Weight, activations: Activations) -> list[Format]:
        """Lists the bit widths and group sizes for which vLLM and SGLang have kernels."""
        width, is_stack = _shared_width(weight), weight.value.ndim == 3
        sizes: list[GroupSize] = [size for size in _SERVED_GROUPS if not width % size]
        narrow, wide = FORMATS["int4"], FORMATS["int8"]
        formats = [replace(each, group_size=size) for each in (narrow, wide) for size in sizes]
        is_packed = activations != "int8"
        if not (is_packed and is_stack and sizes):  # On Hopper, vLLM needs groups for experts.
            needs_zero_point = is_packed and not is_stack and width % SYMMETRIC_COLUMNS
            formats += [
                replace(each, group_size="row", zero_point="int" if needs_zero_point else None)
                for each in (narrow, wide)
                if each is wide or not width % codes_in_whole_words(each)
            ]
        return [self.with_export_scales(weight, format) for format in formats]

    def shared_format_key(self, weight: Weight) -> Hashable:
        return ("experts", _shared_width(weight)) if weight.value.ndim == 3 else joined_key(weight)


COMPRESSED_TENSORS = CompressedTensors()
