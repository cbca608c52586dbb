"""Decoding with a random mixture of experts, against bfloat16."""

import copy
from statistics import median

import torch
from harness import at_least, print_targets
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tsquant
from tsquant.cli import workloads

CONFIG = Qwen3MoeConfig(
    hidden_size=2048,
    num_experts=32,
    moe_intermediate_size=768,
    num_experts_per_tok=4,
    num_hidden_layers=4,
    vocab_size=4096,
)


def run():
    """int4 experts under each of Transformers' implementations."""
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    tsquant.quantize_(quantized := copy.deepcopy(plain), "int4")
    per_token = {}
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        models = (plain, quantized)
        for model in models:
            model.set_experts_implementation(implementation)
        rounds = [[workloads.decode_seconds(model) for model in models] for _ in range(3)]
        per_token[implementation] = [median(each) for each in zip(*rounds, strict=True)]
    best = min(before for before, _ in per_token.values())
    print_targets(
        at_least(f"Decode, {name} ({best / after:.2f}x the fastest bf16 way)", before / after, 2)
        for name, (before, after) in per_token.items()
    )
