"""GPT-2 and BERT, which have a table of position embeddings, LayerNorm, and GELU."""

from typing import Any, ClassVar

from tsquant.interop.gguf.architectures.base import Architecture, Contents, Settings
from tsquant.interop.gguf.storage import Storage

# llama.cpp computes each with the tanh approximation, which is within 0.0005 of the exact GELU.
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class LearnedPositions(Architecture):
    optional_biases = ()

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        heads = settings["num_attention_heads"]
        keys.choice("attention.head_count_kv", heads)
        for key in ("attention.key_length", "attention.value_length"):
            keys.choice(key, settings["hidden_size"] // heads)
        return settings


class Gpt2(LearnedPositions):
    name, model_type, class_name = "gpt2", "gpt2", "GPT2LMHeadModel"
    numbers: ClassVar = {"attention.layer_norm_epsilon": "layer_norm_epsilon"}
    fixed: ClassVar = {
        "activation_function": (*_TANH_GELUS, "gelu"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def keys(self) -> dict[str, Any]:
        width = self.config.n_inner or 4 * self.config.hidden_size
        return super().keys() | {"feed_forward_length": width}

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        settings = super().read_settings(contents)
        return settings | {"n_inner": contents.keys.width("feed_forward_length")}

    def storage(self, name: str) -> Storage:
        return Storage(transposed=name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")))


class Bert(LearnedPositions):
    """BERT's encoder. Its pooler is stored as `cls`, which llama.cpp has for that layer."""

    name, model_type, class_name = "bert", "bert", "BertModel"
    widths = Architecture.widths | {"feed_forward_length": "intermediate_size"}
    numbers: ClassVar = {"attention.layer_norm_epsilon": "layer_norm_eps"}
    fixed: ClassVar = {
        "hidden_act": ("gelu", *_TANH_GELUS),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    }
    is_causal = False

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        # The labels mean nothing without a classifier, whose tensors are refused.
        contents.keys.ignore("classifier.output_labels")
        *rows, _ = contents.shapes.get("token_types.weight", (1,))
        return super().read_settings(contents) | {
            "type_vocab_size": max(rows, default=1),
            "add_pooling_layer": "cls.weight" in contents.shapes,
        }

    @property
    def model_options(self) -> dict[str, Any]:
        return {"add_pooling_layer": getattr(self.config, "add_pooling_layer", True)}

    def own_name(self, name: str) -> str | None:
        return None if name.startswith("cls.") else name.removeprefix("bert.")

    def is_optional(self, name: str) -> bool:
        return name.startswith("pooler.")

    def storage(self, name: str) -> Storage:
        if name.startswith("pooler.dense."):
            return Storage((name.replace("pooler.dense", "cls"),))
        return Storage(needs_float32="token_type_embeddings" in name)
