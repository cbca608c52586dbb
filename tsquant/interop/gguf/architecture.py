"""Translates a model's tensor names, hyperparameters and sampling settings for llama.cpp."""

from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tsquant.errors import warn
from tsquant.interop.gguf.target import ARCHITECTURES

_OUTER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# The token ids are written with the vocabulary. The other settings do not affect sampling.
_NOT_SAMPLING = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"),
    *("cache_implementation", "disable_compile", "output_attentions", "output_hidden_states"),
}


class Architecture:
    """A Transformers config, seen as one of llama.cpp's architectures."""

    def __init__(self, config: Any) -> None:
        self._config, self.name = config, ARCHITECTURES[config.model_type]
        even_share = config.hidden_size // config.num_attention_heads
        self._head_size = getattr(config, "head_dim", None) or even_share
        self._rope = config.rope_parameters

    def tensor_name(self, name: str) -> str:
        module, _, leaf = name.rpartition(".")
        block, _, layer = module.removeprefix("model.layers.").partition(".")
        takes_bias = self.name == "llama" or layer.endswith(("q_proj", "k_proj", "v_proj"))
        if leaf == "weight" and module in _OUTER_NAMES:
            return f"{_OUTER_NAMES[module]}.weight"
        is_in_block = module.startswith("model.layers.") and layer in _BLOCK_NAMES
        if is_in_block and (leaf == "weight" or (leaf == "bias" and takes_bias)):
            return f"blk.{block}.{_BLOCK_NAMES[layer]}.{leaf}"
        raise ValueError(
            f"{name}: llama.cpp's {self.name}, a causal language model, has no such tensor; "
            "export to 'compressed-tensors'"
        )

    def permute_qk(self, tensor_name: str, rows: Tensor) -> Tensor:
        """Reorders Q and K rows, as llama.cpp's RoPE rotates adjacent pairs, except in Qwen."""
        if self.name.startswith("qwen") or tensor_name.split(".")[-2] not in ("attn_q", "attn_k"):
            return rows
        # Interleave the two halves of each head's rows.
        return rows.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)

    def rope_divisors(self) -> Tensor | None:
        """Returns Llama 3's RoPE scaling as divisors of the frequencies, as llama.cpp takes it."""
        if self._rope["rope_type"] != "llama3":
            return None
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self._config, torch.device("cpu"))
        steps = torch.arange(0, self._head_size, 2, dtype=torch.float32, device="cpu")
        return 1 / self._rope["rope_theta"] ** (steps / self._head_size) / scaled

    def _context_length(self) -> int:
        config = self._config
        length, window = config.max_position_embeddings, getattr(config, "sliding_window", None)
        is_sliding = config.model_type == "mistral" or "sliding_attention" in (
            getattr(config, "layer_types", None) or ()
        )
        if not (is_sliding and window and window < length):
            return length
        warn(
            f"llama.cpp's {self.name} has no sliding window, so it matches this model only up to "
            f"{window} tokens. The file gives that as its context length."
        )
        return window

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self._config, self._rope
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self._context_length())
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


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
