"""Qwen2 and Qwen3, each with and without experts, and the language model of Qwen3.5."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tsquant.interop.gguf.architectures.base import MAX_LAYERS, Contents, Settings
from tsquant.interop.gguf.architectures.decoder import EXPERT_COUNTS, FULL, Decoder, every_nth_full
from tsquant.interop.gguf.storage import NEGATED_EXP, PLUS_ONE, Storage, swap_axes

_EXPERT_WIDTHS = EXPERT_COUNTS | {"expert_feed_forward_length": "moe_intermediate_size"}
_EXPERTS_IN_EVERY_LAYER: dict[str, tuple[Any, ...]] = {
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
}
_LINEAR = "linear_attention"
_RECURRENT_LAYERS = "attention.recurrent_layers"
_SECTIONS = "rope.dimension_sections"


class Qwen2(Decoder):
    name, model_type, class_name = "qwen2", "qwen2", "Qwen2ForCausalLM"
    has_head_dim = False

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        # Early files have this key, which llama.cpp reads only for GPT-NeoX.
        contents.keys.ignore("use_parallel_residual")
        return super().read_settings(contents)


class Qwen3(Decoder):
    name, model_type, class_name = "qwen3", "qwen3", "Qwen3ForCausalLM"
    fixed = Decoder.fixed | {"attention_bias": (False,)}


class Qwen2Moe(Qwen2):
    name, model_type, class_name = "qwen2moe", "qwen2_moe", "Qwen2MoeForCausalLM"
    widths = (
        Qwen2.widths
        | _EXPERT_WIDTHS
        | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
    )
    fixed = Qwen2.fixed | _EXPERTS_IN_EVERY_LAYER | {"norm_topk_prob": (False,)}
    needs_output = True

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys = contents.keys
        width = keys.width("feed_forward_length")
        keys.set_default("expert_feed_forward_length", width // keys.width("expert_used_count"))
        keys.set_default("expert_shared_feed_forward_length", width)
        has_bias = not contents.shapes.keys().isdisjoint(
            ("blk.0.attn_q.bias", "blk.0.attn_qkv.bias")
        )
        return super().read_settings(contents) | {"qkv_bias": has_bias}


class Qwen3Moe(Qwen3):
    name, model_type, class_name = "qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"
    widths = Qwen3.widths | _EXPERT_WIDTHS
    fixed = Qwen3.fixed | _EXPERTS_IN_EVERY_LAYER | {"norm_topk_prob": (True,)}

    @property
    def lost_window(self) -> int | None:
        return self.config.sliding_window


def _rotates_every_pair(sections: list[int], pairs: int) -> bool:
    """Tells whether llama.cpp gives a text's position to every pair, as Transformers does.

    The pairs are dealt in turn to three sections. A pair beyond its section is not rotated.
    """
    places = (pair % (sum(sections) or 1) for pair in range(pairs))
    return all(place < 3 * sections[place % 3] for place in places)


class Qwen35(Qwen3):
    """Qwen3.5, in which most layers have a gated delta net in place of attention."""

    name, model_type, class_name = "qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"
    widths = Qwen3.widths | {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    has_partial_rope = True
    _PERIOD: ClassVar = 4

    @property
    def _sections(self) -> list[int]:
        return [*self.rope.get("mrope_section", (11, 11, 10)), 0][:4]

    def check(self) -> None:
        super().check()
        config = self.config
        self.require(
            "linear_value_head_dim", config.linear_value_head_dim, config.linear_key_head_dim
        )
        if not _rotates_every_pair(self._sections, self.rope_size // 2):
            self.require("mrope_section", self._sections[:3], [11, 11, 10])

    def keys(self) -> dict[str, Any]:
        config, kinds = self.config, list(self.config.layer_types)
        return super().keys() | {
            _SECTIONS: self._sections,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            _RECURRENT_LAYERS: [kind == _LINEAR for kind in kinds],
            # Older releases of llama.cpp know only this key.
            "full_attention_interval": [*kinds, FULL].index(FULL) + 1,
        }

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, settings = contents.keys, super().read_settings(contents)
        # The last blocks only draft tokens for speculative decoding.
        blocks = keys.count("block_count", most=MAX_LAYERS)
        layers = blocks - keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        kinds = every_nth_full(layers, keys.count("full_attention_interval", cls._PERIOD), _LINEAR)
        if _RECURRENT_LAYERS in keys:
            flags = keys.integers(_RECURRENT_LAYERS, blocks)[:layers]
            kinds = [_LINEAR if flag else FULL for flag in flags]
        heads, head_size = settings["linear_num_value_heads"], settings["linear_key_head_dim"]
        keys.choice("ssm.inner_size", heads * head_size)
        if heads % settings["linear_num_key_heads"]:
            raise keys.invalid("ssm.group_count", f"must divide the {heads} value heads")
        sections = keys.integers(_SECTIONS, 4)
        if not _rotates_every_pair(sections, keys.count("rope.dimension_count") // 2):
            raise keys.invalid(_SECTIONS, "leaves a part of each head without a position")
        settings["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
        return settings | {
            "num_hidden_layers": layers,
            "layer_types": kinds,
            "linear_value_head_dim": head_size,
        }

    def _tile_value_heads(self, indices: Tensor, width: int) -> Tensor:
        """Reorders the value heads, of `width` indices each, with which `indices` ends.

        Transformers puts the value heads of one key head side by side. llama.cpp has the first of
        every key head, then the second of every key head, and so on.
        """
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        before, heads = indices.split([len(indices) - values * width, values * width])
        return torch.cat([before, swap_axes(heads, keys, values // keys, width)])

    def storage(self, name: str) -> Storage:
        if ".linear_attn." not in name:
            return Storage(values=PLUS_ONE if name.endswith("norm.weight") else None)
        heads = partial(self._tile_value_heads, width=1)
        channels = partial(self._tile_value_heads, width=self.config.linear_value_head_dim)
        return {
            "A_log": Storage(("ssm_a",), heads, values=NEGATED_EXP),
            "dt_bias": Storage(("ssm_dt.bias",), heads),
            "conv1d.weight": Storage(rows=channels, needs_float32=True),
            "in_proj_qkv.weight": Storage(rows=channels),
            "in_proj_z.weight": Storage(rows=channels),
            "in_proj_a.weight": Storage(rows=heads),
            "in_proj_b.weight": Storage(rows=heads),
            "out_proj.weight": Storage(columns=channels),
        }.get(name.partition(".linear_attn.")[2], Storage())
