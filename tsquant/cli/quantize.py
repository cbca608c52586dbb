"""`tsquant quantize`."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from tsquant.api import quantize_, summary
from tsquant.cli import options as flags
from tsquant.cli.output import print_json, print_text
from tsquant.cli.results import replacing_result, require_replaceable
from tsquant.cli.texts import read_windows
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.pretrained import (
    has_safetensors,
    load_config,
    load_pretrained,
    load_tokenizer,
    quantization_of,
    require_promptable,
    require_tokenizer,
    sample_text,
    saved_class,
)
from tsquant.integrations.transformers.sidecars import Sidecars, copy_sidecars
from tsquant.integrations.transformers.streaming import convert_checkpoint, quantize_checkpoint
from tsquant.integrations.transformers.streaming.routes import warn_of_unused_tensors
from tsquant.integrations.transformers.traits import calibration_shape
from tsquant.model.report import Report
from tsquant.model.tables import format_bytes


def _inputs_from_file(model: Any, source: str, path: Path) -> list[dict[str, Tensor]]:
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"a file can calibrate a text model, but this one takes {model.main_input_name}; "
            "pass its inputs to tsquant.quantize_"
        )
    inputs, sequences, length = calibration_shape(model)
    windows = read_windows(path, require_tokenizer(source), inputs * sequences, length)
    names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    return [dict.fromkeys(names, ids) for ids in windows.split(sequences)]


def _load_whole(source: str, dtype: str, config: TsQuantConfig | None = None) -> Any:
    warn_of_unused_tensors(source)
    model = load_pretrained(source, dtype, config, must_be_float=True)
    if getattr(model, "peft_config", None):  # `save_pretrained` would write the adapter alone.
        raise ValueError(
            f"{source} has an adapter beside its weights. Merge it into them, or move it away and "
            "load it onto the result."
        )
    return model


def _calibrated(source: str, dtype: str, config: TsQuantConfig, calibration: str) -> Any:
    if calibration != "self" and not Path(calibration).exists():
        raise FileNotFoundError(f"{calibration} does not exist; --calibration takes a file or self")
    model = _load_whole(source, dtype)
    if calibration == "self":
        quantize_(model, config, calibration="self")
    else:
        quantize_(model, config, calibration=_inputs_from_file(model, source, Path(calibration)))
    return model


def _quantize(
    source: str, dtype: str, config: TsQuantConfig, calibration: str | None, folder: Path
) -> Report:
    if calibration is not None:
        model = _calibrated(source, dtype, config, calibration)
    elif has_safetensors(source):
        return quantize_checkpoint(source, dtype, config, folder)
    else:
        model = _load_whole(source, dtype, config)  # A pickle cannot be read in parts.
    model.save_pretrained(folder)
    return summary(model)


def _convert(
    source: str, dtype: str, config: TsQuantConfig, rounds_embeddings: bool, folder: Path
) -> Report:
    if not has_safetensors(source):
        raise ValueError(
            f"{source} is already quantized, and only safetensors can be converted. "
            "If it has one such file under another name, rename that to model.safetensors."
        )
    options = config._options()
    embeddings = options.embeddings if rounds_embeddings else None
    return convert_checkpoint(source, dtype, embeddings, options.activations, folder)


def _refuse_rounding_again(source: str, is_given: dict[str, object]) -> None:
    if given := [flag for flag, value in is_given.items() if value]:
        raise ValueError(
            f"{source} is already quantized, and --{given[0]} would round it again. Leave that out "
            "to convert it exactly, or start from the float model."
        )


def quantize(
    model: Annotated[str, typer.Argument(help="A Transformers model: its folder or Hub name.")],
    out: Annotated[Path, typer.Argument(help="A new folder, or one with an earlier result.")],
    format: flags.FormatFlag = None,
    bits: flags.BitsFlag = None,
    group_size: flags.GroupSizeFlag = None,
    zero_point: flags.ZeroPointFlag = "none",
    embeddings: flags.EmbeddingsFlag = "auto",
    activations: flags.ActivationsFlag = "auto",
    skip: flags.SkipFlag = None,
    override: flags.OverrideFlag = None,
    target: flags.TargetFlag = None,
    calibration: Annotated[
        str | None,
        typer.Option(help="'self', or a text or JSON Lines file.", metavar="self|FILE"),
    ] = None,
    dtype: flags.DTypeFlag = flags.DType.auto,
    prompt: Annotated[str | None, typer.Option(help="Show the result's answer to this.")] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Quantize a model, or convert another library's, and save it with its other files."""
    config = flags.config_from_flags(
        format, bits, group_size, zero_point, embeddings, activations, skip, override, target
    )
    require_replaceable(out)
    source_config = load_config(model)
    if is_quantized := bool(quantization_of(source_config)):
        rounding: dict[str, object] = {
            "format": format,
            "bits": bits,
            "group-size": group_size,
            "skip": skip,
        }
        rounding |= {"zero-point": zero_point != "none", "override": override, "target": target}
        _refuse_rounding_again(model, rounding | {"calibration": calibration})
    tokenizer = load_tokenizer(model) if prompt else None
    if prompt:
        require_promptable(saved_class(model, source_config), tokenizer)
    sidecars = Sidecars(model, out).fetch()
    with replacing_result(out) as draft:
        if is_quantized:
            report = _convert(model, dtype.value, config, embeddings != "auto", draft)
        else:
            report = _quantize(model, dtype.value, config, calibration, draft)
        copy_sidecars(sidecars, draft)
    # After the save, so that a model too large to run here is not lost.
    sample = sample_text(load_pretrained(str(out), "auto"), tokenizer, prompt) if prompt else None

    float_nbytes = sum(row.numel * getattr(torch, row.dtype).itemsize for row in report.rows)
    if as_json:
        print_json(
            report.to_dict() | {"path": str(out), "float_nbytes": float_nbytes, "sample": sample}
        )
        return
    print_text(f"{report}\nSaved to {out}. The float model takes {format_bytes(float_nbytes)}.")
    if sample is not None:
        print_text(f"\n> {prompt}\n{sample}")
