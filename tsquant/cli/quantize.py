"""`tsquant quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from torch import Tensor

from tsquant.api import quantize_, summary
from tsquant.cli import options as flags
from tsquant.cli.output import print_json, print_text, replacing_model, require_replaceable
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.pretrained import (
    load_preprocessor,
    load_pretrained,
    require_tokenizer,
    sample_text,
)
from tsquant.integrations.transformers.sampling import calibration_shape
from tsquant.integrations.transformers.texts import read_windows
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


def _calibrated(source: str, dtype: str, config: TsQuantConfig, calibration: str) -> Any:
    if calibration != "self" and not Path(calibration).exists():
        raise FileNotFoundError(f"{calibration} does not exist; --calibration takes a file or self")
    model = load_pretrained(source, dtype, must_be_float=True)
    if calibration == "self":
        quantize_(model, config, calibration="self")
    else:
        quantize_(model, config, calibration=_inputs_from_file(model, source, Path(calibration)))
    return model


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
    calibration: Annotated[
        str | None,
        typer.Option(help="'self', or a text or JSON Lines file.", metavar="self|FILE"),
    ] = None,
    dtype: flags.DTypeFlag = flags.DType.auto,
    prompt: Annotated[str | None, typer.Option(help="Show the result's answer to this.")] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Quantize a model, and save it with its tokenizer."""
    config = flags.config_from_flags(
        format, bits, group_size, zero_point, embeddings, activations, skip, override
    )
    require_replaceable(out)
    if calibration is None:
        quantized = load_pretrained(model, dtype.value, config)
    else:
        quantized = _calibrated(model, dtype.value, config, calibration)
    preprocessor = load_preprocessor(model)
    sample = sample_text(quantized, preprocessor, prompt) if prompt else None
    with replacing_model(out) as draft:
        quantized.save_pretrained(draft)
        if preprocessor is not None:
            preprocessor.save_pretrained(draft)

    report = summary(quantized)
    float_nbytes = sum(p.numel() * p.element_size() for p in quantized.parameters())
    if as_json:
        print_json(
            report.to_dict() | {"path": str(out), "float_nbytes": float_nbytes, "sample": sample}
        )
        return
    print_text(f"{report}\nSaved to {out}. The float model takes {format_bytes(float_nbytes)}.")
    if sample is not None:
        print_text(f"\n> {prompt}\n{sample}")
