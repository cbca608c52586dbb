"""`tsquant quantize`, which streams a checkpoint if it can, and otherwise loads the model."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from tsquant.api import quantize_, summary
from tsquant.cli import common
from tsquant.cli.results import replacing_result, require_replaceable
from tsquant.cli.texts import read_windows
from tsquant.errors import warn
from tsquant.integrations.diffusers.folders import find_folder, models_in
from tsquant.integrations.transformers import TsQuantConfig, pretrained, sources, streaming
from tsquant.integrations.transformers.gguf import find_gguf
from tsquant.integrations.transformers.sidecars import Sidecars, copy_sidecars
from tsquant.integrations.transformers.traits import calibration_shape
from tsquant.model.report import Report, joined_reports
from tsquant.model.tables import format_bytes

_SAMPLE_TOKENS = 48
_TARGET = Option(help="gguf or compressed-tensors: use only what that export stores exactly.")
_CALIBRATION = Option(help="'self', or a text or JSON Lines file.", metavar="self|FILE")


def _parse_device(name: str | None, calibration: str | None) -> torch.device:
    if name is not None and calibration is None:
        raise ValueError("--device says where calibration runs, so it needs --calibration")
    return common.parse_device(name or "cpu")


def _read_calibration(source: str, calibration: str, model: Any) -> Any:
    """Returns "self", or the batches of a text file."""
    if calibration == "self":
        return calibration
    path = Path(calibration)
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"a file can calibrate a text model, but this one takes {model.main_input_name}; "
            "pass its inputs to tsquant.quantize_"
        )
    batches, batch_size, length = calibration_shape(model)
    windows = read_windows(path, sources.require_tokenizer(source), batches * batch_size, length)
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return [dict.fromkeys(names, ids) for ids in windows.split(batch_size)]


def _can_stay_on_disk(source: str) -> bool:
    return sources.has_safetensors(source) and not sources.has_adapter(source)


def _quantize_in_memory(
    source: str,
    dtype: str,
    config: TsQuantConfig,
    calibration: str | None,
    device: torch.device,
    folder: Path,
) -> Report:
    if not find_gguf(source):
        streaming.warn_of_unused_tensors(source)
    on_load = config if calibration is None else None
    model = pretrained.load_pretrained(source, dtype, on_load, must_be_float=True)
    if getattr(model, "peft_config", None):  # `save_pretrained` would write the adapter alone.
        raise ValueError(
            f"{source} has an adapter beside its weights. Merge it into them, or move it away and "
            "load it onto the result."
        )
    if calibration is not None:
        data = _read_calibration(source, calibration, model)
        quantize_(model.to(device), config, calibration=data)
    model.save_pretrained(folder)
    return summary(model)


def _require_convertible(source: str, flags: dict[str, Any]) -> None:
    """Raises unless another library's checkpoint can be converted exactly under these flags."""
    for name, value in flags.items():
        is_given = value != "none" if name in ("zero_point", "convolutions") else bool(value)
        if is_given and name not in ("embeddings", "activations"):
            raise ValueError(
                f"{source} is already quantized, and --{name.replace('_', '-')} would round it "
                "again. Leave that out to convert it exactly, or start from the float model."
            )


def _sample_text(model: Any, tokenizer: Any, prompt: str) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=_SAMPLE_TOKENS, do_sample=False)[0]
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.decode(output[start:], skip_special_tokens=True)


def _quantize_diffusers(
    folder: Path,
    out: Path,
    config: TsQuantConfig,
    dtype: str,
    unsupported: dict[str, str | None],
    as_json: bool,
) -> None:
    from tsquant.integrations.diffusers.pipelines import quantize_folder

    if given := [name for name, value in unsupported.items() if value is not None]:
        raise ValueError(f"--{given[0]} is for Transformers' models, and this one is diffusers'")
    with replacing_result(out) as draft:
        reports = quantize_folder(folder, config._options(), dtype, draft)
    _print_result(joined_reports(reports), out, as_json)
    if not as_json and (others := [name for name in models_in(folder) if name not in reports]):
        common.print_text(f"Copied as they are, and not counted above: {', '.join(others)}.")


