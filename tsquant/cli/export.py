"""`tsquant export`, which writes a quantized model in the format of another engine."""

from pathlib import Path
from typing import Annotated

import typer

from tsquant.cli.common import DType, DTypeFlag, JsonFlag, print_json, print_text
from tsquant.integrations.transformers import pretrained, sources
from tsquant.integrations.transformers.export import export_model
from tsquant.integrations.transformers.sidecars import Sidecars
from tsquant.interop import find_target
from tsquant.model.tables import format_bytes


def export(
    model: Annotated[str, typer.Argument(help="A quantized model: folder, Hub name or GGUF file.")],
    out: Annotated[Path, typer.Argument(help="A file for gguf, or else a new folder.")],
    to: Annotated[str, typer.Option(help="gguf or compressed-tensors.")],
    dtype: DTypeFlag = DType.auto,
    as_json: JsonFlag = False,
) -> None:
    """Write a quantized model for llama.cpp, vLLM or SGLang, without rounding it again."""
    target = find_target("to", to)
    target.check_destination(out)  # Before the model is loaded, which may take long.
    file = sources.open_gguf_model(model)
    if target.is_single_file:
        tokenizer = sources.require_tokenizer(model)
    else:  # A folder's tokenizer is copied with its other files.
        tokenizer = file.tokenizer_or_warn() if file else None
    loaded = pretrained.load_pretrained(model, dtype.value)
    export_model(loaded, out, to, tokenizer, None if file else Sidecars(model, out))
    nbytes = sum(path.stat().st_size for path in (out, *out.rglob("*")) if path.is_file())
    if as_json:
        print_json({"path": str(out), "to": to, "nbytes": nbytes})
    else:
        print_text(f"Exported to {out}, which takes {format_bytes(nbytes)}.")
