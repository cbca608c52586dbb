"""Greedy search and sampling with few tensor operations a token, in place of Transformers' loop."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.generation.utils import ALL_CACHE_NAMES

from tsquant.integrations.transformers.optimizing.sampling import Sampler, Sequences, last_logits
from tsquant.kernels import cpu
from tsquant.runtime.chain import Chain

_LOOP_METHODS = ("_sample", "_has_unfinished_sequences")
_INPUT_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# A method that Transformers lacks raises here, on import, and not during `generate`.
_STOCK = {n: getattr(GenerationMixin, n) for n in (*_LOOP_METHODS, *_INPUT_METHODS, "_prefill")}


def _has_stock(model: Any, names: tuple[str, ...]) -> bool:
    return all(getattr(getattr(model, name), "__func__", None) is _STOCK[name] for name in names)


def _cache_name(holder: Any) -> str | None:
    return next((name for name in ALL_CACHE_NAMES if name in holder), None)


def _positions_after(positions: Tensor) -> Iterator[Tensor]:
    """Yields `positions + 1`, `positions + 2` and so on. They cost less when made in batches."""
    while True:
        batch = [positions + step for step in range(1, 17)]
        positions = positions + len(batch)
        yield from batch


class _Inputs:
    """Makes the model's inputs for each step after the prefill.

    The model's own methods make those of the first step. If they are Transformers' and nothing but
    the token, its position and the mask changes from step to step, later steps update just these.
    """

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self._model, self.arguments = model, arguments
        self._is_encoder_decoder = model.config.is_encoder_decoder
        prefix = "decoder_" if self._is_encoder_decoder else ""
        names = ("input_ids", "position_ids", "attention_mask")
        self._ids, self._positions, self._mask = (prefix + name for name in names)
        self._inputs: dict[str, Any] | None = None
        self._cache_name: str | None = None
        self.is_regular = False
        self._next_positions: Iterator[Tensor] | None = None

    def _will_be_regular(self, inputs: dict[str, Any]) -> bool:
        return (
            _has_stock(self._model, _INPUT_METHODS)
            and self.arguments["use_cache"]
            and self._cache_name in inputs
            # A static cache gets a mask of four dimensions, which is made anew on each step.
            and not getattr(inputs[self._cache_name], "is_compileable", True)
            and inputs.get(self._mask) is self.arguments.get(self._mask)
            and not any("token_type" in name or name == "cache_position" for name in inputs)
        )

    def update(self, outputs: Any) -> None:
        """Takes the cache from a step's outputs."""
        if not self.is_regular:
            self._cache_name = _cache_name(outputs)
            self.arguments = self._model._update_model_kwargs_for_generation(
                outputs, self.arguments, is_encoder_decoder=self._is_encoder_decoder
            )
        elif self._inputs and (name := self._cache_name) and name in outputs:
            self._inputs[name] = self.arguments[name] = outputs[name]

    def after(self, sequences: Sequences, tokens: Tensor) -> dict[str, Any]:
        """Returns the inputs that follow the sequences, whose last column is `tokens`."""
        if self.is_regular and (inputs := self._inputs):
            inputs[self._ids] = tokens
            if (positions := inputs.get(self._positions)) is not None:
                self._next_positions = self._next_positions or _positions_after(positions)
                inputs[self._positions] = next(self._next_positions)
            if (mask := inputs.get(self._mask)) is not None:
                inputs[self._mask] = torch.constant_pad_nd(mask, (0, 1), 1)
            return inputs
        length = 1 if self.arguments["use_cache"] else None
        inputs = self._model.prepare_inputs_for_generation(
            sequences.read(), next_sequence_length=length, **self.arguments
        )
        if self._inputs is None:
            self._inputs, self.is_regular = inputs, self._will_be_regular(inputs)
        return inputs


def _pads(criteria: StoppingCriteriaList) -> bool:
    """Returns whether Transformers would fill finished sequences with the padding token."""
    return any(hasattr(each, "eos_token_id") for each in criteria)


class _Stopper:
    """Tracks which sequences have finished. It checks lengths and end tokens without tensors."""

    def __init__(self, criteria: StoppingCriteriaList, sequences: Sequences, config: Any) -> None:
        self._sequences = sequences
        self._limits = [each for each in criteria if type(each) is MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is EosTokenCriteria]
        self._others = [each for each in criteria if each not in self._limits + ends]
        self._end_tokens = {t for each in ends for t in each.eos_token_id.flatten().tolist()}
        # From this length on, a limit may stop the loop or warn that the model's context is full.
        lengths = [n for c in self._limits for n in (c.max_length, c.max_position_embeddings)]
        self._first_limit = min((n for n in lengths if n is not None), default=math.inf)
        self._pad = config._pad_token_tensor if _pads(criteria) else None
        self._finished = [False] * sequences.rows
        self._finished_column: Tensor | None = None

    def pad(self, tokens: Tensor) -> Tensor:
        if self._finished_column is None or self._pad is None:
            return tokens
        return torch.where(self._finished_column, self._pad, tokens)

    def is_done(self, tokens: list[int], scores: tuple[Tensor, ...] | None) -> bool:
        stops = [token in self._end_tokens for token in tokens]
        is_near_limit = self._sequences.length >= self._first_limit
        for criterion in self._limits + self._others if is_near_limit else self._others:
            ids = self._sequences.read()
            # A criterion may give one answer for the whole batch.
            answer = torch.as_tensor(criterion(ids, scores), device=ids.device)
            stops = [
                a or bool(b) for a, b in zip(stops, answer.expand(len(ids)).tolist(), strict=True)
            ]
        if any(stops):
            self._finished = [a or b for a, b in zip(self._finished, stops, strict=True)]
            self._finished_column = torch.tensor(self._finished, device="cpu")[:, None]
        return all(self._finished)


