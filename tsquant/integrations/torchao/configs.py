"""Translates torchao's configs into tsquant's options."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from tsquant.errors import warn_once
from tsquant.interop.torchao.settings import is_per_token, plain

Settings = dict[str, Any]

# These fields select torchao's kernels and layouts, and do not affect the quantized values.
_WITHOUT_EFFECT = {
    *("set_inductor_config", "version", "mm_config", "kernel_preference", "alg_id"),
    *("int4_packing_format", "int4_tile_packed_ntile", "intx_packing_format"),
}


def _refusal(option: str, value: object) -> ValueError:
    return ValueError(f"{option}={value!r} has no equivalent in tsquant")


def _group_size(settings: Settings) -> Any:
    """Returns the group size. Per-tensor becomes per-row, which is as fast and more accurate."""
    given = settings.pop("granularity")
    *inputs, weights = given if isinstance(given, list) else [given]
    for each in (*inputs, weights):
        is_group = each["type"] == "PerGroup" and each is weights
        is_row = each.get("dim") in (-1, 1) or each.get("axis") == 0
        if not (is_group or is_row or each["type"] == "PerTensor"):
            raise _refusal("granularity", each)
    return weights.get("group_size", "row")


def _int4(settings: Settings) -> Settings:
    return {"format": "int4", "group_size": settings.pop("group_size"), "zero_point": "float"}


def _intx(settings: Settings) -> Settings:
    if (name := settings.pop("weight_dtype")) == "int1":
        raise _refusal("weight_dtype", name)
    zero_point = "int" if settings.pop("mapping_type") == "ASYMMETRIC" else None
    return {"format": name, "group_size": _group_size(settings), "zero_point": zero_point}


def _eight_bit(format: str, activations: str, settings: Settings) -> Settings:
    return {"format": format, "group_size": _group_size(settings), "activations": activations}


_TRANSLATORS: dict[str, Callable[[Settings], Settings]] = {
    "Int4WeightOnlyConfig": _int4,
    "Int8WeightOnlyConfig": partial(_eight_bit, "int8", "auto"),
    "Int8DynamicActivationInt8WeightConfig": partial(_eight_bit, "int8", "int8"),
    "Float8WeightOnlyConfig": partial(_eight_bit, "fp8", "auto"),
    "Float8DynamicActivationFloat8WeightConfig": partial(_eight_bit, "fp8", "fp8"),
    "IntxWeightOnlyConfig": _intx,
}


def _warn_of_granularity(name: str, given: Any, choice: Settings) -> None:
    """Warns where tsquant's scales are finer than `given`, for weights or for activations."""
    inputs, weights = given if isinstance(given, list) else (given, given)
    changes = []
    if choice["activations"] != "auto" and not is_per_token(inputs):
        changes.append(f"each token of the inputs, in place of {inputs['type']}")
    if weights["type"] == "PerTensor":
        changes.append("each row of the weights, in place of PerTensor")
    if changes:
        message = (
            f"tsquant lacks this {name}'s granularity, and uses a scale for "
            f"{', and for '.join(changes)}. Pass granularity=PerRow() to ask for that."
        )
        warn_once(message, message)


def choice_of(config: Any) -> Settings:
    """Returns tsquant's options for a config. Untranslated fields must have their defaults."""
    if (translate := _TRANSLATORS.get(type(config).__name__)) is None:
        raise ValueError(
            f"it has no equivalent; these have: {', '.join(_TRANSLATORS)}, FqnToConfig"
        )
    settings = plain(config)
    granularity = settings.get("granularity")
    choice = {"zero_point": None, "activations": "auto"} | translate(settings)
    remaining = settings.keys() - _WITHOUT_EFFECT
    for each in fields(config):
        if each.name in remaining and settings[each.name] != plain(each.default):
            raise _refusal(each.name, settings[each.name])
    if granularity:
        _warn_of_granularity(type(config).__name__, granularity, choice)
    return choice
