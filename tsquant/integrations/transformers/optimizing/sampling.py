"""Runs a list of Transformers' logits processors, and fuses those that the native sampler knows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from tsquant.kernels.cpu import sampling
from tsquant.kernels.cpu.ops import FLOAT_TYPES

Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass
class _Ban:
    """Tokens that may not come next while the sequence's length is in `range(start, stop)`."""

    tokens: Tensor
    start: float = 0
    stop: float = math.inf


def _penalty(processor: Any) -> dict[str, Any]:
    return {"penalty": processor.penalty, "history_starts": processor.prompt_ignore_length}


_BANS: dict[type, Callable[[Any], _Ban]] = {
    transformers.MinLengthLogitsProcessor: lambda p: _Ban(p.eos_token_id, stop=p.min_length),
    transformers.MinNewTokensLengthLogitsProcessor: lambda p: _Ban(
        p.eos_token_id, stop=p.prompt_length_to_skip + p.min_new_tokens
    ),
    transformers.SuppressTokensLogitsProcessor: lambda p: _Ban(p.suppress_tokens),
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda p: _Ban(
        p.begin_suppress_tokens, p.begin_index, p.begin_index + 1
    ),
}
# These give fields of the sampler's settings, and are listed in the order in which it applies them.
_SETTINGS: dict[type, Callable[[Any], dict[str, Any]]] = {
    transformers.RepetitionPenaltyLogitsProcessor: _penalty,
    transformers.TemperatureLogitsWarper: lambda p: {"temperature": p.temperature},
    transformers.TopKLogitsWarper: lambda p: {"top_k": min(p.top_k, 2**31)},
    transformers.TopPLogitsWarper: lambda p: {
        "top_p": p.top_p,
        "top_p_keeps": p.min_tokens_to_keep,
    },
    transformers.MinPLogitsWarper: lambda p: {
        "min_p": p.min_p,
        "min_p_keeps": p.min_tokens_to_keep,
    },
}
_ORDER = list(_SETTINGS)
_FIRST_FILTER = _ORDER.index(transformers.TopKLogitsWarper)


def _readable(scores: Tensor) -> Tensor:
    return scores if scores.dtype in FLOAT_TYPES else scores.float()


@dataclass(eq=False)
class _Fused:
    """Consecutive processors that one native call applies."""

    settings: sampling.Settings = field(default_factory=sampling.Settings)
    bans: list[_Ban] = field(default_factory=list)
    last: int = -1  # The place in `_ORDER` of the latest processor.
    current_until: float = 0  # The length at which `settings.banned` has to be worked out again.

    def accepts(self, kind: type) -> bool:
        # A ban commutes with the penalty and the temperature, but not with a filter.
        return self.last < (_FIRST_FILTER if kind in _BANS else _ORDER.index(kind))

    def add(self, processor: Any, rows: int) -> None:
        if (kind := type(processor)) in _BANS:
            self.bans.append(_BANS[kind](processor))
            return
        fields = _SETTINGS[kind](processor)
        if isinstance(start := fields.get("history_starts"), int):
            fields["history_starts"] = torch.full((rows,), start, device="cpu")
        elif start is not None:
            fields["history_starts"] = start.long()
        self.settings, self.last = self.settings._replace(**fields), _ORDER.index(kind)

    def arguments(self, ids: Tensor) -> tuple[Any, ...]:
        """Returns the settings for the token that follows `ids`, which grow from call to call."""
        if self.bans and (length := ids.shape[1]) >= self.current_until:
            active = [b.tokens.long().flatten() for b in self.bans if b.start <= length < b.stop]
            self.settings = self.settings._replace(banned=torch.cat(active) if active else None)
            edges = (edge for b in self.bans for edge in (b.start, b.stop) if edge > length)
            self.current_until = min(edges, default=math.inf)
        return self.settings if self.settings.penalty == 1 else (ids, *self.settings[1:])

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        return sampling.process_logits(_readable(logits), *self.arguments(ids))


def _is_known(processor: Any) -> bool:
    if type(processor) not in _BANS and type(processor) not in _SETTINGS:
        return False
    return getattr(processor, "filter_value", -math.inf) == -math.inf


def last_logits(logits: Tensor) -> Tensor:
    """Returns a float32 copy of the logits of each sequence's last token."""
    return logits[:, -1].to(torch.float32, copy=True)


class Sampler:
    """Processes the logits and chooses the tokens of one call of `generate`."""

    def __init__(
        self, processors: Iterable[Processor], do_sample: bool, ids: Tensor, logits: Tensor
    ) -> None:
        rows = len(ids)
        # Other shapes, such as the doubled batch of guidance, are for some processor to undo.
        is_plain = logits.dim() == 3 and len(logits) == rows
        self._stages: list[Processor] = []
        fused = None
        for processor in processors:
            if not (is_plain and _is_known(processor)):
                self._stages.append(processor)
                fused = None
                continue
            if fused is None or not fused.accepts(type(processor)):
                self._stages.append(fused := _Fused())
            fused.add(processor, rows)
        self._is_one_call = is_plain and self._stages in ([], [fused])
        self._last = fused or _Fused()
        self._before_last = self._stages[:-1] if fused else self._stages
        self._uniforms = ids.new_empty(rows, dtype=torch.int64) if do_sample else None

    def _draw(self, scores: Tensor, settings: tuple[Any, ...]) -> Tensor:
        if self._uniforms is not None:
            self._uniforms.random_(sampling.UNIFORM_RANGE)
        return sampling.sample(_readable(scores), *settings, self._uniforms)

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Returns the next tokens as a column, given the logits as the model returns them."""
        if not self._is_one_call:
            logits = last_logits(logits)
            for stage in self._before_last:
                logits = stage(ids, logits)
        return self._draw(logits, self._last.arguments(ids))

    def choose_with_scores(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the same tokens and the processed scores, given the result of `last_logits`."""
        scores = logits
        for stage in self._stages:
            scores = stage(ids, scores)
        return self._draw(scores, sampling.Settings()), scores
