"""Samples calibration text from the language model itself, for `calibration="self"`."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from tsquant.formats import FORMATS
from tsquant.integrations.transformers.optimizing.kv_cache import preferring_int8_cache
from tsquant.integrations.transformers.traits import calibration_shape, is_causal
from tsquant.kernels import REFERENCE, find_kernel
from tsquant.model.calibration.context import calibrating, substituting
from tsquant.model.calibration.examples import NonFiniteError
from tsquant.model.calibration.objective import draw
from tsquant.model.paging import resident
from tsquant.model.progress import Advance, showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight

_SAMPLING_BATCH_SIZE = 32
# Every fourth sequence starts with BOS. The others start with a random token, for variety.
_BOS_EVERY = 4


def _small_copies(plans: Sequence[WeightPlan]) -> dict[Weight, Tensor]:
    """Returns quantized copies of the weights that have a fused kernel, to sample faster."""
    format = FORMATS["int5"]  # Up to 5 bits, a CPU multiplies about twice as fast as with 8.
    weights: dict[Weight, Tensor] = {}
    for plan in plans:
        value = plan.weight.value
        kernel = find_kernel(format, value.device, value.dtype)
        if plan.format and kernel not in (None, REFERENCE):
            weights[plan.weight] = WeightPlan(
                plan.weight, format, plan.transposed, is_convolution=plan.is_convolution
            ).round(resident(value))
    return weights


def _sample(model: Any, count: int, length: int, advance: Advance) -> Tensor:
    config = model.config.get_text_config()
    device = model.get_input_embeddings().weight.device
    starts = torch.randint(config.vocab_size, (count, 1), device=device)
    if getattr(config, "bos_token_id", None) in range(config.vocab_size):
        starts[::_BOS_EVERY] = config.bos_token_id

    def draw_token(ids: Tensor, logits: Tensor) -> Tensor:
        if not logits.amax(-1).isfinite().all():
            raise NonFiniteError("the model gives NaN or infinite logits, so it cannot write text")
        advance(count)
        # Sample here, and return one-hot scores, so that greedy `generate` picks the sampled token.
        return torch.zeros_like(logits).scatter_(1, draw(logits)[:, None], 1)

    # Swap out the model's generation config, whose top-k, top-p and EOS would limit the text.
    own_settings = model.generation_config
    model.generation_config = transformers.GenerationConfig(max_length=length, use_cache=True)
    try:
        return model.generate(
            starts,
            attention_mask=torch.ones_like(starts),
            logits_processor=transformers.LogitsProcessorList([draw_token]),
        )
    finally:
        model.generation_config = own_settings


def sample_inputs(model: nn.Module, plans: Sequence[WeightPlan]) -> list[dict[str, Tensor]]:
    """Returns batches of text that a causal language model has generated."""
    # PEFT or torch.compile may have wrapped the model.
    inner: Any = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if inner is None or not is_causal(inner):
        raise ValueError(
            f"calibration='self' needs a causal language model, and this {type(model).__name__} "
            "is not one; give an iterable of its inputs"
        )
    batches, batch_size, length = calibration_shape(inner)
    rounds = torch.arange(batches * batch_size).split(_SAMPLING_BATCH_SIZE)
    total = batches * batch_size * (length - 1)
    with calibrating(model), showing_progress("Sampling text", total, is_logged=True) as advance:
        # Run once before swapping in the copies: RWKV rescales its weights on its first call.
        inner(input_ids=torch.zeros(1, 1, dtype=torch.long, device=inner.device))
        with substituting(_small_copies(plans)), preferring_int8_cache(inner):
            text = torch.cat([_sample(inner, len(each), length, advance) for each in rounds])
    return [{"input_ids": ids} for ids in text.split(batch_size)]