class _Records:
    """Collects what `return_dict_in_generate` asks for."""

    def __init__(self, config: Any, is_encoder_decoder: bool) -> None:
        names = ("scores", "logits", "attentions", "hidden_states")
        wanted = [name for name in names if getattr(config, f"output_{name}")]
        self._kind = (
            GenerateEncoderDecoderOutput if is_encoder_decoder else GenerateDecoderOnlyOutput
        )
        self._fields = [each.name for each in fields(self._kind)]
        # Encoder-decoders prefix these names with "encoder_", "decoder_" and "cross_".
        kept = [n for n in self._fields if n.endswith(tuple(wanted))]
        kept = kept if config.return_dict_in_generate else []
        self._of_encoder = [name for name in kept if name.startswith("encoder_")]
        self.steps: dict[str, tuple[Any, ...]] = {n: () for n in kept if n not in self._of_encoder}

    def add(self, outputs: Any, **own: Tensor | None) -> None:
        for name in self.steps:
            self.steps[name] += (own[name] if name in own else getattr(outputs, name),)

    def result(self, ids: Tensor, arguments: dict[str, Any]) -> Any:
        values: dict[str, Any] = {"sequences": ids, **self.steps}
        for name in self._of_encoder:
            values[name] = arguments["encoder_outputs"].get(name.removeprefix("encoder_"))
        if (field := _cache_name(self._fields)) and (given := _cache_name(arguments)):
            values[field] = arguments[given]
        return self._kind(**values)


def can_run(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    synced_gpus: bool = False,
    *others: Any,
    **arguments: Any,
) -> bool:
    """Returns whether `run` does what the model's own loop would do with these arguments."""
    has_pad = getattr(generation_config, "_pad_token_tensor", None) is not None
    return (
        cpu.UNAVAILABLE_BECAUSE is None
        and _has_stock(model, _LOOP_METHODS)
        and model.device.type == input_ids.device.type == "cpu"
        and input_ids.dim() == 2
        and input_ids.dtype in (torch.int64, torch.int32)
        and not synced_gpus
        and generation_config.compile_config is None
        and type(logits_processor) is LogitsProcessorList
        and type(stopping_criteria) is StoppingCriteriaList
        # Transformers has its own errors for the last two.
        and all(len(inspect.signature(p.__call__).parameters) <= 2 for p in logits_processor)
        and (has_pad or not _pads(stopping_criteria))
    )


def run(
    model: Any,
    prefill: Callable[..., Any],
    chain: Chain,
    /,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """Generates tokens, with the arguments and the result of Transformers' `_sample`.

    `prefill` takes the place of the model's `_prefill`, and `chain` calls the model after it.
    """
    config, sequences = generation_config, Sequences(input_ids)
    has_own_cache = any(getattr(x, "_is_user_defined", False) for x in arguments.values())
    outputs = prefill(input_ids, config, arguments, is_first_iteration=not config.is_assistant)
    inputs = _Inputs(model, arguments)
    sampler = Sampler(logits_processor, config.do_sample, sequences, outputs.logits)
    stopper = _Stopper(stopping_criteria, sequences, config)
    records = _Records(config, model.config.is_encoder_decoder)
    # The caller's own processors and criteria may change the model, so it is checked after them.
    kinds = map(type, (*logits_processor, *stopping_criteria))
    is_trusted = all(kind.__module__.startswith("transformers.") for kind in kinds)
    # The cache may lag behind, unless a streamer could look at it.
    may_lag = streamer is None or not has_own_cache
    with closing(chain):
        while True:
            inputs.update(outputs)
            if "scores" in records.steps or "logits" in records.steps:
                logits = last_logits(outputs.logits)
                tokens, scores = sampler.choose_with_scores(logits)
                records.add(outputs, scores=scores, logits=logits)
            else:
                tokens = sampler.choose(outputs.logits)
                records.add(outputs)
            del outputs  # The prefill's logits may be large.
            tokens = stopper.pad(tokens)
            is_done = stopper.is_done(sequences.append(tokens), records.steps.get("scores"))
            if streamer is not None:
                streamer.put(tokens[:, 0].clone())
            if is_done:
                break
            call = chain if may_lag and inputs.is_regular else chain.call_unlinked
            outputs = (call if is_trusted else model)(
                **inputs.after(sequences, tokens), return_dict=True
            )
    if streamer is not None:
        streamer.end()
    ids = sequences.read()
    return records.result(ids, inputs.arguments) if config.return_dict_in_generate else ids
