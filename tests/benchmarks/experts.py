"""Decoding with a random mixture of experts, against bfloat16."""

import copy

import torch
from harness import at_least, print_targets
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tsquant
from tsquant.integrations.transformers import speed
from tsquant.model.timing import median_seconds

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
        calls = {
            (m, n): speed.generate_call(m, n) for m in models for n in (0, speed.DECODE_TOKENS)
        }
        seconds = median_seconds(calls, rounds=3)
        per_token[implementation] = [
            seconds[m, speed.DECODE_TOKENS] - seconds[m, 0] for m in models
        ]
    best = min(before for before, _ in per_token.values())
    print_targets(
        at_least(f"Decode, {name} ({best / after:.2f}x the fastest bf16 way)", before / after, 2)
        for name, (before, after) in per_token.items()
    )
