"""Times the prefill and the decoding of a Transformers model, on random data."""

import inspect
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tsquant.api import optimize_
from tsquant.cli.timing import Timing, median_seconds
from tsquant.integrations.transformers.traits import is_causal
from tsquant.kernels.cpu import ops
from tsquant.kernels.triton.kernel import linear_op
from tsquant.runtime.scope import Tally, tallying
from tsquant.tensor import QuantizedTensor

PREFILL_TOKENS = 256
DECODE_TOKENS = 32
PROMPT_TOKENS = 8
_ROUNDS = 3
# The position of the weight among each GEMM's arguments. Embedding lookups read next to nothing.
_WEIGHT_AT = {ops.linear: 1, torch.ops.aten.mm.default: 1, torch.ops.aten.addmm.default: 2}


def _random_inputs(model: Any, tokens: int) -> dict[str, Any]:
    config, kind, generator = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    if kind == "input_ids":
        text = config.get_text_config()
        tokens = min(tokens, getattr(text, "max_position_embeddings", tokens) // 2)
        ids = torch.randint(text.vocab_size, (1, tokens), generator=generator).to(model.device)
        return {kind: ids, "decoder_input_ids": ids} if config.is_encoder_decoder else {kind: ids}
    if kind == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        shape = (1, config.num_channels, config.image_size, config.image_size)
        return {kind: torch.randn(shape, generator=generator).to(model.device, model.dtype)}
    raise ValueError(f"bench can make up text or images, but this model takes {kind}")


def forward_call(model: Any, tokens: int = PREFILL_TOKENS) -> Callable[[], object]:
    """Returns a forward pass. A language model computes only its last logits, as in a prefill."""
    inputs = _random_inputs(model, tokens)
    if is_causal(model) and "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return torch.no_grad()(lambda: model(**inputs))


class _Clock(list[float]):
    """A streamer that records the time at which the prompt and each token arrive."""

    def put(self, tokens: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode_seconds(
    model: Any, prompt_tokens: int = PROMPT_TOKENS, batch: int = 1, **options: Any
) -> float:
    """Returns the mean time of a step of `generate`, by default greedy, without the prefill."""
    ids = _random_inputs(model, prompt_tokens)["input_ids"].repeat(batch, 1)
    count, clock = 1 + DECODE_TOKENS, _Clock()
    defaults = {"do_sample": False, "num_beams": 1, "pad_token_id": 0}
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        eos_token_id=torch.iinfo(torch.int32).max,  # No token has this id.
        max_new_tokens=count,
        streamer=clock,
        **defaults | options,
    )
    return (clock[-1] - clock[1]) / (len(clock) - 2)


def _experts_used(ends: torch.Tensor) -> int:
    return int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero())


class _WeightTraffic(TorchDispatchMode):
    """Counts the bytes of weights that GEMMs read."""

    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if QuantizedTensor in types:
            return NotImplemented  # The subclass then calls its kernel's ops, which arrive here.
        if func in _WEIGHT_AT:
            self.nbytes += args[_WEIGHT_AT[func]].nbytes
        elif func is ops.grouped_linear:
            self.nbytes += args[1][0].nbytes * _experts_used(args[2])
        elif func is linear_op:
            nbytes, ends = sum(part.nbytes for part in args[0]), args[6]
            self.nbytes += nbytes if ends is None else nbytes // len(ends) * _experts_used(ends)
        return func(*args, **kwargs or {})


def _time_forward(model: Any) -> float:
    return median_seconds({model: forward_call(model)}, rounds=_ROUNDS)[model]


def _time_decoding(model: Any) -> float:
    decode_seconds(model)  # The first run warms up.
    return median(decode_seconds(model) for _ in range(_ROUNDS))


def _tally_of(call: Callable[[], object]) -> Tally:
    with tallying() as tally:
        call()
    return tally


def time_model(
    plain: Any, quantized: Any, optimize: bool, kv_cache: str | None
) -> Iterator[Timing]:
    """Times a float and a quantized model, and with `optimize` the latter after `optimize_`."""
    name, forward = "prefill" if is_causal(plain) else "forward", _time_forward(plain)
    yield Timing(name, forward, _time_forward(quantized))
    if is_causal(plain):
        step, one_token = _time_decoding(plain), forward_call(quantized, 1)
        with _WeightTraffic() as traffic:
            one_token()
        yield Timing("decode, per token", step, _time_decoding(quantized), traffic.nbytes)
    if not optimize:
        return
    if plain.device.type == "cuda":
        # There only decoding is optimized. Eager decoding waits for the host, so float gains too.
        if is_causal(plain):
            optimize_(plain)
            optimize_(quantized, kv_cache=kv_cache)
            steps = _time_decoding(plain), _time_decoding(quantized)
            yield Timing("decode, both optimized", *steps, traffic.nbytes)
        return
    optimize_(quantized, kv_cache=kv_cache)
    seconds, tally = _time_forward(quantized), _tally_of(forward_call(quantized))
    yield Timing(f"{name}, optimized", forward, seconds, tally=tally)
    if is_causal(plain):
        seconds, tally = _time_decoding(quantized), _tally_of(lambda: decode_seconds(quantized))
        yield Timing("decode, optimized", step, seconds, traffic.nbytes, tally)
