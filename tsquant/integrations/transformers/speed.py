"""The calls by which a Transformers model is timed."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tsquant.integrations.transformers.pretrained import random_inputs
from tsquant.integrations.transformers.traits import is_causal

PREFILL_TOKENS = 256
DECODE_TOKENS = 32
_PROMPT_TOKENS = 8


def forward_call(model: Any) -> Callable[[], object]:
    """One forward pass. A language model computes only its last logits, as in generation."""
    inputs: dict[str, Any] = random_inputs(model, PREFILL_TOKENS)
    if is_causal(model) and "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return torch.no_grad()(lambda: model(**inputs))


def generate_call(model: Any, decode_steps: int) -> Callable[[], object]:
    """Greedy generation from a short prompt. With no decode steps, it times the prefill alone."""
    ids = random_inputs(model, _PROMPT_TOKENS)["input_ids"]
    count = 1 + decode_steps
    return lambda: model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
    )
