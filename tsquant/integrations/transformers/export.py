"""Exports a quantized model for other engines, keeping its codes and scales."""

from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tsquant.checkpoint.atomic import drafting
from tsquant.integrations.transformers.sidecars import (
    TEXT_MODEL_FILES,
    Sidecars,
    copy_sidecars,
    warn_of_files_beside,
)
from tsquant.interop import Target, find_target, write_export
from tsquant.model.conversion import has_quantized_weights
from tsquant.model.training import frozen
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import reshard
from tsquant.weights import find_weights


def _require_exportable(model: nn.Module, target: Target, tokenizer: Any) -> None:
    if isinstance(model, nn.Module) and any(hasattr(m, "base_layer") for m in model.modules()):
        raise ValueError(
            "the model has adapters, which an export does not hold. Merge them into the float "
            "model and quantize that, or export the base model and serve the adapters beside it."
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"export needs a Transformers model, not {type(model).__name__}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a Transformers tokenizer, not {tokenizer!r}")
    target.check_model(model)
    reshard(model)
    if not has_quantized_weights(model):
        raise ValueError(
            f"no weight of this model is quantized; quantize it with {target.option} first"
        )
    formats = {}
    for weight in find_weights(model):
        value = weight.value
        if value.is_meta:
            raise ValueError(f"{weight.name} is offloaded or has no values; load the whole model")
        if isinstance(value, QuantizedTensor):
            target.require(weight, value.format)
            formats[weight] = value.format
        elif type(value) is not nn.Parameter:
            raise ValueError(
                f"{weight.name} is a {type(value).__name__}, which cannot be exported; "
                "save the model, and load it in one process"
            )
    target.check_all_weights(model, formats)


def export_model(
    model: nn.Module, path: Path, to: str, tokenizer: Any, sidecars: Sidecars | None = None
) -> None:
    """Writes the export. `sidecars` are the other files of the folder that the model came from."""
    target = find_target("to", to)
    target.check_destination(path)
    own = getattr(model, "tokenizer", None)  # A model from a GGUF file has one.
    if tokenizer is None and isinstance(own, PreTrainedTokenizerBase):
        tokenizer = own
    with frozen(model):
        _require_exportable(model, target, tokenizer)
        if sidecars is None:
            warn_of_files_beside(str(model.name_or_path), path)
        with drafting(path) as draft:
            write_export(target, model, draft, tokenizer)
            if sidecars and target.is_single_file:
                sidecars.warn_of_all_but(TEXT_MODEL_FILES, f"a {target.name.upper()} file")
            elif sidecars:
                copy_sidecars(sidecars.fetch(), draft)
