"""The public functions."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from tsquant.errors import warn
from tsquant.formats import Activations, GroupSize, ZeroPoint, named_format
from tsquant.integrations import torchao
from tsquant.integrations.transformers import (
    TsQuantConfig,
    optimize,
    release_weights,
    undo_optimization,
    update_quantizers,
)
from tsquant.integrations.transformers.export import export_model
from tsquant.model.conversion import dequantize_weights, update_modules
from tsquant.model.options import Choice, Options, Overrides, Patterns
from tsquant.model.pipeline import plan_quantization
from tsquant.model.report import Report, report_on_model
from tsquant.model.selection import Filter, WeightPlan
from tsquant.model.source import ModelInMemory
from tsquant.model.storage import load_model, save_model
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import reshard
from tsquant.weights import find_weights

_FORMAT_OPTIONS = {"bits", "group_size", "zero_point", "activations"}


def quantize(
    weight: Tensor,
    format: str = "int8",
    *,
    group_size: GroupSize | None = None,
    zero_point: ZeroPoint = None,
    activations: Activations = "auto",
) -> QuantizedTensor:
    """Quantizes one weight of shape `[experts,] out, in`."""
    if not isinstance(weight, Tensor):
        hint = "; use tsquant.quantize_ for a model" if isinstance(weight, nn.Module) else ""
        raise TypeError(f"expected a tensor, not {type(weight).__name__}{hint}")
    if isinstance(weight, QuantizedTensor):
        raise ValueError(
            f"the weight is already {weight.format}; to round it again, pass weight.dequantize()"
        )
    chosen = named_format(
        format, group_size=group_size, zero_point=zero_point, activations=activations
    )
    return QuantizedTensor._from_float(weight, chosen)


def quantize_(
    model: nn.Module,
    format: str | TsQuantConfig | Any = None,
    *,
    bits: float | None = None,
    group_size: GroupSize | None = None,
    zero_point: ZeroPoint = None,
    embeddings: Choice | None = "auto",
    activations: Activations = "auto",
    skip: Patterns = None,
    overrides: Overrides = None,
    target: str | None = None,
    filter_fn: Filter | None = None,
    calibration: Iterable[Any] | Literal["self"] | None = None,
) -> Report:
    """Quantizes a model's weights in place. After an error the model is unchanged.

    It also prepares a Transformers model for `save_pretrained`. If the model got its quantized
    weights in another way, `quantize_(model, skip="*")` does only that, and changes no weight.

    Args:
        format: A format's name, or a `TsQuantConfig` or a config of torchao's in place of the
            options up to `target`. Without it or `bits`, the format is "int8".
        bits: A budget in bits per weight over the whole model, in place of a format.
        group_size: Inputs that share a scale: a multiple of 16 up to 256, or "row".
        zero_point: For integer formats: None (symmetric), "int" or "float".
        embeddings: The format of embeddings and the output head. None keeps them float. "auto"
            means "int8", or a part of the budget.
        activations: "auto" lets the kernel round inputs to int8 in small groups, and "float" does
            not. "int8" and "fp8" round each token, on every device.
        skip: Glob patterns of modules or parameters that stay float.
        overrides: From such patterns to a format's name or a dict of options. The last match wins.
        target: "gguf" or "compressed-tensors": use only what that `export` holds exactly.
        filter_fn: `(module, name) -> bool`, in place of the default selection.
        calibration: Inputs of the model (tensors, tuples or dicts), or "self", with which a
            language model writes its own.
    """
    is_config = isinstance(format, TsQuantConfig) or torchao.is_from_torchao(format)
    options = Options.parse(
        format=None if is_config else format,
        bits=bits,
        group_size=group_size,
        zero_point=zero_point,
        embeddings=embeddings,
        activations=activations,
        skip=skip,
        overrides=overrides,
        target=target,
    )
    given = [name for name, value in vars(options).items() if value != getattr(Options, name)]
    if is_config and given:
        # `bits` and `target` change the defaults of other options, so they are named first.
        option = next(name for name in ("bits", "target", *given) if name in given)
        if isinstance(format, TsQuantConfig):
            raise ValueError(f"pass {option} to the TsQuantConfig, not beside it")
        raise ValueError(f"{option} cannot go with a config of torchao's; name a format instead")
    if isinstance(format, TsQuantConfig):
        options = format._options()
        if options.calibrated and calibration is None:
            raise ValueError("this config is that of a calibrated model; pass calibration= as well")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name, not {filter_fn!r}")

    reshard(model)
    selection = None
    if torchao.is_from_torchao(format):
        selection = torchao.translate(model, format, filter_fn)
        options, filter_fn = selection
    options = replace(options, calibrated=calibration is not None)

    source = ModelInMemory(model)
    with torchao.adopting(model, selection) as converted:
        inputs = None if calibration is None else partial(_calibration_inputs, model, calibration)
        plans = plan_quantization(source, options, filter_fn, inputs)
        changes_weights = any(plan.format for plan in plans)
        if format is not None or _FORMAT_OPTIONS.intersection(given):
            _warn_if_already_quantized(model)
        elif changes_weights or options.calibrated or set(given) - {"skip"}:
            # No format was named, so the weights converted from torchao are as the caller wants.
            _warn_if_already_quantized(model, expected=converted)
    if changes_weights or converted:
        release_weights(model)
        try:
            source.quantize(plans)
        finally:
            update_quantizers(model, TsQuantConfig._of(options))
    else:
        # The weights may have been assigned, which torch does without telling them their model.
        update_modules(model)
        update_quantizers(model)
    return summary(model)


def _calibration_inputs(model: nn.Module, calibration: Any, plans: Sequence[WeightPlan]) -> Any:
    if not (isinstance(calibration, str) and calibration == "self"):
        return calibration
    from tsquant.integrations.transformers.self_calibration import sample_inputs

    return sample_inputs(model, plans)


def _warn_if_already_quantized(model: nn.Module, expected: int = 0) -> None:
    count = sum(isinstance(weight.value, QuantizedTensor) for weight in find_weights(model))
    if count > expected:
        warn(
            f"{count} of the weights are already quantized, and keep their format. To change it, "
            "start again from the float model: rounding twice adds up both errors."
        )


def dequantize_(model: nn.Module) -> None:
    """Turns every quantized weight into an ordinary, trainable parameter with the same values.

    It also undoes `optimize_`.
    """
    dequantize_weights(model)
    update_quantizers(model)
    undo_optimization(model)


def optimize_(model: nn.Module) -> None:
    """Makes `generate` of a Transformers model as fast as it can be on its present device.

    The first calls compile. What cannot be compiled runs eagerly, and a warning says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, not {type(model).__name__}")
    optimize(model)


def summary(model: nn.Module) -> Report:
    """The size and format of each parameter, and why any is float."""
    return report_on_model(model)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes one safetensors file. An earlier file is replaced only by a complete one."""
    save_model(model, Path(path))


def export(
    model: nn.Module, path: str | os.PathLike[str], *, to: str, tokenizer: Any = None
) -> None:
    """Writes a quantized Transformers model for another engine, and rounds nothing again.

    What that cannot hold is a ValueError, which names the layer and the option that would work.
    After an error nothing has changed at `path`.

    Args:
        path: A file for "gguf". A new or empty folder for "compressed-tensors".
        to: "gguf", for llama.cpp, or "compressed-tensors", for vLLM and SGLang.
        tokenizer: Is written with its chat template. "gguf" needs it.
    """
    export_model(model, Path(path), to, tokenizer)


def load(model: nn.Module, path: str | os.PathLike[str]) -> Report:
    """Loads a file, or a `save_pretrained` folder, into a float or meta-device model.

    Tensors take the model's dtype and device, or the CPU in place of the meta device. After an
    error the model is unchanged.
    """
    load_model(model, Path(path))
    release_weights(model)
    update_quantizers(model)
    return summary(model)
