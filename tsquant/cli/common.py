"""What the commands share: their flags, and how they load and print."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TextIO

import torch
from typer import Argument, Option

from tsquant.api import optimize_
from tsquant.formats import FORMATS
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.pretrained import load_pretrained
from tsquant.integrations.transformers.traits import is_causal
from tsquant.model.options import Choice
from tsquant.model.tables import printable


class DType(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class KvCache(StrEnum):
    int8 = "int8"
    int4 = "int4"


_DTYPE_HELP = "The type to compute in: float32, bfloat16, float16, or auto for the model's own."
DTypeFlag = Annotated[DType, Option(help=_DTYPE_HELP, metavar="<dtype>")]
_KV_CACHE_HELP = "Quantize the KV cache, which otherwise stays float."
KvCacheFlag = Annotated[KvCache | None, Option(help=_KV_CACHE_HELP)]
LanguageModelArgument = Annotated[str, Argument(help="A model's folder, Hub name or GGUF file.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]

_FORMAT = Option("--format", "-f", help=f"One of {', '.join(FORMATS)}.", show_default="int8")
_BITS = Option(help="A budget in bits per weight, in place of a format.")
_GROUP_SIZE = Option(help="Input features per scale: a multiple of 16 up to 256, or 'row'.")
_EMBEDDINGS = Option(
    help="Format of embeddings and the output head. 'none' keeps them float, and 'auto' means "
    "int8, the budget's choice with --bits, or float with --target compressed-tensors."
)
_CONVOLUTIONS = Option(
    help="Format of convolutions. 'none' keeps them float, and 'auto' means int8, or the budget's "
    "choice with --bits."
)
_SKIP = Option(help="Glob pattern of weights that stay float. May be repeated.")
_OVERRIDE_HELP = "PATTERN=FORMAT, or PATTERN= and a JSON object of options. May be repeated."
_OVERRIDE = Option("--override", "--overrides", help=_OVERRIDE_HELP)


@dataclass
class QuantizationFlags:
    """The flags that correspond to the options of `quantize_`."""

    format: Annotated[str | None, _FORMAT] = None
    bits: Annotated[float | None, _BITS] = None
    group_size: Annotated[str | None, _GROUP_SIZE] = None
    zero_point: Annotated[str, Option(help="For integer formats: none, int or float.")] = "none"
    embeddings: Annotated[str, _EMBEDDINGS] = "auto"
    convolutions: Annotated[str, _CONVOLUTIONS] = "none"
    activations: Annotated[str, Option(help="One of auto, float, int8 or fp8.")] = "auto"
    skip: Annotated[list[str] | None, _SKIP] = None
    override: Annotated[list[str] | None, _OVERRIDE] = None

    def to_config(self, target: str | None = None) -> TsQuantConfig:
        options: dict[str, Any] = vars(self).copy()
        options["overrides"] = [_parse_override(text) for text in options.pop("override") or ()]
        if self.group_size and self.group_size.isdecimal():
            options["group_size"] = int(self.group_size)
        for name in ("zero_point", "embeddings", "convolutions"):
            if options[name].lower() == "none":
                options[name] = None
        return TsQuantConfig(**options, target=target)


def _parse_override(text: str) -> tuple[str, Choice]:
    pattern, separator, choice = text.partition("=")
    if not separator:
        raise ValueError(f"--override {text!r} is not of the form PATTERN=FORMAT")
    try:
        return pattern.strip(), json.loads(choice) if "{" in choice else choice.strip()
    except json.JSONDecodeError as error:
        raise ValueError(f"--override {text!r} does not hold valid JSON: {error}") from None


def with_quantization_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Expands a command's `flags` parameter into the fields of `QuantizationFlags`, for Typer."""
    fields = signature(QuantizationFlags).parameters
    parameters: list[Parameter] = []
    for parameter in signature(command).parameters.values():
        parameters += fields.values() if parameter.name == "flags" else [parameter]

    @wraps(command)
    def run(**arguments: Any) -> None:
        flags = QuantizationFlags(**{name: arguments.pop(name) for name in fields})
        command(flags=flags, **arguments)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


def load_language_model(source: str, dtype: DType, kv_cache: KvCache | None) -> Any:
    """Loads a causal language model, float or quantized, and optimizes it."""
    model = load_pretrained(source, dtype.value)
    if not is_causal(model):
        raise ValueError(f"{source} is a {type(model).__name__}, not a causal language model")
    model.generation_config.cache_implementation = None  # A static cache could not grow.
    optimize_(model, kv_cache=kv_cache)
    return model


def print_text(text: str, file: TextIO | None = None) -> None:
    """Prints lines with control characters escaped, since names in them come from files."""
    print("\n".join(map(printable, text.split("\n"))), file=file)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def parse_device(name: str) -> torch.device:
    """Returns the device that `--device` names, if it can compute here."""
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # The meta device has no values.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"--device {name} cannot be used: {reason}") from None
