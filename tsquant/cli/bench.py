"""`tsquant bench`, which times a quantized model or layer beside the float one."""

import copy
import re
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import nn
from typer import Argument, Option

from tsquant.api import dequantize_, quantize_, summary
from tsquant.cli import common
from tsquant.cli.checking import check_products
from tsquant.cli.timing import read_bandwidth, time_layer
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.optimizing import set_kv_cache
from tsquant.integrations.transformers.pretrained import load_pretrained
from tsquant.model.conversion import has_quantized_weights
from tsquant.model.tables import format_bytes, render_table
from tsquant.runtime.scope import Tally

_MAX_ELEMENTS = 1 << 30


def _parse_rows(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ValueError(f"--rows {text!r} is not a list of positive numbers, such as 1,16,256")
    return list(map(int, words))


def _load(target: str, dtype: str, max_rows: int) -> nn.Module:
    """Loads the model that `target` names, or makes a random layer for a shape like 64x128."""
    shape = re.fullmatch(r"(\d+)[xX](\d+)", target)
    if not shape or Path(target).exists():
        return load_pretrained(target, dtype)
    n_out, n_in = map(int, shape.groups())
    if not 0 < n_out * n_in <= _MAX_ELEMENTS or max_rows * max(n_out, n_in) > _MAX_ELEMENTS:
        raise ValueError("the layer, its input and its output must each have 1 to 2^30 elements")
    layer_dtype = torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)
    return nn.Linear(n_in, n_out, bias=False, dtype=layer_dtype)


def _float_and_quantized(model: nn.Module, config: TsQuantConfig) -> tuple[Any, Any]:
    other = copy.deepcopy(model)
    if not has_quantized_weights(model):
        quantize_(other, config)
        return model, other
    if config != TsQuantConfig():
        raise ValueError("the model is already quantized, so it takes no quantization options")
    dequantize_(other)
    return other, model


def _replay_fields(tally: Tally | None) -> dict[str, Any]:
    """Returns how much of an optimized case ran natively, and what did not."""
    if tally is None:
        return {}
    ops = tally.native_ops + tally.torch_ops.total()
    return {
        "native_share": tally.native_ops / ops if ops else 0.0,
        "torch_ops": dict(tally.torch_ops.most_common()),
        "eager_modules": dict(tally.eager_calls.most_common()),
    }


def _describe_replay(result: dict[str, Any]) -> str:
    text = f"{result['case']}: {result['native_share']:.1%} of the replayed ops are native"
    for title, key in ("in torch", "torch_ops"), ("eager", "eager_modules"):
        if counts := result[key]:
            text += f"; {title}: " + ", ".join(f"{name} x{n}" for name, n in counts.items())
    return text


@common.with_quantization_flags
def bench(
    target: Annotated[str, Argument(help="A folder, Hub name, GGUF file or OUTPUTSxINPUTS.")],
    flags: common.QuantizationFlags,
    dtype: common.DTypeFlag = common.DType.auto,
    rows: Annotated[str, Option(help="Input row counts to time a layer at.")] = "1,16,256",
    optimize: Annotated[bool, Option(help="Also time a model after optimize_.")] = True,
    as_json: common.JsonFlag = False,
    kv_cache: common.KvCacheFlag = None,
    device: Annotated[
        str, Option(help="cpu, or a GPU such as cuda, which is checked too.")
    ] = "cpu",
) -> None:
    """Time a quantized model, or one linear layer, against the float one."""
    config, row_counts = flags.to_config(), _parse_rows(rows)
    if kv_cache and not optimize:
        raise ValueError("--kv-cache applies to the optimized model, so leave out --no-optimize")
    place = common.parse_device(device)
    if place.type not in ("cpu", "cuda"):
        raise ValueError(f"--device {device} cannot be timed; use cpu or cuda")
    if is_gpu := place.type == "cuda":
        torch.cuda.set_device(place)
    model = _load(target, dtype.value, max(row_counts)).to(place)
    plain, quantized = _float_and_quantized(model, config)
    checks = {"largest_error": check_products(quantized, row_counts)} if is_gpu else {}
    set_kv_cache(quantized, kv_cache)  # A model that cannot take it is refused before any timing.
    set_kv_cache(quantized, None)
    if isinstance(plain, nn.Linear):
        timings = list(time_layer(plain.weight, quantized.weight, row_counts))
    else:
        from tsquant.cli.workloads import time_model  # It relies on private torch APIs.

        timings = list(time_model(plain, quantized, optimize, kv_cache))

    before, after, bandwidth = summary(plain), summary(quantized), read_bandwidth(place)
    kernels = sorted({row.kernel for row in after.rows if row.kernel})
    float_name, threads = before.rows[0].dtype, torch.get_num_threads()
    processor = torch.cuda.get_device_name(place) if is_gpu else f"{threads} threads"
    results, table = [], []
    for timing in timings:
        case, float_seconds, seconds, nbytes, tally = timing
        speedup = float_seconds / seconds
        share = nbytes / seconds / bandwidth if nbytes else None
        measured = {name: value for name, value in timing._asdict().items() if name != "tally"}
        results.append(
            measured | {"speedup": speedup, "bandwidth_share": share} | _replay_fields(tally)
        )
        milliseconds = [f"{1e3 * each:.3f}" for each in (float_seconds, seconds)]
        table.append([case, *milliseconds, f"{speedup:.2f}x", f"{share:.0%}" if share else ""])
    if as_json:
        setup: dict[str, Any] = {"dtype": float_name, "kernels": kernels, "threads": threads}
        setup |= {"device": processor if is_gpu else "cpu", **checks}
        sizes = {"float_nbytes": before.nbytes, "quantized_nbytes": after.nbytes}
        common.print_json(setup | {"read_bytes_per_second": bandwidth, **sizes, "timings": results})
        return
    titles = ["Case", f">{float_name} ms", ">Quantized ms", ">Speedup", ">Bandwidth"]
    common.print_text(
        f"{render_table(titles, table)}\n"
        f"Memory {format_bytes(before.nbytes)} -> {format_bytes(after.nbytes)}; "
        f"kernel {', '.join(kernels)}; {processor}, which read {bandwidth / 1e9:.1f} GB/s"
    )
    if checks:
        common.print_text(f"Products are within {checks['largest_error']:.2%} of the reference.")
    for result in results:
        if "native_share" in result:
            common.print_text(_describe_replay(result))
