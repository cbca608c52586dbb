"""Declares the ops that process logits and choose tokens, which native/sampling.cpp implements.

Both take logits of the shape (batch, vocabulary), or (batch, tokens, vocabulary) of which the last
token counts, and then the fields of `Settings`. The bodies here are only the fake implementations.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.kernels.cpu.ops import _op

# `sample` takes its random numbers as integers below this, which keeps float64's resolution.
UNIFORM_RANGE = 2**53


class Settings(NamedTuple):
    """Transformers' logits processors, in the order of their use. The defaults do nothing."""

    history: Tensor | None = None  # Each row's earlier tokens, which get the repetition penalty.
    history_starts: Tensor | None = None  # How many of them each row leaves out.
    penalty: float = 1.0
    banned: Tensor | None = None  # Tokens that score minus infinity in every row.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    top_p_keeps: int = 1  # The `min_tokens_to_keep` of top-p.
    min_p: float = 0.0
    min_p_keeps: int = 1


_ARGUMENTS = (
    "Tensor logits, Tensor? history, Tensor? history_starts, float penalty, Tensor? banned, "
    "float temperature, int top_k, float top_p, int top_p_keeps, float min_p, int min_p_keeps"
)


@_op(f"cpu_process_logits({_ARGUMENTS}) -> Tensor")
def process_logits(logits: Tensor, *arguments: Any) -> Tensor:
    """Returns the processed scores in float32."""
    return logits.new_empty(logits.shape[0], logits.shape[-1], dtype=torch.float32)


@_op(f"cpu_sample({_ARGUMENTS}, Tensor? uniforms) -> Tensor")
def sample(logits: Tensor, *arguments: Any) -> Tensor:
    """Returns a column of tokens, drawn with one uniform a row, or the best ones without any."""
    return logits.new_empty(logits.shape[0], 1, dtype=torch.int64)
