"""Formats, weights and small models to test with."""

from dataclasses import replace

import torch
import transformers
from torch import nn

import tsquant
from tsquant.formats import FORMATS
from tsquant.formats.table import K_QUANTS, LUT3, paired

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Every named format, and every way in which options change a layout.
VARIANTS = {name: {"format": name} for name in FORMATS} | {
    "int4-zero-int": {"format": "int4", "zero_point": "int"},
    "int4-zero-float": {"format": "int4", "zero_point": "float"},
    "int8-zero-int": {"format": "int8", "zero_point": "int", "group_size": 48},
    "int8-zero-float": {"format": "int8", "zero_point": "float", "group_size": "row"},
    "int3-g16-zero-float": {"format": "int3", "zero_point": "float", "group_size": 16},
    "int4-g256": {"format": "int4", "group_size": 256},
    "nf4-g16": {"format": "nf4", "group_size": 16},
    "lut4-row": {"format": "lut4", "group_size": "row"},
    "fp8-g64": {"format": "fp8", "group_size": 64},
}


def compact(format, **changes):
    return replace(format, scale_type="int8", outer_scale="row", **changes)


# What a budget may choose, and what an import may bring.
LAYOUTS = {
    "lut3": LUT3,
    "lut3-compact": compact(LUT3, column_scale=True),
    "lut3-floats": replace(LUT3, levels=tuple(level / 127 for level in LUT3.levels)),
    "lut4-compact": compact(FORMATS["lut4"]),
    "int2-columns": replace(FORMATS["int2"], column_scale=True),
    "int5-zero-float": compact(FORMATS["int5"], zero_point="float", column_scale=True),
    "int8-zero-int": compact(FORMATS["int8"], zero_point="int", column_scale=True),
    "fp8-columns": replace(FORMATS["fp8"], column_scale=True),
    "int3-paired": replace(paired(3), column_scale=True),
    "int4-paired-rotated": replace(paired(4), rotation=True, column_scale=True),
    "int6-paired-rotated": replace(paired(6), rotation=True),
    "lut4-rotated": replace(FORMATS["lut4"], rotation=True, group_size=48),
    **{name.lower(): K_QUANTS[name] for name in ("Q2_K", "Q4_K", "Q6_K", "IQ4_XS")},
}


def uneven_values(*shape):
    """Columns differ in size, so that column scales do too."""
    return torch.randn(shape) * torch.randn(*shape[:-2], 1, shape[-1]).exp() * shape[-1] ** -0.5


def correlated_inputs(count, width, seed=0):
    """The same distribution for every seed: correlated channels, of which a few are large."""
    fixed, fresh = (torch.Generator().manual_seed(each) for each in (1000, seed))
    mixing = torch.randn(width, width, generator=fixed) / torch.arange(1, width + 1)[:, None] ** 0.8
    sizes = torch.randn(width, generator=fixed).mul(0.7).exp()
    return torch.randn(count, width, generator=fresh) @ mixing * sizes


def random_weight(*shape, variant="int4", dtype=torch.float32, **options):
    values = (torch.randn(shape) * shape[-1] ** -0.5).to(dtype)
    return tsquant.quantize(values, **VARIANTS[variant] | options)


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, 48))


_DECODER = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_llama(**changes):
    config = transformers.LlamaConfig(**_DECODER | {"tie_word_embeddings": True} | changes)
    return transformers.LlamaForCausalLM(config).eval()


def tiny_moe(**changes):
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    config = transformers.Qwen3MoeConfig(**_DECODER | experts | changes)
    return transformers.Qwen3MoeForCausalLM(config).eval()


def token_ids(batch=2, length=7):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 96, (batch, length), generator=generator, device="cpu")
    return ids.to(torch.get_default_device())


@torch.no_grad()
def logits(model):
    return model(token_ids()).logits
