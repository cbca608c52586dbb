"""compressed-tensors checkpoints, as LLM Compressor writes them."""

from dataclasses import replace
from functools import partial

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.formats import StoredWeight
from tsquant.interop.compressed_tensors import read_config
from tsquant.interop.compressed_tensors.read_weights import convert_weight
from tsquant.interop.reading import Found, Parts, Place, Settings, claim_layers

_MARKERS = ("weight_scale", "weight_packed")
_OTHERS = ("weight", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale")
# For rounding activations and the cache, which the result does less of.
_RUN_TIME_SUFFIXES = tuple(
    f".{subject}_{part}"
    for subject in ("input", "output", "q", "k", "v")
    for part in ("scale", "zero_point", "global_scale")
)


def _convert(settings: Settings, parts: Parts, place: Place) -> StoredWeight:
    scheme = read_config.scheme_of(settings, place)
    weight = convert_weight(parts, scheme["weights"])
    return weight._replace(
        format=replace(weight.format, activations=read_config.activations(scheme))
    )


def find_layers(tensors: LazyTensors, settings: Settings) -> Found:
    read_config.check(settings)
    layers = claim_layers(tensors, _MARKERS, _OTHERS, partial(_convert, settings))
    is_rounded = read_config.rounds_at_run_time(settings)
    return Found(layers, [k for k in tensors if is_rounded and k.endswith(_RUN_TIME_SUFFIXES)])
