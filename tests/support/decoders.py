"""Tiny models of the Llama family whose widths suit every export."""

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


def decoder(kind="llama", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(kind, **_SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def quantized(model, *format, **options):
    tsquant.quantize_(model, *format, **options)
    return model
