"""`tsquant bench`."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from torch import nn

from tsquant.api import dequantize_, quantize_, summary
from tsquant.cli import options as flags
from tsquant.cli.output import print_json, print_text
from tsquant.integrations.transformers import TsQuantConfig, speed
from tsquant.integrations.transformers.pretrained import load_pretrained
from tsquant.integrations.transformers.traits import is_causal
from tsquant.model.conversion import has_quantized_weights
from tsquant.model.tables import format_bytes, render_table
from tsquant.model.timing import RotatingLinear, median_seconds

_MAX_ELEMENTS = 1 << 30


class Timing(NamedTuple):
    case: str
    float_seconds: float
    quantized_seconds: float

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.quantized_seconds


def _row_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ValueError(f"--rows {text!r} is not a list of positive numbers, such as 1,16,256")
    return list(map(int, words))


def _random_layer(outputs: int, inputs: int, most_rows: int, dtype: flags.DType) -> nn.Linear:
    if (
        not 0 < outputs * inputs <= _MAX_ELEMENTS
        or most_rows * max(outputs, inputs) > _MAX_ELEMENTS
    ):
        raise ValueError("the layer, its input and its output must each have 1 to 2^30 elements")
    name = "bfloat16" if dtype is flags.DType.auto else dtype.value
    return nn.Linear(inputs, outputs, bias=False, dtype=getattr(torch, name))


def _time_layers(plain: nn.Linear, quantized: nn.Linear, row_counts: list[int]) -> Iterator[Timing]:
    linears = [RotatingLinear(layer.weight.detach()) for layer in (plain, quantized)]
    for rows in row_counts:
        input = torch.randn(rows, plain.in_features, dtype=plain.weight.dtype)
        seconds = median_seconds({linear: partial(linear, input) for linear in linears})
        yield Timing(f"{rows} row{'s' * (rows > 1)}", *seconds.values())


def _time_models(*models: nn.Module) -> Iterator[Timing]:
    seconds = median_seconds({model: speed.forward_call(model) for model in models}, rounds=3)
    yield Timing("prefill" if is_causal(models[0]) else "forward", *seconds.values())
    if is_causal(models[0]):
        steps = speed.DECODE_TOKENS
        calls = {(m, count): speed.generate_call(m, count) for m in models for count in (0, steps)}
        totals = median_seconds(calls, rounds=3)
        yield Timing(
            "decode, per token", *((totals[m, steps] - totals[m, 0]) / steps for m in models)
        )


def _float_and_quantized(model: nn.Module, config: TsQuantConfig) -> tuple[nn.Module, nn.Module]:
    twin = copy.deepcopy(model)
    if not has_quantized_weights(model):
        quantize_(twin, config)
        return model, twin
    if config != TsQuantConfig():
        raise ValueError("the model is already quantized, so it takes no quantization options")
    dequantize_(twin)
    return twin, model


def bench(
    target: Annotated[
        str, typer.Argument(help="A model's folder or Hub name, or a layer as OUTPUTSxINPUTS.")
    ],
    format: flags.FormatFlag = None,
    bits: flags.BitsFlag = None,
    group_size: flags.GroupSizeFlag = None,
    zero_point: flags.ZeroPointFlag = "none",
    embeddings: flags.EmbeddingsFlag = "auto",
    activations: flags.ActivationsFlag = "auto",
    skip: flags.SkipFlag = None,
    override: flags.OverrideFlag = None,
    dtype: flags.DTypeFlag = flags.DType.auto,
    rows: Annotated[str, typer.Option(help="For a layer: numbers of input rows.")] = "1,16,256",
    as_json: flags.JsonFlag = False,
) -> None:
    """Time a model or a layer against its float self."""
    config = flags.config_from_flags(
        format, bits, group_size, zero_point, embeddings, activations, skip, override
    )
    row_counts = _row_counts(rows)
    shape = None if Path(target).exists() else re.fullmatch(r"(\d+)[xX](\d+)", target)
    source = (
        _random_layer(int(shape[1]), int(shape[2]), max(row_counts), dtype)
        if shape
        else load_pretrained(target, dtype.value)
    )
    plain, quantized = _float_and_quantized(source, config)
    if isinstance(plain, nn.Linear) and isinstance(quantized, nn.Linear):
        timings = list(_time_layers(plain, quantized, row_counts))
    else:
        timings = list(_time_models(plain, quantized))

    before, after = summary(plain), summary(quantized)
    kernels = sorted({row.kernel for row in after.rows if row.kernel})
    float_name, threads = before.rows[0].dtype, torch.get_num_threads()
    if as_json:
        sizes = {"float_nbytes": before.nbytes, "quantized_nbytes": after.nbytes}
        results = [timing._asdict() | {"speedup": timing.speedup} for timing in timings]
        print_json(
            {
                "dtype": float_name,
                "kernels": kernels,
                "threads": threads,
                **sizes,
                "timings": results,
            }
        )
        return
    lines = [
        [
            t.case,
            f"{1e3 * t.float_seconds:.3f}",
            f"{1e3 * t.quantized_seconds:.3f}",
            f"{t.speedup:.2f}x",
        ]
        for t in timings
    ]
    print_text(render_table(["Case", f">{float_name} ms", ">Quantized ms", ">Speedup"], lines))
    print_text(
        f"{format_bytes(before.nbytes)} -> {format_bytes(after.nbytes)}; "
        f"kernel {', '.join(kernels)}; {threads} threads"
    )
