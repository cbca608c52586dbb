"""Sets up Transformers' continuous batching with a bounded cache, and sampling for each request."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)

from tsquant.errors import naming
from tsquant.integrations.transformers.serving.pages import replay_steps

# By default, the cache would fill 60% of the machine's free memory.
_MAX_CACHE_TOKENS, _CACHED_CONTEXTS = 1 << 15, 8
_PAGE_TOKENS = 256
# A longer prompt is read in pieces, between which the other answers advance.
_BATCH_TOKENS = 512
_DEFAULT_TOP_K = 50  # This is what `generate` uses.


def context_of(config: Any) -> int:
    """Returns the most tokens that a request and its answer may have."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(positions or _MAX_CACHE_TOKENS, _MAX_CACHE_TOKENS)


def sample(
    logits: Tensor, temperature: float = 1.0, top_k: int = _DEFAULT_TOP_K, top_p: float = 1.0
) -> Tensor:
    """Draws a token from one row of logits. A `top_k` of 0 keeps all tokens."""
    best, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = (best / temperature).softmax(0)
    probabilities[1:].masked_fill_(probabilities.cumsum(0)[:-1] >= top_p, 0)
    return tokens[probabilities.multinomial(1)]


class _Sampling(ContinuousBatchingLogitsProcessorList):
    """Samples with each request's settings, and makes that token win the greedy search after it.

    Transformers' own processors ignore a setting that the model's generation config lacks, and
    sort the whole vocabulary twice for each token.
    """

    def __init__(self, others: Any) -> None:
        super().__init__(others)
        self.supported_keys = {"temperature": float, "top_k": int, "top_p": float}
        self.do_processing = True
        self._rows: list[dict[str, Any]] = []

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: Tensor) -> Tensor:
        answering = [each.state for each in requests_in_batch if each.has_new_token]
        self._rows = [each.logit_processor_kwargs for each in answering]
        return arg_storage

    def __call__(self, input_ids: Any, scores: Tensor, logits_processor_args: Tensor) -> Tensor:
        scores = super().__call__(input_ids, scores, logits_processor_args)
        for logits, settings in zip(scores, self._rows, strict=False):
            if settings.get("top_k") != 1:
                logits[sample(logits, **settings)] = torch.inf
        return scores


def prepare(model: Any) -> None:
    """Makes the batching manager that the server gets when it asks the model for one."""
    tokens = min(_CACHED_CONTEXTS * context_of(model.config), _MAX_CACHE_TOKENS)
    config = ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS,
        num_blocks=math.ceil(tokens / _PAGE_TOKENS),
        max_batch_tokens=_BATCH_TOKENS,
        auto_switch_to_flash=False,
        use_async_batching=False,  # `_Sampling` holds the settings of one batch at a time.
    )
    (greedy := copy.deepcopy(model.generation_config)).do_sample = False
    with naming("--continuous-batching does not suit this model"):
        manager = model.init_continuous_batching(greedy, config)
        manager.logit_processor = _Sampling(manager.logit_processor.logits_processor)
        manager.warmup()
    replay_steps(model, manager.batch_processor)
    # As an attribute, the busy manager would look like a change to the model before every step.
    model.init_continuous_batching = lambda **_: manager
