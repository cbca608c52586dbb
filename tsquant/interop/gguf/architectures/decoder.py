"""What the decoders with RoPE and RMSNorm share: heads, sliding windows and experts."""

from typing import Any, ClassVar

from tsquant.errors import warn
from tsquant.interop.gguf.architectures.base import Architecture, Contents, Settings
from tsquant.interop.gguf.rope import YARN_SETTINGS, Rope, read_rope, rope_keys
from tsquant.interop.gguf.storage import GATE_AND_UP_EXPERTS, Storage

EXPERT_COUNTS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
SLIDING, FULL = "sliding_attention", "full_attention"
_WINDOW_PATTERN = "attention.sliding_window_pattern"


def every_nth_full(layers: int, period: int, other: str) -> list[str]:
    """Returns the types of layers of which the last of every `period` has full attention."""
    return [other if (layer + 1) % period else FULL for layer in range(layers)]


class Decoder(Architecture):
    """A decoder like Llama, whose RoPE rotates the two halves of a head against each other."""

    widths = Architecture.widths | {"feed_forward_length": "intermediate_size"}
    numbers: ClassVar = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish")}
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    yarn_settings: ClassVar[dict[str, Any]] = YARN_SETTINGS
    has_head_dim: ClassVar[bool] = True  # Otherwise the heads share the hidden size evenly.
    has_partial_rope: ClassVar[bool] = False

    @property
    def head_size(self) -> int:
        even_share = self.config.hidden_size // self.config.num_attention_heads
        return getattr(self.config, "head_dim", None) or even_share

    @property
    def rope(self) -> Rope:
        return self.config.rope_parameters

    @property
    def rope_size(self) -> int:
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def lost_window(self) -> int | None:
        """The model's sliding window, if it has one that llama.cpp does not apply."""
        is_sliding = SLIDING in (getattr(self.config, "layer_types", None) or ())
        return self.config.sliding_window if is_sliding else None

    def check(self) -> None:
        super().check()
        config, rope = self.config, self.rope
        self.require("rope_type", rope["rope_type"], *self.rope_types)
        if not self.has_partial_rope:
            self.require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
        for setting, value in self.yarn_settings.items() if rope["rope_type"] == "yarn" else ():
            self.require(setting, rope.get(setting), *dict.fromkeys((value, None)))
        if not self.has_head_dim:
            even_share = config.hidden_size // config.num_attention_heads
            self.require("head_dim", self.head_size, even_share)

    def keys(self) -> dict[str, Any]:
        length, window = self.config.max_position_embeddings, self.lost_window
        keys = super().keys() | rope_keys(self.rope, length)
        if window and window < length:
            warn(
                f"llama.cpp's {self.name} has no sliding window, so it matches this model only up "
                f"to {window} tokens. The file gives that as its context length."
            )
            keys["context_length"] = window
        return keys | {
            "attention.head_count_kv": self.config.num_key_value_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "rope.dimension_count": self.rope_size,
        }

    @classmethod
    def read_key_value_heads(cls, contents: Contents, settings: Settings) -> int:
        return contents.keys.width("attention.head_count_kv", settings["num_attention_heads"])

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        heads = settings["num_attention_heads"]
        settings["num_key_value_heads"] = cls.read_key_value_heads(contents, settings)
        if heads % settings["num_key_value_heads"]:
            raise keys.invalid("attention.head_count_kv", f"must divide the {heads} heads")
        even_share = settings["hidden_size"] // heads
        head_size = keys.width("attention.key_length", even_share)
        if cls.has_head_dim:
            settings["head_dim"] = head_size
        else:
            keys.choice("attention.key_length", even_share)
        keys.choice("attention.value_length", head_size)
        settings["rope_parameters"] = read_rope(keys)
        keys.set_default("rope.dimension_count", head_size)
        rope_size = keys.count("rope.dimension_count", most=head_size)
        if rope_size % 2:
            raise keys.invalid("rope.dimension_count", "must be even")
        if cls.has_partial_rope:
            # Transformers rounds the product down, so the quotient must not be too small.
            share = rope_size / head_size
            share += 0 if int(head_size * share) == rope_size else 1e-9
            settings["rope_parameters"]["partial_rotary_factor"] = share
        else:
            keys.choice("rope.dimension_count", head_size)
        if "expert_count" in cls.widths:
            keys.count("expert_used_count", most=settings["num_experts"])
            keys.choice("expert_gating_func", 1)  # This means softmax.
            keys.choice("expert_weights_scale", 0, 1)
        else:
            keys.choice("expert_count", 0)
            keys.choice("expert_used_count", 0)
        # The converter copies this from a config that has it, and llama.cpp does not use it.
        keys.ignore("attention.layer_norm_epsilon")
        if cls.name in ("llama", "qwen2"):  # Some tools write it, and llama.cpp does not apply it.
            keys.ignore("attention.sliding_window")
        return settings

    def storage(self, name: str) -> Storage:
        if name.endswith("experts.gate_up_proj"):
            return Storage(GATE_AND_UP_EXPERTS)
        return super().storage(name)


class SlidingDecoder(Decoder):
    """A decoder in which llama.cpp gives a sliding window to all but every nth layer."""

    window_period: ClassVar[int] = 2

    @property
    def lost_window(self) -> None:
        return None

    def check(self) -> None:
        super().check()
        for kind in self.config.layer_types:
            self.require("layer_types", kind, SLIDING, FULL)

    def keys(self) -> dict[str, Any]:
        kinds = list(self.config.layer_types)
        keys = super().keys() | {"attention.sliding_window": self.config.sliding_window}
        if kinds != every_nth_full(len(kinds), self.window_period, SLIDING):
            keys[_WINDOW_PATTERN] = [kind == SLIDING for kind in kinds]
        return keys

    @classmethod
    def read_sliding_rope(cls, contents: Contents, rope: Rope) -> Rope:
        """Returns the config's `rope_parameters`, given those of the layers with full attention."""
        if contents.keys.number("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
            raise contents.keys.invalid("rope.freq_base_swa", "must equal rope.freq_base")
        return rope

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        layers = settings["num_hidden_layers"]
        if isinstance(keys.get(_WINDOW_PATTERN, cls.window_period), list):
            kinds = [SLIDING if flag else FULL for flag in keys.integers(_WINDOW_PATTERN, layers)]
        else:
            kinds = every_nth_full(layers, keys.count(_WINDOW_PATTERN, cls.window_period), SLIDING)
        return settings | {
            "layer_types": kinds,
            "sliding_window": keys.count("attention.sliding_window"),
            "rope_parameters": cls.read_sliding_rope(contents, settings["rope_parameters"]),
        }
