"""`tsquant bench`."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import torch
import typer
from torch import nn

from tsquant.api import dequantize_, optimize_, quantize_, summary
from tsquant.cli import options as flags
from tsquant.cli import workloads
from tsquant.cli.output import print_json, print_text
from tsquant.cli.timing import RotatingLinear, median_seconds, read_bandwidth
from tsquant.cli.traffic import weight_bytes_read
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.pretrained import load_pretrained
from tsquant.integrations.transformers.traits import is_causal
from tsquant.model.conversion import has_quantized_weights
from tsquant.model.tables import format_bytes, render_table

_MAX_ELEMENTS = 1 << 30
_ROUNDS = 3


class Timing(NamedTuple):
    case: str
    float_seconds: float
    quantized_seconds: float
    # Of the quantized weights, where memory sets the pace.
    bytes_read: int | None = None

    def share_of(self, bandwidth: float) -> float | None:
        return self.bytes_read / self.quantized_seconds / bandwidth if self.bytes_read else None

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
        before, after = median_seconds({each: partial(each, input) for each in linears}).values()
        nbytes = quantized.weight.nbytes if rows == 1 else None
        yield Timing(f"{rows} row{'s' * (rows > 1)}", before, after, nbytes)


def _time_forward(model: nn.Module) -> float:
    return median_seconds({model: workloads.forward_call(model)}, rounds=_ROUNDS)[model]


def _time_decoding(model: nn.Module) -> float:
    workloads.decode_seconds(model)
    return median(workloads.decode_seconds(model) for _ in range(_ROUNDS))


def _time_models(plain: nn.Module, quantized: nn.Module, optimize: bool) -> Iterator[Timing]:
    forward = _time_forward(plain)
    yield Timing("prefill" if is_causal(plain) else "forward", forward, _time_forward(quantized))
    if not is_causal(plain):
        return
    step, nbytes = _time_decoding(plain), weight_bytes_read(workloads.forward_call(quantized, 1))
    yield Timing("decode, per token", step, _time_decoding(quantized), nbytes)
    if optimize:
        optimize_(quantized)
        yield Timing("prefill, optimized", forward, _time_forward(quantized))
        yield Timing("decode, optimized", step, _time_decoding(quantized), nbytes)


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
    optimize: Annotated[
        bool, typer.Option(help="For a language model: also time it after optimize_.")
    ] = True,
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
        timings = list(_time_models(plain, quantized, optimize))

    before, after = summary(plain), summary(quantized)
    bandwidth = read_bandwidth()
    kernels = sorted({row.kernel for row in after.rows if row.kernel})
    float_name, threads = before.rows[0].dtype, torch.get_num_threads()
    if as_json:
        sizes = {"float_nbytes": before.nbytes, "quantized_nbytes": after.nbytes}
        results = [
            t._asdict() | {"speedup": t.speedup, "bandwidth_share": t.share_of(bandwidth)}
            for t in timings
        ]
        print_json(
            {
                "dtype": float_name,
                "kernels": kernels,
                "threads": threads,
                "read_bytes_per_second": bandwidth,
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
            f"{t.share_of(bandwidth):.0%}" if t.bytes_read else "",
        ]
        for t in timings
    ]
    titles = ["Case", f">{float_name} ms", ">Quantized ms", ">Speedup", ">Bandwidth"]
    print_text(render_table(titles, lines))
    print_text(
        f"Memory {format_bytes(before.nbytes)} -> {format_bytes(after.nbytes)}; "
        f"kernel {', '.join(kernels)}; {threads} threads, which read {bandwidth / 1e9:.1f} GB/s"
    )