@common.with_quantization_flags
def quantize(
    model: Annotated[str, Argument(help="A model or pipeline: its folder, Hub name or GGUF file.")],
    out: Annotated[Path, Argument(help="A new folder, or one with an earlier result.")],
    flags: common.QuantizationFlags,
    target: Annotated[str | None, _TARGET] = None,
    calibration: Annotated[str | None, _CALIBRATION] = None,
    device: Annotated[str | None, Option(help="Where to calibrate, such as cuda.")] = None,
    dtype: common.DTypeFlag = common.DType.auto,
    prompt: Annotated[str | None, Option(help="Print the saved model's reply to this.")] = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Quantize a model, or convert another library's, and save it with its other files."""
    config = flags.to_config(target)
    require_replaceable(out)
    place = _parse_device(device, calibration)
    if folder := find_folder(model):
        unsupported = {"target": target, "calibration": calibration, "prompt": prompt}
        _quantize_diffusers(folder, out, config, dtype.value, unsupported, as_json)
        return
    if out.suffix == ".gguf":
        warn(
            f"{out} will be a folder with a tsquant checkpoint, which llama.cpp cannot open. For a "
            "GGUF file, quantize with --target gguf, and then run `tsquant export` with --to gguf."
        )
    file, source_config = sources.open_gguf_model(model), sources.load_config(model)
    if is_quantized := bool(sources.quantization_of(source_config)):
        _require_convertible(model, vars(flags) | {"target": target, "calibration": calibration})
        if not file:
            sources.require_safetensors(model)
    if calibration and calibration != "self" and not Path(calibration).exists():
        raise FileNotFoundError(f"{calibration} does not exist; --calibration takes a file or self")
    if prompt:
        tokenizer = sources.load_tokenizer(model)
        kind = sources.saved_class(model, source_config)
        if not (kind.can_generate() and kind.main_input_name == "input_ids" and tokenizer):
            raise ValueError(
                "--prompt needs a model that generates text from text, with a tokenizer"
            )
    sidecars = {} if file else Sidecars(model, out).fetch()
    with replacing_result(out) as draft:
        if file and (own_tokenizer := file.tokenizer_or_warn()) is not None:
            own_tokenizer.save_pretrained(draft)
        if is_quantized:
            options = config._options()
            embeddings = None if flags.embeddings == "auto" else options.embeddings
            convert = streaming.convert_gguf if file else streaming.convert_checkpoint
            report = convert(model, dtype.value, embeddings, options.activations, draft)
        elif calibration is None and file:
            report = streaming.quantize_gguf(model, dtype.value, config, draft)
        elif calibration is None and sources.has_safetensors(model):
            report = streaming.quantize_checkpoint(model, dtype.value, config, draft)
        elif calibration and not file and _can_stay_on_disk(model):
            examples = partial(_read_calibration, model, calibration)
            report = streaming.calibrate_checkpoint(
                model, dtype.value, config, examples, place, draft
            )
        else:  # A pickle or a GGUF file cannot be read in any order.
            report = _quantize_in_memory(model, dtype.value, config, calibration, place, draft)
        copy_sidecars(sidecars, draft)
    sample = None
    if prompt:  # This comes after the save, so that a model too large to run here is not lost.
        sample = _sample_text(pretrained.load_pretrained(str(out), "auto"), tokenizer, prompt)
    _print_result(report, out, as_json, prompt, sample)


def _print_result(
    report: Report, out: Path, as_json: bool, prompt: str | None = None, sample: str | None = None
) -> None:
    nbytes = sum(row.numel * getattr(torch, row.dtype).itemsize for row in report.rows)
    if as_json:
        extras = {"path": str(out), "float_nbytes": nbytes, "sample": sample}
        common.print_json(report.to_dict() | extras)
        return
    common.print_text(f"{report}\nSaved to {out}. The float model takes {format_bytes(nbytes)}.")
    if sample is not None:
        common.print_text(f"\n> {prompt}\n{sample}")
