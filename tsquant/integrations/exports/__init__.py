"""Writes a quantized model for other engines, with the codes and scales that it has."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from tsquant.checkpoint.atomic import drafting
from tsquant.integrations.exports.checking import require_exportable
from tsquant.integrations.exports.compressed_tensors import write_compressed_tensors
from tsquant.integrations.exports.destinations import require_free, require_gguf_or_free
from tsquant.integrations.transformers.sidecars import (
    TEXT_MODEL_FILES,
    Sidecars,
    copy_sidecars,
    warn_of_files_beside,
)
from tsquant.model.targets import find_target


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
            from tsquant.integrations.exports.gguf import write_gguf

            write_gguf(model, draft, tokenizer)
            if sidecars:
                sidecars.warn_of_all_but(TEXT_MODEL_FILES, "a GGUF file")
        else:
            write_compressed_tensors(model, draft, tokenizer)
            if sidecars:
                copy_sidecars(sidecars.fetch(), draft)
