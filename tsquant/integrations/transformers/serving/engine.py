"""Gives Transformers' server one model, which runs in a process of its own."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import EngineClient, ModelLoader, ModelManager
from transformers.cli.serving.utils import GenerationState, prompt_length
from transformers.utils.logging import tqdm

from tsquant.integrations.transformers import sources
from tsquant.integrations.transformers.serving import batching
from tsquant.integrations.transformers.serving.stops import StoppingQueue, before_stop

_SECONDS_BETWEEN_MESSAGES = 0.03


class _Loader(ModelLoader):
    """Loads `source`, whatever name it is asked for. The model's process gets a pickled copy."""

    def __init__(self, source: str, load: Callable[[], Any], is_batching: bool) -> None:
        super().__init__()
        self._source, self._load, self._is_batching = source, load, is_batching

    def load_config(self, model_id: str) -> Any:
        return sources.load_config(self._source), sources.load_generation_config(self._source)

    def load_processor(self, model_id: str) -> Any:
        """Returns the tokenizer alone. A processor would fetch the images that a request names."""
        return sources.require_tokenizer(self._source)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        # The progress bars' own lock is a semaphore, which this process would leak when it ends.
        tqdm.set_lock(threading.RLock())
        try:
            model = self._load()
            model.generation_config.use_cache = True  # Training often leaves it off.
            (batching.prepare if self._is_batching else _prepare_generate)(model)
        except (ValueError, OSError):
            # The command prints this error, so the server need not log its traceback.
            logging.getLogger(model_manager.__name__).disabled = True
            raise
        return model


class _Gatherer:
    """A streamer that passes tokens on in groups, if they come faster than anyone can read.

    Each message wakes the server's process and the client's, which take a core from the model.
    """

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._due = streamer, 0.0
        self._tokens: list[Tensor] = []

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim > 1:  # This is the prompt.
            self._flush()
            self._streamer.put(tokens)
            return
        self._tokens.append(tokens)
        if time.monotonic() >= self._due:
            self._flush()
            self._due = time.monotonic() + _SECONDS_BETWEEN_MESSAGES

    def _flush(self) -> None:
        if tokens := self._tokens:
            self._tokens = []
            self._streamer.put(torch.cat(tokens))

    def end(self) -> None:
        self._flush()
        self._streamer.end()


def _prepare_generate(model: Any) -> None:
    """Makes `generate` gather its tokens, and record its steps ahead of the first request."""
    generate = model.generate

    def gathering(streamer: Any = None, **options: Any) -> Any:
        return generate(streamer=streamer and _Gatherer(streamer), **options)

    model.generate = gathering
    ids = torch.ones(1, 4, dtype=torch.long, device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    model.generate(**inputs, stop_strings=None, min_new_tokens=3, max_new_tokens=3)


def _stops_in(settings: dict[str, Any]) -> list[str]:
    stops = settings.get("stop_strings") or []
    return [stops] if isinstance(stops, str) else stops


class _Engine(EngineClient):
    async def generate_non_streaming(self, inputs: Any, generation_kwargs: Any) -> Any:
        text, length, ids = await super().generate_non_streaming(inputs, generation_kwargs)
        if (answer := before_stop(text, stops := _stops_in(generation_kwargs))) != text:
            # Reasoning and tool calls are parsed from the tokens, so those are cut too.
            tokenizer: Any = self.processor
            ids = tokenizer.encode(
                before_stop(tokenizer.decode(ids), stops), add_special_tokens=False
            )
        return answer, length, ids

    def generate_streaming(
        self, inputs: Any, generation_kwargs: Any, response_parser: Any = None
    ) -> Any:
        streamer: Any
        queue, streamer = super().generate_streaming(inputs, generation_kwargs, response_parser)
        if stops := _stops_in(generation_kwargs):
            streamer._queue = StoppingQueue(queue, stops)
        return queue, streamer

    async def _send_request(self, method: str, args: Any, streamer: Any = None) -> Any:
        """Ends the answer where the context does. The handler reads the same `settings` later."""
        inputs, settings = args
        if limit := self.generation_state.context_length(self.model_config):
            room = limit - prompt_length(inputs)
            settings["max_new_tokens"] = min(settings["max_new_tokens"], room)
        return await super()._send_request(method, args, streamer)


class OneModel(ModelManager):
    """Starts the model's process, and refuses a request that names another model."""

    def __init__(self, source: str, load: Callable[[], Any], is_batching: bool) -> None:
        limit = batching.context_of(sources.load_config(source)) if is_batching else None
        state = GenerationState(continuous_batching=is_batching, max_model_len=limit)
        super().__init__(_Loader(source, load, is_batching), state, force_model=source)

    def preload_engine(self, force_model: str, engine_connection: Any) -> None:
        engine = _Engine(force_model, self.loader, self.generation_state)
        self.engines[model_manager.canonical_model_id(force_model)] = engine
        try:
            engine.start()
        except RuntimeError as error:
            raise ValueError(f"{force_model} cannot be served: {error}") from None
