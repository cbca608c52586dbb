"""Reads the checkpoints of LLM Compressor, whose config gives each layer a scheme."""

import re
from dataclasses import replace
from typing import Any

from tsquant.formats import Activations, StoredWeight
from tsquant.interop.compressed_tensors.read_weights import convert_weight
from tsquant.interop.reading import (
    ForeignModel,
    Found,
    ModuleInfo,
    Parts,
    Settings,
    section,
    warn_of_dropped_rounding,
)

_MARKERS = ("weight_scale", "weight_packed")
_OTHERS = ("weight", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale")
# These keys quantize activations and the KV cache, and the converted model does not use them.
_RUN_TIME_SUFFIXES = tuple(
    f".{subject}_{part}"
    for subject in ("input", "output", "q", "k", "v")
    for part in ("scale", "zero_point", "global_scale")
)
_FUSED_LOCATIONS = ("weight_input", "weight_output")
_ARGUMENT_KEYS = ("weights", "input_activations", "output_activations")
_DEFAULTS: dict[str, Any] = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
_MODES: dict[object, Activations] = {"int": "int8", "float": "fp8"}


def _spelled_out(arguments: object) -> Settings:
    """Fills in the fields that the library would infer, and spells the others in one way."""
    if not isinstance(arguments, dict):
        raise ValueError(f"its scheme has {arguments!r:.80} in place of an object")
    fields = _DEFAULTS | {key: value for key, value in arguments.items() if value is not None}
    size = fields.get("group_size")
    fields.setdefault(
        "strategy", "tensor" if size is None else "channel" if size == -1 else "group"
    )
    for name in ("type", "strategy"):
        fields[name] = str(fields[name]).lower()
    if match := re.fullmatch(r" *(\d+) *x *(\d+) *", str(fields.get("block_structure"))):
        fields["block_structure"] = [int(side) for side in match.groups()]
    return fields


def _schemes(settings: Settings) -> list[Settings]:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise ValueError("its config_groups must spell out each scheme")
    return [
        scheme
        | {key: _spelled_out(scheme[key]) for key in _ARGUMENT_KEYS if scheme.get(key) is not None}
        for scheme in groups.values()
    ]


def _matches(target: str, module: ModuleInfo) -> bool:
    if target.startswith("re:"):
        return module.matches(target.removeprefix("re:"))
    return target in module.names


def _scheme_of(settings: Settings, module: ModuleInfo) -> Settings:
    """Finds a layer's scheme as the library does: by exact name, then pattern, then class."""
    schemes = [scheme for scheme in _schemes(settings) if isinstance(scheme.get("weights"), dict)]
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme.get("targets") or ()}
    targets = sorted(by_target, key=lambda target: ("re:" in target, target))
    named = [t for t in targets if _matches(t, module)]
    for target in named or [t for t in targets if t in module.classes]:
        return by_target[target]
    raise ValueError("it is quantized, but none of the config_groups targets it")


def _coarse_scales(arguments: Settings) -> str | None:
    """Returns the name of the 8-bit type to which the scales themselves are rounded, if any."""
    name = str(arguments.get("scale_dtype")).removeprefix("torch.")
    return name if name.startswith(("float8", "uint8")) else None


def _describe(subject: str, arguments: Settings) -> str:
    """Describes a scheme, as in "inputs (static asymmetric per-tensor int8)"."""
    timing = "dynamic" if arguments["dynamic"] else "static"
    symmetry = "" if arguments["symmetric"] else " asymmetric"
    element = f"{arguments['type']}{arguments['num_bits']}"
    scales = f" with {name} scales" if (name := _coarse_scales(arguments)) else ""
    return f"{subject} ({timing}{symmetry} per-{arguments['strategy']} {element}{scales})"


def _activations(scheme: Settings) -> Activations:
    """Returns the scheme's activation mode. tsquant supports only dynamic 8-bit per-token."""
    spec = scheme.get("input_activations") or {}
    how = (spec.get("strategy"), spec.get("dynamic"), spec.get("num_bits"))
    if how == ("token", True, 8) and spec.get("symmetric", True) and not _coarse_scales(spec):
        return _MODES.get(spec.get("type"), "auto")
    return "auto"


def _check_config(settings: Settings) -> None:
    """Refuses settings that change outputs, and warns of quantization that conversion drops."""
    sparsity = section(settings, "sparsity_config").get("format", "dense")
    if sparsity != "dense":
        raise ValueError(f"its weights are stored as {sparsity!r}, and only dense ones convert")
    transforms = section(section(settings, "transform_config"), "config_groups")
    for name in transforms:
        uses = section(transforms, name).get("apply", ())
        if any(use.get("location") not in _FUSED_LOCATIONS for use in uses):
            raise ValueError(f"its transform {name!r} runs with the model, which tsquant cannot do")
    cache = settings.get("kv_cache_scheme")
    roundings = [("the key-value cache", cache and _spelled_out(cache))]
    for scheme in _schemes(settings):
        if not scheme.get("weights") or _activations(scheme) == "auto":
            roundings.append(("inputs", scheme.get("input_activations")))
        roundings.append(("outputs", scheme.get("output_activations")))
    warn_of_dropped_rounding({_describe(subject, each) for subject, each in roundings if each})


def _convert(settings: Settings, parts: Parts, module: ModuleInfo) -> StoredWeight:
    scheme = _scheme_of(settings, module)
    weight = convert_weight(parts, scheme["weights"])
    return weight._replace(format=replace(weight.format, activations=_activations(scheme)))


def find_compressed_layers(source: ForeignModel) -> Found:
    settings = source.settings
    _check_config(settings)
    layers = source.claim_layers(_MARKERS, _OTHERS, _convert)
    rounds_at_run_time = settings.get("kv_cache_scheme") or any(
        scheme.get("input_activations") or scheme.get("output_activations")
        for scheme in _schemes(settings)
    )
    run_time_keys = [key for key in source.tensors if key.endswith(_RUN_TIME_SUFFIXES)]
    return Found(layers, run_time_keys if rounds_at_run_time else ())
