"""Translates the settings of rotary position embeddings (RoPE) between Transformers and GGUF.

llama.cpp has keys for linear scaling and YaRN. It takes any other scaling as tensors, which hold a
divisor for each frequency.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tsquant.errors import warn
from tsquant.interop.gguf.keys import Keys

Rope = dict[str, Any]  # A config's `rope_parameters`.

DIVISORS = "rope_freqs.weight"
_LONGROPE_TENSORS = {
    "long_factor": "rope_factors_long.weight",
    "short_factor": "rope_factors_short.weight",
}
ROPE_TENSORS = (DIVISORS, *_LONGROPE_TENSORS.values())
# llama.cpp runs YaRN with these settings, whatever the file says.
YARN_SETTINGS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}
_ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


def _llama3_divisors(rope: Rope, dimensions: int) -> Tensor:
    steps = torch.arange(0, dimensions, 2, dtype=torch.float32, device="cpu")
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (steps / dimensions)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled_share = ((rope[_ORIGINAL] / wavelengths - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - unscaled_share) / rope["factor"] + unscaled_share)


def _attention_factor(rope: Rope, context_length: int) -> float:
    """Returns the factor by which LongRoPE multiplies queries and keys."""
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    factor = rope.get("factor") or context_length / rope[_ORIGINAL]
    return math.sqrt(1 + math.log(factor) / math.log(rope[_ORIGINAL])) if factor > 1 else 1.0


def is_plain_divisors(rope: Rope) -> bool:
    """Tells whether LongRoPE only divides the frequencies, by the same numbers at any length."""
    is_fixed = rope["rope_type"] == "longrope" and rope["long_factor"] == rope["short_factor"]
    return is_fixed and rope.get("attention_factor") == 1


def rope_keys(rope: Rope, context_length: int) -> dict[str, Any]:
    kind, keys = rope["rope_type"], dict[str, Any]({"rope.freq_base": float(rope["rope_theta"])})
    if kind in ("linear", "yarn"):
        factor = rope["factor"] or context_length / rope[_ORIGINAL]
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind == "yarn":
        keys[_ORIGINAL_KEY] = rope[_ORIGINAL]
        if "truncate" in rope:
            keys["rope.scaling.yarn_truncate"] = bool(rope["truncate"])
    return keys


def longrope_keys(rope: Rope, context_length: int) -> dict[str, Any]:
    factor = _attention_factor(rope, context_length)
    return {_ORIGINAL_KEY: rope[_ORIGINAL], "rope.scaling.attn_factor": factor}


def divisor_tensors(rope: Rope, dimensions: int) -> dict[str, Tensor]:
    if rope["rope_type"] == "llama3":
        return {DIVISORS: _llama3_divisors(rope, dimensions)}
    return {DIVISORS: _as_tensor(rope["long_factor"])} if is_plain_divisors(rope) else {}


def longrope_tensors(rope: Rope) -> dict[str, Tensor]:
    return {name: _as_tensor(rope[key]) for key, name in _LONGROPE_TENSORS.items()}


def _as_tensor(factors: list[float]) -> Tensor:
    return torch.tensor(factors, dtype=torch.float32, device="cpu")


def _read_yarn(keys: Keys, factor: float, original: int) -> Rope:
    rope = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
    for name in ("beta_fast", "beta_slow"):
        if (key := f"rope.scaling.yarn_{name}") in keys:
            rope[name] = keys.number(key)
    if (key := "rope.scaling.yarn_truncate") in keys:
        rope["truncate"] = bool(keys.choice(key, True, False))
    keys.choice("rope.scaling.yarn_ext_factor", 1)
    # The converter fills this key from either of two settings, of which Transformers heeds one.
    if (ignored := keys.number(key := "rope.scaling.yarn_attn_factor", 1.0)) != 1:
        warn(f"the file's {key} of {ignored:g} is not applied, since llama.cpp ignores it too")
    return rope


def read_rope(keys: Keys) -> Rope:
    """Reads the base of the frequencies, and any scaling that the keys describe."""
    rope: Rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    kind = keys.choice("rope.scaling.type", "linear", "none", "yarn")
    original = keys.count(_ORIGINAL_KEY, keys.count("context_length"))
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    factor = 1.0 if keys.get(key, 0) == 0 else keys.number(key)
    keys.ignore("rope.scaling.finetuned", "rope.scale_linear")
    if kind == "yarn":
        return rope | _read_yarn(keys, factor, original)
    is_scaled = kind == "linear" and factor != 1
    return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope


def _factors(tensors: Mapping[str, Tensor], name: str, rope: Rope, dimensions: int) -> list[float]:
    if rope["rope_type"] != "default":
        raise ValueError(f"it has {name} and {rope['rope_type']} scaling, which cannot be combined")
    if name not in tensors:
        raise ValueError(f"it lacks the tensor {name}")
    values = tensors[name]
    if values.shape != (dimensions // 2,) or not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"{name} must hold {dimensions // 2} positive numbers")
    return values.tolist()


def read_divisors(keys: Keys, tensors: Mapping[str, Tensor], rope: Rope, dimensions: int) -> Rope:
    """Adds the scaling in `rope_freqs.weight`, under Llama 3's name if it has those settings."""
    divisors = _factors(tensors, DIVISORS, rope, dimensions)
    llama3 = rope | _LLAMA3 | {"factor": max(divisors)}
    if _llama3_divisors(llama3, dimensions).allclose(_as_tensor(divisors), rtol=1e-5):
        return llama3
    # LongRoPE takes any divisors.
    fixed = {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
    factors = dict.fromkeys(_LONGROPE_TENSORS, divisors)
    return rope | fixed | factors | {_ORIGINAL: keys.count("context_length")}


def read_longrope(keys: Keys, tensors: Mapping[str, Tensor], rope: Rope, dimensions: int) -> Rope:
    length = keys.count("context_length")
    original = keys.count(_ORIGINAL_KEY, length)
    factors = {k: _factors(tensors, n, rope, dimensions) for k, n in _LONGROPE_TENSORS.items()}
    return (
        rope
        | factors
        | {"rope_type": "longrope", "factor": max(length / original, 1.0), _ORIGINAL: original}
        | {"attention_factor": keys.number("rope.scaling.attn_factor", 1.0)}
    )
