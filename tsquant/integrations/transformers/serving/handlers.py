"""Transformers' request handlers, with checks for all that they would ignore or fail on."""

import inspect
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, prompt_length

_Count = Annotated[int, Field(ge=1)]
_Text = Annotated[str, Field(min_length=1)]
_Objects = Annotated[list[dict[str, Any]], Field(min_length=1)]

# The server ignores these fields, and no answer depends on them.
_HARMLESS = {"metadata", "parallel_tool_calls", "service_tier", "store", "user"}
# The other fields that it ignores may be empty, or ask for what it does anyway.
_DEFAULTS = {
    "n": 1,
    "best_of": 1,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "truncation": "disabled",
}
_NOT_IN_BATCHES = {"frequency_penalty", "logit_bias", "stop"}
_TEXT_PARTS = ("text", "input_text", "output_text")
# These would reach `apply_chat_template` as its own options, and not as the template's variables.
_RENDERING_OPTIONS = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
# Dividing the logits by less than this could overflow.
_LEAST_TEMPERATURE = 1e-5


class _Fields(BaseModel):
    """The types and ranges of the fields that the server reads, on any route."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    model: str | None = None
    messages: _Objects | None = None
    prompt: _Text | None = None
    input: _Text | _Objects | None = None
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: _Count | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[float, Field(gt=-1, le=2)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]+$")], float] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: _Text | list[_Text] | None = None


def _require_text(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        content = message.get("content")
        if not isinstance(message["role"], str):
            raise ValueError("a role must be a string")
        if content is None and message["role"] != "assistant":  # An assistant may only call tools.
            raise KeyError("content")
        for part in content if isinstance(content, list) else ():
            if part["type"] not in _TEXT_PARTS:
                raise ValueError(f"this server reads only text, and not {part['type']}")


class _Checks(BaseHandler):
    """Raises ValueError for a bad request, which the server answers with status 400."""

    _required: str

    def _validate_request(self, body: dict[str, Any]) -> None:
        try:
            _Fields.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None
        if body.get(self._required) is None:
            raise ValueError(f"the request has no {self._required}")
        # Its entries become arguments of `generate`, some of which download and run other code.
        if "generation_config" in body:
            raise ValueError("generation_config is not supported")
        if options := _RENDERING_OPTIONS.intersection(body.get("chat_template_kwargs") or ()):
            raise ValueError(f"chat_template_kwargs may not set {min(options)}")
        given = {name for name, value in body.items() if value and value != _DEFAULTS.get(name)}
        given |= (
            {"logprobs"} if type(body.get("logprobs")) is int else set()
        )  # Even 0 asks for some.
        if ignored := given & self._unused_fields - _HARMLESS:
            raise ValueError(f"{min(ignored)} is not supported")
        if self.model_manager.get_engine(None).use_cb and (ignored := given & _NOT_IN_BATCHES):
            raise ValueError(f"{min(ignored)} is not supported with --continuous-batching")
        config = self.model_manager.get_engine(None).model_config.get_text_config()
        if any(int(token) >= config.vocab_size for token in body.get("logit_bias") or ()):
            raise ValueError(f"logit_bias names a token beyond the model's {config.vocab_size:,}")
        for name in (body.keys() - given) & (self._unused_fields | _NOT_IN_BATCHES):
            del body[name]  # An empty value means the same as none.
        super()._validate_request(body)

    def render_messages(self, engine: Any, messages: list[Any], body: dict[str, Any]) -> Any:
        if not engine.processor.chat_template:
            raise ValueError("the model has no chat template, so use /v1/completions")
        try:
            _require_text(messages)
            return super().render_messages(engine, messages, body)
        except KeyError as error:
            raise ValueError(f"the messages lack the field {error}") from None
        except Exception as error:  # A template is a program, and can raise nearly anything.
            raise ValueError(f"the messages cannot be read: {error}") from None

    def _check_prompt_length(self, engine: Any, inputs: dict[str, Any]) -> None:
        length = prompt_length(inputs)
        limit = self.generation_state.context_length(engine.model_config)
        if not length:
            raise ValueError("the prompt has no tokens")
        if limit and length >= limit:
            raise ValueError(
                f"the prompt is too long: it has {length:,} tokens, and the context holds "
                f"{limit:,}, including the answer"
            )

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> Any:
        """Samples if the request says how, even for a model whose own default is greedy."""
        settings = super()._build_generation_kwargs(body, model_generation_config)
        temperature, top_p = body.get("temperature"), body.get("top_p")
        if top_p == 0 or (temperature is not None and temperature < _LEAST_TEMPERATURE):
            settings |= {"do_sample": False, "temperature": None, "top_p": None}
        elif temperature or top_p:
            settings["do_sample"] = True
        if "sequence_bias" in settings:  # JSON writes a whole float as an integer.
            settings["sequence_bias"] = {k: float(v) for k, v in settings["sequence_bias"].items()}
        return settings


class Chats(_Checks, ChatCompletionHandler):
    _required = "messages"


class Completions(_Checks, CompletionHandler):
    _required = "prompt"
    _unused_fields = CompletionHandler._unused_fields | {"logit_bias", "suffix"}


class Responses(_Checks, ResponseHandler):
    _required = "input"

    @staticmethod
    def _normalize_input(body: dict[str, Any]) -> Any:
        try:
            return ResponseHandler._normalize_input(body)
        except (KeyError, TypeError) as error:
            raise ValueError(f"the input cannot be read: {error!r}") from None
