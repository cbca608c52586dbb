"""Translates between a generation config and the sampling defaults of a GGUF file."""

from typing import Any

import gguf

from tsquant.errors import warn

# The token ids are written with the vocabulary. The other settings do not affect sampling.
_NOT_SAMPLING = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"),
    *("cache_implementation", "disable_compile", "output_attentions", "output_hidden_states"),
}


def describe_sampling(writer: gguf.GGUFWriter, config: Any) -> None:
    """Writes the defaults that GGUF has a key for, and warns of the others."""
    adders: dict[str, Any] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    settings, lost = config.to_diff_dict(), []
    if settings.pop("do_sample", None) is False:
        settings["temperature"] = 0.0  # This is how llama.cpp is told to be greedy.
    for name, value in settings.items():
        if value is None or name in _NOT_SAMPLING or name.startswith("_"):
            continue
        if name in adders:
            adders[name](value)
        else:
            lost.append(f"{name}={value!r}")
    if lost:
        warn(f"GGUF has no room for the generation settings {', '.join(lost)}")
