"""`tsquant quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from tsquant.api import summary
from tsquant.cli import options as flags
from tsquant.cli.output import print_json, print_text, replacing_model, require_replaceable
from tsquant.integrations.transformers.pretrained import (
    load_preprocessor,
    load_pretrained,
    sample_text,
)
from tsquant.model.tables import format_bytes


def quantize(
    model: Annotated[str, typer.Argument(help="A Transformers model: its folder or Hub name.")],
    out: Annotated[Path, typer.Argument(help="A new folder, or one with an earlier result.")],
    format: flags.FormatFlag = "int8",
    group_size: flags.GroupSizeFlag = None,
    zero_point: flags.ZeroPointFlag = "none",
    embeddings: flags.EmbeddingsFlag = "int8",
    activations: flags.ActivationsFlag = "auto",
    skip: flags.SkipFlag = None,
    override: flags.OverrideFlag = None,
    dtype: flags.DTypeFlag = flags.DType.auto,
    prompt: Annotated[str | None, typer.Option(help="Show the result's answer to this.")] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Quantize a model, and save it with its tokenizer."""
    config = flags.config_from_flags(
        format, group_size, zero_point, embeddings, activations, skip, override
    )
    require_replaceable(out)
    quantized = load_pretrained(model, dtype.value, config)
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
