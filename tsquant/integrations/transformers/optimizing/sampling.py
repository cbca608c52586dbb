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


class Sequences:
    """The tokens so far. While nothing reads them, new ones wait in a list, which costs less."""

    def __init__(self, ids: Tensor) -> None:
        self.rows, self.length = ids.shape
        self._ids = ids.long()
        self._waiting: list[list[int]] = []
        self._was_read = False

    def append(self, column: Tensor) -> list[int]:
        """Adds a token to each row, and returns these tokens."""
        tokens = [token for (token,) in column.tolist()]
        if self._was_read:
            self._ids, self._was_read = torch.cat((self._ids, column), 1), False
        else:
            self._waiting.append(tokens)
        self.length += 1
        return tokens

    def read(self) -> Tensor:
        if self._waiting:
            self._ids = torch.cat((self._ids, self._ids.new_tensor(self._waiting).T), 1)
            self._waiting = []
        self._was_read = True
        return self._ids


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

    def arguments(self, length: int, read: Callable[[], Tensor]) -> tuple[Any, ...]:
        """Returns the settings for the next token. The length must not shrink between calls."""
        if length >= self.current_until:
            active = [b.tokens.long().flatten() for b in self.bans if b.start <= length < b.stop]
            self.settings = self.settings._replace(banned=torch.cat(active) if active else None)
            edges = (edge for b in self.bans for edge in (b.start, b.stop) if edge > length)
            self.current_until = min(edges, default=math.inf)
        return self.settings if self.settings.penalty == 1 else (read(), *self.settings[1:])

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        return sampling.process_logits(
            _readable(logits), *self.arguments(ids.shape[1], lambda: ids)
        )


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
        self, processors: Iterable[Processor], do_sample: bool, sequences: Sequences, logits: Tensor
    ) -> None:
        self._sequences, rows = sequences, sequences.rows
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
        self._uniforms = logits.new_empty(rows, dtype=torch.int64) if do_sample else None

    def _draw(self, scores: Tensor, settings: tuple[Any, ...]) -> Tensor:
        if self._uniforms is not None:
            self._uniforms.random_(sampling.UNIFORM_RANGE)
        return sampling.sample(_readable(scores), *settings, self._uniforms)

    def choose(self, logits: Tensor) -> Tensor:
        """Returns the next tokens as a column, given the logits as the model returns them."""
        sequences = self._sequences
        if not self._is_one_call:
            logits = last_logits(logits)
            for stage in self._before_last:
                logits = stage(sequences.read(), logits)
        return self._draw(logits, self._last.arguments(sequences.length, sequences.read))

    def choose_with_scores(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the same tokens and the processed scores, given the result of `last_logits`."""
        scores = logits
        for stage in self._stages:
            scores = stage(self._sequences.read(), scores)
        return self._draw(scores, sampling.Settings()), scores
