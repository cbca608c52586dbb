"""Llama and its close relatives: Mistral, Mixtral, SmolLM3 and Phi-3."""

from typing import Any

from torch import Tensor

from tsquant.errors import warn
from tsquant.interop.gguf import rope
from tsquant.interop.gguf.architectures.base import Contents, Settings
from tsquant.interop.gguf.architectures.decoder import EXPERT_COUNTS, Decoder
from tsquant.interop.gguf.storage import Storage, swap_axes

_ORIGINAL = "original_max_position_embeddings"


class PairedRope(Decoder):
    """A decoder in which llama.cpp's RoPE rotates adjacent pairs, so Q and K are reordered."""

    def storage(self, name: str) -> Storage:
        if ".q_proj." in name or ".k_proj." in name:
            return Storage(rows=lambda rows: swap_axes(rows, 2, self.head_size // 2))
        return super().storage(name)


class Llama(PairedRope):
    name, model_type, class_name = "llama", "llama", "LlamaForCausalLM"
    optional_biases = (*Decoder.optional_biases, "o_proj", "gate_proj", "up_proj", "down_proj")
    rope_types = (*Decoder.rope_types, "llama3", "longrope")

    def check(self) -> None:
        super().check()
        if self.rope["rope_type"] == "longrope" and not rope.is_plain_divisors(self.rope):
            self.require("rope_type", "longrope", *self.rope_types[:-1])

    def rope_tensors(self) -> dict[str, Tensor]:
        return rope.divisor_tensors(self.rope, self.rope_size)

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        keys.ignore("tensor_data_layout")  # Early files describe their origin here.
        if rope.DIVISORS in contents.rope_tensors:
            settings["rope_parameters"] = rope.read_divisors(
                keys, contents.rope_tensors, settings["rope_parameters"], settings["head_dim"]
            )
        return settings | {
            "attention_bias": "blk.0.attn_output.bias" in contents.shapes,
            "mlp_bias": "blk.0.ffn_down.bias" in contents.shapes,
        }


class Mistral(Llama):
    """A file does not say that it holds Mistral, so it is read as Llama."""

    model_type, class_name = "mistral", "MistralForCausalLM"

    @property
    def lost_window(self) -> int | None:
        return self.config.sliding_window


class Mixtral(Mistral):
    model_type, class_name = "mixtral", "MixtralForCausalLM"
    widths = Mistral.widths | EXPERT_COUNTS


class SmolLm3(PairedRope):
    name, model_type, class_name = "smollm3", "smollm3", "SmolLM3ForCausalLM"
    fixed = Decoder.fixed | {"attention_bias": (False,), "mlp_bias": (False,)}

    @staticmethod
    def _layers_with_rope(layers: int) -> list[int]:
        return [int(layer % 4 != 3) for layer in range(layers)]

    def check(self) -> None:
        super().check()
        layers = self.config.num_hidden_layers
        actual = list(self.config.no_rope_layers[:layers])
        self.require("no_rope_layers", actual, self._layers_with_rope(layers))

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        settings = super().read_settings(contents)
        pattern = cls._layers_with_rope(settings["num_hidden_layers"])
        contents.keys.choice("attention.rope_pattern", pattern)
        return settings | {"no_rope_layers": pattern}


class Phi3(Decoder):
    name, model_type, class_name = "phi3", "phi3", "Phi3ForCausalLM"
    rope_types = ("default", "longrope")
    optional_biases = ()
    has_head_dim = False
    has_partial_rope = True

    @property
    def lost_window(self) -> int | None:
        return self.config.sliding_window

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | {"attention.sliding_window": self.config.sliding_window or 0}
        if self.rope["rope_type"] != "longrope":
            return keys
        if self.rope["long_factor"] != self.rope["short_factor"]:
            warn(
                "llama.cpp uses LongRoPE's long factors for short texts too, unless its context "
                f"size is at most {self.rope[_ORIGINAL]}"
            )
        return keys | rope.longrope_keys(self.rope, self.config.max_position_embeddings)

    def rope_tensors(self) -> dict[str, Tensor]:
        return rope.longrope_tensors(self.rope) if self.rope["rope_type"] == "longrope" else {}

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        if settings["rope_parameters"]["rope_type"] != "default":
            raise keys.invalid("rope.scaling.factor", "Transformers' Phi-3 has only LongRoPE")
        if contents.rope_tensors:
            size = keys.count("rope.dimension_count")
            settings["rope_parameters"] = rope.read_longrope(
                keys, contents.rope_tensors, settings["rope_parameters"], size
            )
        return settings | {
            _ORIGINAL: settings["rope_parameters"].get(_ORIGINAL, keys.count("context_length")),
            "sliding_window": keys.count("attention.sliding_window", 0, least=0) or None,
        }
