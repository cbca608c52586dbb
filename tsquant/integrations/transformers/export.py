"""Writes a quantized model for other engines, with the codes and scales that it has."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tsquant.checkpoint.atomic import drafting, is_vacant
from tsquant.integrations.transformers.sidecars import (
    TEXT_MODEL_FILES,
    Sidecars,
    copy_sidecars,
    warn_of_files_beside,
)
from tsquant.interop import Target, find_target
from tsquant.interop.compressed_tensors.writer import write_compressed_tensors
from tsquant.model.conversion import has_quantized_weights
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import reshard
from tsquant.weights import find_weights


def require_free(folder: Path) -> None:
    if not is_vacant(folder):
        raise FileExistsError(f"{folder} exists and is not an empty folder; choose a new one")


def require_gguf_or_free(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file, such as model.gguf")
    if path.exists():
        with path.open("rb") as file:
            if file.read(4) not in (b"GGUF", b""):
                raise FileExistsError(f"{path} exists and is not a GGUF file; choose a new name")


def require_exportable(model: nn.Module, target: Target, tokenizer: Any) -> None:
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
    target.check_together(model, formats)


def require_writable(path: Path, to: str) -> None:
    """Says now what would otherwise fail after a model has been loaded."""
    if find_target("to", to).name != "gguf":
        require_free(path)
        return
    if not find_spec("gguf"):
        raise ValueError("an export to gguf needs the gguf package: pip install gguf")
    require_gguf_or_free(path)


def export_model(
    model: nn.Module, path: Path, to: str, tokenizer: Any, sidecars: Sidecars | None = None
) -> None:
    """Writes the export. `sidecars` are the other files of the folder that the model came from."""
    require_writable(path, to)
    require_exportable(model, find_target("to", to), tokenizer)
    if sidecars is None:
        warn_of_files_beside(str(model.name_or_path), path)
    with drafting(path) as draft:
        if to == "gguf":
            from tsquant.interop.gguf.writer import write_gguf

            write_gguf(model, draft, tokenizer)
            if sidecars:
                sidecars.warn_of_all_but(TEXT_MODEL_FILES, "a GGUF file")
        else:
            write_compressed_tensors(model, draft, tokenizer)
            if sidecars:
                copy_sidecars(sidecars.fetch(), draft)
