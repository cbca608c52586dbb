"""Says why a weight stays float. Other libraries' layers are recognized by their attributes."""

import math
import re
from itertools import pairwise
from typing import Any

from torch import nn

from tsquant.model.paging import PagedTensor
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.quantized import FLOAT_DTYPES
from tsquant.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, Place, Weight, role_at, role_of

# Below this size, padding outweighs the saving, and errors hurt most (classifier heads, gates).
_SMALLEST_SIDE = 16
# Each input of a convolution is gathered and rounded, which only this many outputs make up for.
_FEWEST_OUTPUTS = 32
# Few channels, as an image has, are slow to gather, and worth it only in a filter of this size.
_SMALLEST_THIN_FILTER = 256
# A short filter averages few rounding errors, and the first layers of a network, which have such
# filters, pass theirs on to all others. That is not worth so small a share of the model.
_SHORT_FILTER, _NEGLIGIBLE_SHARE = 128, 0.001
# This is the reason of a convolution that the `convolutions` option would quantize.
CONVOLUTION = "convolution"
_ADAPTER_NAME = re.compile(r"(^|\.)(lora_\w+|adapters?|modules_to_save|prompt_encoder)(\.|$)")
_ROUTER_NAME = re.compile(r"(^|[._])router(_gate)?(\.|$)")


def why_impossible(weight: Weight) -> str | None:
    """Returns the reason why no option can quantize this weight, if there is one."""
    value = weight.value
    if value.ndim < 2:
        return "not a matrix"
    modules = [place.module for place in weight.places]
    if any(isinstance(module, TRANSPOSED_CONVOLUTIONS) for module in modules):
        return "transposed convolution"
    is_convolution = any(isinstance(module, CONVOLUTIONS) for module in modules)
    if is_convolution and not all(role_at(place).is_convolution for place in weight.places):
        return "unknown use in a convolution"
    if (value.ndim > 3 and not is_convolution) or not value.numel():
        return "not a matrix"
    if value.dtype not in FLOAT_DTYPES:
        return f"has dtype {value.dtype}"
    if type(value) not in (nn.Parameter, QuantizedTensor, PagedTensor):
        return f"is a {type(value).__name__}"
    if value.is_sparse:
        return "sparse"
    if any(getattr(place.module, "max_norm", None) is not None for place in weight.places):
        return "max_norm rewrites it"
    if len({role.transposed for role in map(role_at, weight.places) if role.is_known}) > 1:
        return "tied to its own transpose"
    return None


def _is_adapter(place: Place) -> bool:
    return bool(_ADAPTER_NAME.search(place.name)) or any(
        child.rpartition(".")[2] in getattr(parent, "adapter_layer_names", ())
        for (_, parent), (child, _) in pairwise(place.lineage)
    )


def _is_router(place: Place) -> bool:
    return bool(_ROUTER_NAME.search(place.name)) or any(
        child.rpartition(".")[2] == "gate" and hasattr(parent, "experts")
        for (_, parent), (child, _) in pairwise(place.lineage)
    )


def _is_kept_in_float32(place: Place) -> bool:
    return any(
        f".{kept}." in f".{place.name}."
        for _, ancestor in place.lineage
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for kept in getattr(ancestor, attribute, None) or ()
    )


def _is_never_saved(place: Place) -> bool:
    return any(
        place.name.removeprefix(f"{name}.") in (getattr(owner, "_keys_to_ignore_on_save", ()) or ())
        for name, owner in place.lineage
    )


def _why_no_gain(weight: Weight) -> str | None:
    """Returns the reason, if any, why quantizing a convolution would save little and be slow."""
    convolution: Any = weight.places[0].module
    filters, channels, *_ = shape = weight.value.shape
    if channels == 1 and convolution.groups > 1:
        return "depthwise convolution"
    is_thin = channels < _SMALLEST_SIDE and math.prod(shape[1:]) < _SMALLEST_THIN_FILTER
    if is_thin or filters // convolution.groups < _FEWEST_OUTPUTS:
        return "narrow convolution"
    if math.prod(shape[1:]) < _SHORT_FILTER:
        _, model = weight.places[0].lineage[0]
        if shape.numel() < _NEGLIGIBLE_SHARE * sum(each.numel() for each in model.parameters()):
            return "negligible convolution"
    return None


def why_not_by_default(weight: Weight) -> str | None:
    """Returns the reason, if any, why this weight is quantized only on request."""
    for reason, applies in (
        ("adapter", _is_adapter),
        ("router", _is_router),
        ("the model keeps it in float32", _is_kept_in_float32),
        ("the model computes it anew on loading", _is_never_saved),
    ):
        if any(map(applies, weight.places)):
            return reason
    if (role := role_of(weight)).is_convolution:
        return _why_no_gain(weight)
    if not role.is_known:
        return f"unknown use in {type(weight.places[0].module).__name__}"
    return "tiny" if min(weight.value.shape[-2:]) < _SMALLEST_SIDE else None


def why_left_alone(weight: Weight) -> str | None:
    """Returns the reason, if any, why the default options leave this weight float."""
    needs_option = role_of(weight).is_convolution
    return (
        why_impossible(weight)
        or why_not_by_default(weight)
        or (CONVOLUTION if needs_option else None)
    )
