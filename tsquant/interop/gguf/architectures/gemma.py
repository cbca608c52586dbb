"""Gemma 2 and the language model of Gemma 3."""

from typing import Any, ClassVar

from tsquant.interop.gguf.architectures.base import Contents, Settings
from tsquant.interop.gguf.architectures.decoder import FULL, SLIDING, SlidingDecoder
from tsquant.interop.gguf.rope import Rope
from tsquant.interop.gguf.storage import PLUS_ONE, Storage

_FINAL_CAP = "final_logit_softcapping"


class Gemma(SlidingDecoder):
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attention_bias": (False,),
        "use_bidirectional_attention": (False, None),
    }
    layers_of_27b: ClassVar[int]

    @classmethod
    def _query_scalar(cls, layers: int, hidden_size: int, heads: int, head_size: int) -> int:
        """Returns what llama.cpp scales queries by. It knows the 27B model by its depth."""
        return hidden_size // heads if layers == cls.layers_of_27b else head_size

    def check(self) -> None:
        super().check()
        config = self.config
        sizes = (config.num_hidden_layers, config.hidden_size, config.num_attention_heads)
        expected = self._query_scalar(*sizes, self.head_size)
        self.require("query_pre_attn_scalar", config.query_pre_attn_scalar, expected)

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        settings = super().read_settings(contents)
        names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")
        return settings | {
            "query_pre_attn_scalar": cls._query_scalar(*map(settings.__getitem__, names))
        }

    def storage(self, name: str) -> Storage:
        return Storage(values=PLUS_ONE) if name.endswith("norm.weight") else super().storage(name)


class Gemma2(Gemma):
    name, model_type, class_name = "gemma2", "gemma2", "Gemma2ForCausalLM"
    numbers = Gemma.numbers | {key: key for key in ("attn_logit_softcapping", _FINAL_CAP)}
    fixed = Gemma.fixed | {"tie_word_embeddings": (True,)}
    layers_of_27b = 46

    def check(self) -> None:
        super().check()
        for setting in ("attn_logit_softcapping", _FINAL_CAP):
            if not getattr(self.config, setting):
                raise ValueError(
                    f"the model has no {setting}, which llama.cpp's gemma2 always applies; "
                    "export to 'compressed-tensors'"
                )

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        contents.keys.set_default("attention.sliding_window", 4096)
        contents.keys.set_default("attn_logit_softcapping", 50.0)
        contents.keys.set_default(_FINAL_CAP, 30.0)
        return super().read_settings(contents)


class Gemma3(Gemma):
    name, model_type, class_name = "gemma3", "gemma3_text", "Gemma3ForCausalLM"
    fixed = Gemma.fixed | {"attn_logit_softcapping": (None,)}
    window_period = 6
    layers_of_27b = 62

    @property
    def rope(self) -> Rope:
        return self.config.rope_parameters[FULL]

    def check(self) -> None:
        super().check()
        kind = self.config.rope_parameters[SLIDING]["rope_type"]
        self.require(f"rope_parameters[{SLIDING!r}]['rope_type']", kind, "default")

    def keys(self) -> dict[str, Any]:
        config, keys = self.config, super().keys()
        keys["rope.freq_base_swa"] = float(config.rope_parameters[SLIDING]["rope_theta"])
        if config.final_logit_softcapping:
            keys[_FINAL_CAP] = float(config.final_logit_softcapping)
        return keys

    @classmethod
    def read_sliding_rope(cls, contents: Contents, rope: Rope) -> Rope:
        theta = contents.keys.number("rope.freq_base_swa", 10000.0)
        return {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": theta}}

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys = contents.keys
        if "attention.sliding_window" not in keys:  # Then every layer has full attention.
            keys.set_default("attention.sliding_window", keys.count("context_length"))
            keys.set_default("attention.sliding_window_pattern", 1)
        cap = keys.number(_FINAL_CAP) if keys.get(_FINAL_CAP, 0) != 0 else None
        return super().read_settings(contents) | {_FINAL_CAP: cap}
