"""Translates between a generation config and the sampling defaults of a GGUF file."""

import math
from typing import Any

import gguf
from gguf import GGUFValueType, Keys
from transformers import GenerationConfig

from tsquant.errors import CheckpointError, warn
from tsquant.interop.gguf.container import GgufFile
from tsquant.interop.gguf.special_tokens import read_roles, read_stops

_KEYS = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
# These keys turn on samplers that Transformers does not have.
_FOREIGN_KEYS = (Keys.General.SAMPLING_MIROSTAT, Keys.General.SAMPLING_XTC_PROBABILITY)
# The token ids are written with the vocabulary. The other settings do not affect sampling.
_NOT_SAMPLING = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"),
    *("cache_implementation", "disable_compile", "output_attentions", "output_hidden_states"),
}


def describe_sampling(writer: gguf.GGUFWriter, config: Any) -> None:
    """Writes the defaults that GGUF has a key for, and warns of the others."""
    settings, lost = config.to_diff_dict(), []
    if settings.pop("do_sample", None) is False:
        settings["temperature"] = 0.0  # This is how llama.cpp is told to be greedy.
    for name, value in settings.items():
        if value is None or name in _NOT_SAMPLING or name.startswith("_"):
            continue
        if name in _KEYS:
            kind = GGUFValueType.INT32 if name == "top_k" else GGUFValueType.FLOAT32
            writer.add_key_value(_KEYS[name], value, kind)
        else:
            lost.append(f"{name}={value!r}")
    if lost:
        warn(f"GGUF has no room for the generation settings {', '.join(lost)}")


def _read_setting(file: GgufFile, name: str) -> float:
    if name == "top_k":
        return max(file.value(_KEYS[name], int), 0)  # llama.cpp turns it off with -1 too.
    if not math.isfinite(value := file.value(_KEYS[name], float)):
        raise CheckpointError(f"{file.path}: {_KEYS[name]} is {value}")
    return float(f"{value:.7g}")  # The file has 0.699999988 in float32 for 0.7.


def read_generation_config(file: GgufFile) -> GenerationConfig:
    """Reads the file's stop tokens and sampling defaults. Without any defaults, it is greedy."""
    settings: dict[str, Any] = {
        name: _read_setting(file, name) for name, key in _KEYS.items() if key in file.metadata
    }
    penalty = settings.pop("repetition_penalty", None)
    if settings.get("temperature", 1) <= 0:
        settings = {"do_sample": False}
    elif settings:
        settings["do_sample"] = True
    if foreign := [key for key in _FOREIGN_KEYS if file.metadata.get(key)]:
        warn(f"Transformers has no sampler for {' or '.join(foreign)}, which {file.path} sets")
    roles, stops = read_roles(file), read_stops(file)
    return GenerationConfig(
        bos_token_id=roles.get("bos_token"),
        pad_token_id=roles.get("pad_token"),
        eos_token_id=stops[0] if len(stops) == 1 else stops or None,
        repetition_penalty=penalty,
        **settings,
    )
