"""Writes a quantized model for other engines, with the codes and scales that it has."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from tsquant.integrations.exports.checking import require_exportable
from tsquant.integrations.exports.compressed_tensors import write_compressed_tensors
from tsquant.integrations.exports.destinations import drafting, require_free, require_gguf_or_free
from tsquant.model.targets import find_target


def require_writable(path: Path, to: str) -> None:
    """Says now what would otherwise fail after a model has been loaded."""
    if find_target("to", to).name != "gguf":
        require_free(path)
        return
    if not find_spec("gguf"):
        raise ValueError("an export to gguf needs the gguf package: pip install gguf")
    require_gguf_or_free(path)


def export_model(model: nn.Module, path: Path, to: str, tokenizer: Any) -> None:
    require_writable(path, to)
    require_exportable(model, find_target("to", to), tokenizer)
    with drafting(path) as draft:
        if to == "gguf":
            from tsquant.integrations.exports.gguf import write_gguf

            write_gguf(model, draft, tokenizer)
        else:
            write_compressed_tensors(model, draft, tokenizer)
