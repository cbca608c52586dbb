"""Liquid AI's LFM2, in which most layers have a short convolution in place of attention."""

from typing import Any, ClassVar

from tsquant.interop.gguf.architectures.base import Architecture, Contents, Settings
from tsquant.interop.gguf.architectures.decoder import FULL, Decoder
from tsquant.interop.gguf.storage import Storage

# This key has a count for each layer, which is 0 for a convolution.
_HEADS = "attention.head_count_kv"


class Lfm2(Decoder):
    name, model_type, class_name = "lfm2", "lfm2", "Lfm2ForCausalLM"
    widths = Architecture.widths | {"shortconv.l_cache": "conv_L_cache"}
    numbers: ClassVar = {"attention.layer_norm_rms_epsilon": "norm_eps"}
    fixed: ClassVar = {"conv_bias": (False,)}
    has_head_dim = False

    def keys(self) -> dict[str, Any]:
        heads = self.config.num_key_value_heads
        return super().keys() | {
            _HEADS: [heads if kind == FULL else 0 for kind in self.config.layer_types],
            # The model derives this width from several settings.
            "feed_forward_length": self.shapes["model.layers.0.feed_forward.w1.weight"][0],
        }

    @classmethod
    def read_key_value_heads(cls, contents: Contents, settings: Settings) -> int:
        counts = set(contents.keys.integers(_HEADS, settings["num_hidden_layers"])) - {0}
        if len(counts) > 1:
            raise contents.keys.invalid(_HEADS, "all layers with attention must have one count")
        return max(counts, default=1)

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        heads = keys.integers(_HEADS, settings["num_hidden_layers"])
        return settings | {
            "layer_types": [FULL if count else "conv" for count in heads],
            "intermediate_size": keys.width("feed_forward_length"),
            "block_auto_adjust_ff_dim": False,
        }

    def storage(self, name: str) -> Storage:
        return Storage(needs_float32=name.endswith(".conv.conv.weight"))
