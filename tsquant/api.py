"""The public functions, which `tsquant` exports."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

from torch import Tensor, nn

from tsquant.errors import warn
from tsquant.formats import Activations, GroupSize, ZeroPoint, named_format
from tsquant.integrations import diffusers, onnx, torchao, transformers  # noqa: F401
from tsquant.integrations.transformers import (
    TsQuantConfig,
    optimize,
    release_weights,
    undo_optimization,
)
from tsquant.integrations.transformers.quantizing import examples_for
from tsquant.model.conversion import dequantize_weights, has_quantized_weights, update_modules
from tsquant.model.options import Choice, Options, Overrides, Patterns
from tsquant.model.pipeline import plan_quantization
from tsquant.model.report import Report, report_on_model
from tsquant.model.selection import Filter, select
from tsquant.model.source import ModelInMemory
from tsquant.model.storage import load_model, save_model
from tsquant.model.training import add_masters, count_settled, drop_masters, frozen, has_masters
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import refuse_shards, reshard
from tsquant.weights import Weight, find_weights

_FORMAT_OPTIONS = {"bits", "group_size", "zero_point", "activations"}


def quantize(
    weight: Tensor,
    format: str = "int8",
    *,
    group_size: GroupSize | None = None,
    zero_point: ZeroPoint = None,
    activations: Activations = "auto",
) -> QuantizedTensor:
    """Quantizes one weight, and leaves the original unchanged.

    Args:
        weight: A float tensor of shape `[out, in]` or `[experts, out, in]`.
        format, group_size, zero_point, activations: See `quantize_`.

    Returns:
        A `QuantizedTensor` with the shape, dtype and device of `weight`.

    Raises:
        TypeError: `weight` is not a tensor.
        ValueError: An option is invalid, or `weight` is not finite or is already quantized.

    Example:
        >>> import torch, tsquant
        >>> weight = tsquant.quantize(torch.randn(32, 64))
        >>> torch.nn.functional.linear(torch.randn(2, 64), weight).shape
        torch.Size([2, 32])
    """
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
    convolutions: Choice | None = None,
    activations: Activations = "auto",
    skip: Patterns = None,
    overrides: Overrides = None,
    target: str | None = None,
    filter_fn: Filter | None = None,
    calibration: Iterable[Any] | Literal["self"] | None = None,
    trainable: bool = False,
) -> Report:
    """Quantizes a model's weights in place. If an argument is refused, the model is unchanged.

    The default, int8, is near-lossless. For about 4 bits use `bits=4.55`, which is better and
    smaller than "int4". Add `calibration="self"` for the best quality.

    The call also prepares a Transformers model for `save_pretrained`, and a diffusers model once
    `tsquant.diffusers` is imported. If the weights were quantized in another way,
    `quantize_(model, skip="*")` prepares it and quantizes nothing.

    Args:
        model: Any module that has linear layers, embeddings, experts or convolutions.
        format: A quantization format's name, "int8" by default. Alternatively, a `TsQuantConfig` or
            a torchao config, which takes only `filter_fn`, `calibration` and `trainable` beside it.
        bits: A budget in bits per weight over the whole model, in place of a format.
        group_size: How many input features share a scale: a multiple of 16 up to 256, or "row".
        zero_point: The zero point of an integer format: None (symmetric), "int" or "float".
        embeddings: The format of embeddings and the output head. None keeps them float. "auto"
            means "int8", or with `bits`, that the budget chooses their format too. With
            target="compressed-tensors", "auto" keeps them float.
        convolutions: The format of convolutions. None keeps them float. "auto" means "int8", or
            with `bits`, that the budget chooses their format too.
        activations: "auto" lets the kernel round activations to int8 in small groups, and "float"
            never rounds them. "int8" and "fp8" quantize them per token, on every device.
        skip: Glob patterns of modules or parameters that stay float.
        overrides: Maps glob patterns to a format's name or a dict of options. The last match wins.
        target: An export target, "gguf" or "compressed-tensors". Only formats it supports are used.
        filter_fn: A function `(module, name) -> bool` that replaces the default selection.
        calibration: Examples (tensors, tuples or dicts) for GPTQ, or "self", with which a
            causal language model generates its own calibration text.
        trainable: Whether the weights keep float masters, for quantization-aware training. Given
            alone, it makes a model's quantized weights trainable. A later `quantize_(model)`, with
            no options, only drops the masters.

    Returns:
        A `Report` on the quantized model. Print it to see each weight's format.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An option or calibration example is invalid, a weight is not finite, the budget
            is too small, or there is nothing to quantize.

    Example:
        >>> import torch, tsquant
        >>> tsquant.quantize_(torch.nn.Linear(512, 512), bits=4.55).bits_per_weight <= 4.55
        True
    """
    is_config = isinstance(format, TsQuantConfig) or torchao.is_from_torchao(format)
    options = Options.parse(
        format=None if is_config else format,
        bits=bits,
        group_size=group_size,
        zero_point=zero_point,
        embeddings=embeddings,
        convolutions=convolutions,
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
        calibration = format._data() if calibration is None else calibration
        if options.calibrated and calibration is None:
            raise ValueError("this config is that of a calibrated model; pass calibration= as well")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name, not {filter_fn!r}")

    if not isinstance(trainable, bool):
        raise TypeError(f"trainable must be True or False, not {trainable!r}")

    reshard(model)
    if step := torchao.qat_step(format):
        if step == "convert":
            if trainable or calibration is not None:
                raise ValueError("the convert step takes neither trainable nor calibration")
            torchao.convert(model, format, filter_fn)
            _update_quantizers(model)
            return summary(model)
        format, trainable = cast(Any, format).base_config, True
    is_bare = format is None and not given and filter_fn is None and calibration is None
    weights = find_weights(model)
    if concerns_training := trainable or has_masters(model):
        refuse_shards(model, "adding or dropping masters")
    if is_bare and (has_quantized_weights(model) if trainable else has_masters(model)):
        _set_trainable(model, weights, trainable, {})
        return summary(model)

    selection = None
    if torchao.is_from_torchao(format):
        selection = torchao.translate(model, format, filter_fn)
        options, filter_fn = selection
    options = replace(options, calibrated=calibration is not None)

    source = ModelInMemory(model)
    with torchao.adopting(model, selection) as converted, frozen(model):
        examples = examples_for(model, calibration)
        plans = plan_quantization(source, options, filter_fn, examples)
        changes_weights = any(plan.format for plan in plans)
        chosen, settled = [], 0
        if concerns_training:
            chosen = [p for p in select(model, find_weights(model), options, filter_fn) if p.format]
            settled = count_settled(model, chosen)
        if format is not None or _FORMAT_OPTIONS.intersection(given):
            _warn_if_already_quantized(model, expected=settled)
        elif changes_weights or options.calibrated or set(given) - {"skip"}:
            # No format was named, so the weights converted from torchao need no warning.
            _warn_if_already_quantized(model, expected=max(converted, settled))
    originals = {plan.weight.name: plan.weight.value for plan in plans if plan.format and trainable}
    if changes_weights or converted:
        _warn_if_meant_to_train([plan.weight for plan in plans if plan.format and not trainable])
        release_weights(model)
        try:
            source.quantize(plans)
        finally:
            _update_quantizers(model, TsQuantConfig._of(options))
    else:
        # Quantized weights that the caller assigned still need their names and module labels.
        update_modules(model)
        _update_quantizers(model)
    if chosen:
        _set_trainable(model, [plan.weight for plan in chosen], trainable, originals)
    return summary(model)


def _update_quantizers(model: nn.Module, config: TsQuantConfig | None = None) -> None:
    transformers.update_quantizers(model, config)
    diffusers.update_quantizers(model, config)


def _set_trainable(
    model: nn.Module, weights: Sequence[Weight], trainable: bool, originals: dict[str, Tensor]
) -> None:
    try:
        if trainable:
            undo_optimization(model)
            add_masters(model, weights, originals)
        else:
            drop_masters(model, weights)
    finally:
        _update_quantizers(model)


def _warn_if_already_quantized(model: nn.Module, expected: int = 0) -> None:
    count = sum(isinstance(weight.value, QuantizedTensor) for weight in find_weights(model))
    if count > expected:
        warn(
            f"{count} of the weights are already quantized, and keep their format. To change it, "
            "start again from the float model: rounding twice adds up both errors."
        )


def _warn_if_meant_to_train(weights: list[Weight]) -> None:
    """Warns if the caller has frozen most of these weights, since the rest are about to freeze."""
    trainable = [weight for weight in weights if weight.value.requires_grad]
    sizes = [sum(weight.value.numel() for weight in group) for group in (trainable, weights)]
    if 0 < 2 * sizes[0] < sizes[1]:
        more = f" and {len(trainable) - 1} more" if len(trainable) > 1 else ""
        warn(
            f"quantizing froze {trainable[0].name}{more}, which had been left trainable. To train "
            "a weight, keep it float with `skip`."
        )


def dequantize_(model: nn.Module) -> None:
    """Turns each quantized weight into a trainable float parameter, and undoes `optimize_`.

    Args:
        model: The module to change in place.

    Raises:
        ValueError: The model is sharded over several processes.

    Example:
        >>> import torch, tsquant
        >>> model = torch.nn.Linear(64, 64)
        >>> report = tsquant.quantize_(model)
        >>> tsquant.dequantize_(model)  # The weight keeps its rounded values.
    """
    dequantize_weights(model)
    _update_quantizers(model)
    undo_optimization(model)


def optimize_(model: nn.Module, *, kv_cache: str | None = None) -> None:
    """Speeds up inference, on the device that the model is on now.

    On a CPU, the first call of each kind records the ops of `forward`, and all calls replay them
    natively. What cannot be replayed runs eagerly, and a warning says why. On a GPU, `generate` of
    a causal language model decodes in CUDA graphs.

    Args:
        model: Any module, float or quantized. It is replayed in eval mode, with gradients off.
        kv_cache: "int8" or "int4" quantizes the KV cache of a causal language model on a CPU, to
            about a half or a third of its size in bfloat16. None means a float cache.

    Raises:
        TypeError: `model` is not a module.
        ValueError: The model is sharded over several processes, has trainable quantized weights,
            or cannot take `kv_cache`.

    Example:
        >>> import torch, tsquant
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> report = tsquant.quantize_(model)
        >>> tsquant.optimize_(model)
        >>> with torch.no_grad():
        ...     model(torch.ones(3, 64)).shape
        torch.Size([3, 64])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, not {type(model).__name__}")
    optimize(model, kv_cache)


