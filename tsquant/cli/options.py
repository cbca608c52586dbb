"""The flags that several commands share."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer

from tsquant.formats import FORMATS
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.model.options import Choice


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


FormatFlag = Annotated[
    str | None,
    typer.Option("--format", "-f", help=f"One of {', '.join(FORMATS)}.", show_default="int8"),
]
BitsFlag = Annotated[
    float | None, typer.Option(help="A budget in bits per weight, in place of a format.")
]
GroupSizeFlag = Annotated[
    str | None,
    typer.Option(help="Inputs that share a scale: a multiple of 16 up to 256, or 'row'."),
]
ZeroPointFlag = Annotated[str, typer.Option(help="For integer formats: none, int or float.")]
EmbeddingsFlag = Annotated[
    str,
    typer.Option(
        help="Format of embeddings and the output head. 'none' keeps them float, and 'auto' means "
        "int8 or a part of the budget."
    ),
]
ActivationsFlag = Annotated[str, typer.Option(help="One of auto, float, int8 or fp8.")]
SkipFlag = Annotated[
    list[str] | None, typer.Option(help="Glob pattern of weights that stay float. May be repeated.")
]
OverrideFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--override",
        "--overrides",
        help="PATTERN=FORMAT, or PATTERN= and a JSON object of options. May be repeated.",
    ),
]
TargetFlag = Annotated[
    str | None,
    typer.Option(help="gguf or compressed-tensors: use only what that export holds exactly."),
]
DTypeFlag = Annotated[DType, typer.Option(help="The type to compute in; auto is the model's own.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def _unless_none(text: str) -> Any:
    return None if text.lower() == "none" else text


def _override(text: str) -> tuple[str, Choice]:
    pattern, separator, choice = text.partition("=")
    if not separator:
        raise ValueError(f"--override {text!r} is not of the form PATTERN=FORMAT")
    try:
        return pattern.strip(), json.loads(choice) if "{" in choice else choice.strip()
    except json.JSONDecodeError as error:
        raise ValueError(f"--override {text!r} does not hold valid JSON: {error}") from None


def config_from_flags(
    format: str | None,
    bits: float | None,
    group_size: Any,
    zero_point: str,
    embeddings: str,
    activations: Any,
    skip: list[str] | None,
    override: list[str] | None,
    target: str | None = None,
) -> TsQuantConfig:
    return TsQuantConfig(
        format,
        bits=bits,
        group_size=int(group_size) if group_size and group_size.isdecimal() else group_size,
        zero_point=_unless_none(zero_point),
        embeddings=_unless_none(embeddings),
        activations=activations,
        skip=skip,
        overrides=[_override(text) for text in override or ()],
        target=target,
    )
