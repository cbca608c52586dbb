"""Tiny models of each architecture that GGUF has, whose widths suit every export."""

import copy

import torch
import transformers
from vocabularies import SIZE

import tsquant

_SHAPE = {
    "vocab_size": SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    # So large that attention is sharp, and a wrong rotation shows.
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 2}
_CHANGES = {
    "mixtral": _EXPERTS,
    "qwen2_moe": _EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": _EXPERTS
    | {"head_dim": 32, "sliding_window": 8, "num_hidden_layers": 2}
    | {"rope_parameters": {"rope_type": "default"}},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    | {"block_multiple_of": 32},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    "gpt2": {"num_key_value_heads": 4, "intermediate_size": 256},
    "bert": {"num_key_value_heads": 4},
}


def tiny_config(kind="llama", **changes):
    settings = copy.deepcopy(_SHAPE | _CHANGES.get(kind, {}) | changes)
    return transformers.AutoConfig.for_model(kind, **settings)


def decoder(kind="llama", dtype=torch.float32, **changes):
    """For BERT, this is the encoder."""
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    options = {"attn_implementation": "eager"} if kind == "gemma2" else {}  # It caps the scores.
    model = auto.from_config(tiny_config(kind, **changes), dtype=dtype, **options).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def quantized(model, *format, **options):
    tsquant.quantize_(model, *format, **options)
    return model