def summary(model: nn.Module) -> Report:
    """Describes a model's parameters, without changing them.

    Args:
        model: Any module, quantized or not.

    Returns:
        A `Report` of each parameter's size and format, and why any is float.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> import torch, tsquant
        >>> tsquant.summary(torch.nn.Linear(64, 64)).bits_per_weight
        32.0
    """
    return report_on_model(model)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model's tensors to one safetensors file, for `load` to read.

    Args:
        model: Any module, quantized or not. If it is distributed, every rank must make this call.
        path: The file to create or replace.

    Raises:
        OSError: The file cannot be written. An earlier file at `path` stays intact.

    Example:
        >>> import torch, tsquant
        >>> model = torch.nn.Linear(64, 64)
        >>> report = tsquant.quantize_(model)
        >>> tsquant.save(model, "model.safetensors")
    """
    save_model(model, Path(path))


def export(
    model: nn.Module, path: str | os.PathLike[str], *, to: str, tokenizer: Any = None
) -> None:
    """Writes a quantized Transformers model for another engine, without rounding it again.

    Args:
        model: A model that was quantized with `target=` set to the same value as `to`.
        path: A file for "gguf", and a new or empty folder for "compressed-tensors".
        to: "gguf" for llama.cpp, or "compressed-tensors" for vLLM and SGLang.
        tokenizer: The tokenizer to write, with its chat template. "gguf" needs one. It defaults to
            `model.tokenizer`, which a model from a GGUF file has.

    Raises:
        TypeError: `model` or `tokenizer` is not from Transformers.
        ValueError: The target does not support a layer. The message names an option that works.
        OSError: `path` is in use or cannot be written. After any error, `path` is unchanged.

    Example:
        >>> import transformers, tsquant
        >>> config = transformers.LlamaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1)
        >>> model = transformers.LlamaForCausalLM(config)
        >>> report = tsquant.quantize_(model, target="compressed-tensors")
        >>> tsquant.export(model, "exported", to="compressed-tensors")
    """
    from tsquant.integrations.transformers.export import export_model

    export_model(model, Path(path), to, tokenizer)


def from_pretrained(source: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Opens a checkpoint as a Transformers model of the class that saved it, in eval mode.

    The checkpoint may be float, tsquant's, or quantized by another library. Another library's
    weights keep their values and are never expanded to floats, and that library is not needed.

    Args:
        source: A folder, a Hub name or a GGUF file.
        kwargs: Keywords of Transformers' `from_pretrained`, such as `dtype`, `device_map`,
            `revision` or a field of the config. A float source also takes `quantization_config`.
            `gguf_file` names a GGUF file in a folder or repository.

    Returns:
        The model, which can be optimized, saved with `save_pretrained` and exported. The model of a
        GGUF file has the file's tokenizer as `model.tokenizer`.

    Raises:
        ValueError: The checkpoint is damaged, lacks a weight, or cannot be converted exactly.
        TypeError: A keyword does not apply to the source.
        OSError: The source cannot be found or read.

    Example:
        >>> import transformers, tsquant
        >>> tiny = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2)
        >>> transformers.GPT2LMHeadModel(tiny).save_pretrained("tiny")
        >>> type(tsquant.from_pretrained("tiny", dtype="bfloat16")).__name__
        'GPT2LMHeadModel'
    """
    from tsquant.integrations.transformers.pretrained import open_model

    return open_model(os.fspath(source), True, **kwargs)


def load(model: nn.Module, path: str | os.PathLike[str]) -> Report:
    """Loads a checkpoint into a float or meta-device model, in place.

    Args:
        model: The module to fill. It keeps its dtypes and devices, except that meta becomes CPU.
        path: A file from `save`, or a folder from `save_pretrained`.

    Returns:
        A `Report` on the loaded model.

    Raises:
        CheckpointError: The file is damaged, too new or for another model. `model` is unchanged.

    Example:
        >>> import torch, tsquant
        >>> tsquant.save(torch.nn.Linear(64, 64), "model.safetensors")
        >>> report = tsquant.load(torch.nn.Linear(64, 64, device="meta"), "model.safetensors")
    """
    load_model(model, Path(path))
    release_weights(model)
    _update_quantizers(model)
    return summary(model)
