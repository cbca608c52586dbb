"""The GGUF target: which models llama.cpp runs, and which formats its blocks store exactly."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from tsquant.formats import FORMATS, Format
from tsquant.interop.target import Target, Unsupported, skip_option
from tsquant.weights import Weight

BLOCK = 32  # The number of weights that share a scale.
# llama.cpp's architecture for each of Transformers' model types.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
}
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}


def _check_settings(config: Any) -> None:
    name, rope = ARCHITECTURES[config.model_type], config.rope_parameters

    def require(setting: str, value: object, *allowed: object) -> None:
        if value not in allowed:
            raise ValueError(
                f"the model has {setting}={value!r}, and a GGUF file of {name} can have only "
                f"{' or '.join(map(repr, allowed))}; export to 'compressed-tensors'"
            )

    require("hidden_act", config.hidden_act, "silu", "swish")
    require("is_causal", getattr(config, "is_causal", True), True)
    llama_only = ["llama3"] if name == "llama" else []
    require("rope_type", rope["rope_type"], "default", "linear", "yarn", *llama_only)
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    for key in rope.keys() - _ROPE_KEYS if rope["rope_type"] == "yarn" else ():
        require(key, rope[key], _YARN_DEFAULTS.get(key), None)
    if name == "qwen2":
        even_share = config.hidden_size // config.num_attention_heads
        require("head_dim", getattr(config, "head_dim", None) or even_share, even_share)
    if name == "smollm3":
        layers = range(config.num_hidden_layers)
        actual = [config.no_rope_layers[layer] for layer in layers]
        require("no_rope_layers", actual, [int(layer % 4 != 3) for layer in layers])


def block_type(format: Format) -> str | None:
    """Returns the smallest GGML type that represents every value of `format`, if there is one."""
    if format.scale_type == "e8m0":
        is_mxfp4 = format.levels == FORMATS["mxfp4"].levels and not format.outer_scale
        return "MXFP4" if is_mxfp4 else None
    if format.element != "int":
        return "IQ4_NL" if format.levels == FORMATS["lut4"].levels else None
    if format.zero_point == "float":
        return "Q4_1" if format.bits <= 4 else "Q5_1" if format.bits == 5 else None
    # Subtracting the zero point from a code takes one more bit.
    needed = format.bits + (format.zero_point == "int")
    return next((f"Q{bits}_0" for bits in (4, 5, 8) if needed <= bits), None)


class Gguf(Target):
    name = "gguf"
    quantizes_embeddings = True
    is_single_file = True

    def check_destination(self, path: Path) -> None:
        if not find_spec("gguf"):
            raise ValueError("an export to gguf needs the gguf package: pip install gguf")
        if path.is_dir():
            raise IsADirectoryError(
                f"{path} is a folder; give the name of a file, such as model.gguf"
            )
        if path.exists():
            with path.open("rb") as file:
                if file.read(4) not in (b"GGUF", b""):
                    raise FileExistsError(
                        f"{path} exists and is not a GGUF file; choose a new name"
                    )

    def check_model(self, model: nn.Module) -> None:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        if kind not in ARCHITECTURES:
            raise ValueError(
                f"gguf is written for the model types {', '.join(ARCHITECTURES)}, and this is "
                f"{kind}; 'compressed-tensors' takes the nn.Linear layers of other models"
            )
        _check_settings(model.config)

    def why_unsupported(self, weight: Weight, format: Format) -> Unsupported | None:
        if (columns := weight.value.shape[-1]) % BLOCK:
            reason = f"its {columns} inputs do not fill blocks of {BLOCK}"
            return Unsupported(reason, skip_option(weight))
        if unsupported := self.unsupported_layout(format):
            return unsupported
        if block_type(format) is None:
            if format.zero_point:
                reason = f"none of its types has a zero point beside {format.bits} bits"
                return Unsupported(reason, "zero_point=None")
            nearest = "int8" if format.bits == 8 else "lut4"
            return Unsupported(f"no type of block matches {format.name}", f"format={nearest!r}")
        if format.group_size != "row" and format.group_size % BLOCK:
            return Unsupported(f"each block of {BLOCK} has one scale", f"group_size={BLOCK}")
        if format.activations in ("int8", "fp8"):
            return Unsupported("llama.cpp does not round whole tokens", "activations='auto'")
        return None

    def candidate_formats(self, weight: Weight) -> list[Format]:
        offset = [replace(FORMATS[name], zero_point="float") for name in ("int4", "int5")]
        return [FORMATS["lut4"], FORMATS["mxfp4"], *offset, FORMATS["int5"], FORMATS["int8"]]


GGUF = Gguf()
