"""The calls by which a Transformers model is timed."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch

from tsquant.integrations.transformers.pretrained import random_inputs
from tsquant.integrations.transformers.traits import is_causal

PREFILL_TOKENS = 256
DECODE_TOKENS = 32
PROMPT_TOKENS = 8


def forward_call(model: Any, tokens: int = PREFILL_TOKENS) -> Callable[[], object]:
    """One forward pass. A language model computes only its last logits, as in generation."""
    inputs: dict[str, Any] = random_inputs(model, tokens)
    if is_causal(model) and "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return torch.no_grad()(lambda: model(**inputs))


class _Clock(list[float]):
    """A streamer that notes when the prompt and each token come."""

    def put(self, tokens: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode_seconds(
    model: Any, prompt_tokens: int = PROMPT_TOKENS, batch: int = 1, **options: Any
) -> float:
    """The mean time of a step of greedy `generate`, without the prefill."""
    ids = random_inputs(model, prompt_tokens)["input_ids"].repeat(batch, 1)
    count, clock = 1 + DECODE_TOKENS, _Clock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        # An id that never comes. `min_new_tokens` would scan the vocabulary on each step.
        eos_token_id=torch.iinfo(torch.int32).max,
        max_new_tokens=count,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
        streamer=clock,
        **options,
    )
    return (clock[-1] - clock[1]) / (len(clock) - 2)
