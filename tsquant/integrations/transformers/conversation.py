"""A conversation with a language model, which keeps the KV cache between turns."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from transformers import Cache, MaxTimeCriteria, TextStreamer

from tsquant.integrations.transformers.traits import longest_input

_NO_LIMIT = 1 << 30

Ending = Literal["finished", "interrupted", "length", "context"]


class ContextFullError(ValueError):
    """Raised for a message that leaves the model no room to answer."""


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


class Conversation:
    """Holds the messages so far, and the cache of the tokens that the model has read."""

    def __init__(
        self, model: Any, tokenizer: Any, system: str | None = None, max_tokens: int | None = None
    ) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.max_tokens = max_tokens or model.generation_config.max_new_tokens or _NO_LIMIT
        self.context = longest_input(model, _NO_LIMIT)
        # The token loop checks the model for changes after any criterion but Transformers' own.
        self._deadline = MaxTimeCriteria(math.inf)
        self.clear()

    def clear(self) -> None:
        """Forgets all but the system prompt."""
        self.messages = list(self._opening)
        self._cached_ids: list[int] = []
        self._cache: dict[str, Any] = {}  # The key is the name under which `generate` takes it.

    def interrupt(self) -> None:
        """Ends the current answer after its next token. A signal handler may call this."""
        self._deadline.max_time = -math.inf

    def answer(self, message: str, write: Callable[[str], None]) -> Ending:
        """Passes the answer to `write` piece by piece, and returns why it ended."""
        self._deadline.max_time = math.inf
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt = self._render(messages)
        if (room := self.context - len(prompt)) <= 0:
            raise ContextFullError(
                f"the context is full: with this message the conversation has {len(prompt):,} "
                f"tokens, and the model takes {self.context:,}, including its answer"
            )
        ids = torch.tensor([prompt], device=self._model.device)
        outputs = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_length=None,
            max_new_tokens=min(room, self.max_tokens),
            use_cache=True,
            num_beams=1,  # Beams cannot stream.
            num_return_sequences=1,
            cache_implementation=None,  # A static cache could not grow with the conversation.
            return_dict_in_generate=True,
            tokenizer=self._tokenizer,  # The model's settings may have stop strings.
            stopping_criteria=[self._deadline],
            streamer=_Streamer(self._tokenizer, write),
            **self._take_cache(prompt),
        )
        tokens = outputs.sequences[0].tolist()
        self._cached_ids = tokens[:-1]  # The model has not read the last token.
        # An older Transformers calls it `cache_params` in a recurrent model, and cannot resume it.
        if "cache_params" not in inspect.signature(self._model.forward).parameters:
            self._cache = {name: x for name, x in outputs.items() if isinstance(x, Cache)}
        text = self._tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": text}]
        return self._ending(tokens[len(prompt) :], room)

    def _render(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            inputs = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenizer_kwargs={"verbose": False}
            )
        except Exception as error:  # A template is a program, and can raise nearly anything.
            raise ValueError(f"the chat template refuses this conversation: {error}") from None
        return inputs["input_ids"]

    def _take_cache(self, prompt: list[int]) -> dict[str, Any]:
        """Returns the cache cut back to what `prompt` shares with it, or none if that fails.

        A template may rewrite earlier turns, and an answer may be split into other tokens than the
        model chose. The conversation gives the cache up, so a failed call leaves no stale one.
        """
        cache, self._cache = self._cache, {}
        # The model must read at least the prompt's last token, to predict the next one.
        pairs = list(zip(self._cached_ids, prompt[:-1], strict=False))
        shared = next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
        if not cache or not shared:
            return {}
        if surplus := len(self._cached_ids) - shared:
            try:
                next(iter(cache.values())).crop(-surplus)
            except RuntimeError:  # A recurrent state or a full sliding window cannot go back.
                return {}
        return cache

    def _ending(self, answer: list[int], room: int) -> Ending:
        ends = self._model.generation_config.eos_token_id
        if answer[-1] in (ends if isinstance(ends, list) else [ends]):
            return "finished"
        if len(answer) == room:
            return "context"
        if len(answer) == self.max_tokens:
            return "length"
        return "interrupted" if self._deadline.max_time < 0 else "finished"
