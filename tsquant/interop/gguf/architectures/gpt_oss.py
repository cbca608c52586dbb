"""OpenAI's gpt-oss."""

from typing import Any, ClassVar

from torch import Tensor

from tsquant.errors import warn
from tsquant.interop.gguf.architectures.base import Contents, Settings
from tsquant.interop.gguf.architectures.decoder import EXPERT_COUNTS, SlidingDecoder
from tsquant.interop.gguf.rope import YARN_SETTINGS
from tsquant.interop.gguf.storage import GATE_AND_UP_EXPERTS, Storage, swap_axes


def _even_then_odd(rows: Tensor) -> Tensor:
    return swap_axes(rows, len(rows) // 2, 2)


# The model interleaves the rows of the gate and up projections.
_EXPERTS = {
    "gate_up_proj": Storage(GATE_AND_UP_EXPERTS, _even_then_odd, transposed=True),
    "gate_up_proj_bias": Storage(("ffn_gate_exps.bias", "ffn_up_exps.bias"), _even_then_odd),
    "down_proj": Storage(transposed=True),
    "down_proj_bias": Storage(("ffn_down_exps.bias",)),
}


class GptOss(SlidingDecoder):
    name, model_type, class_name = "gpt-oss", "gpt_oss", "GptOssForCausalLM"
    widths = (
        SlidingDecoder.widths | EXPERT_COUNTS | {"expert_feed_forward_length": "intermediate_size"}
    )
    fixed: ClassVar = {"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7.0,)}
    # The published models do not truncate, so that difference is a warning and no refusal.
    yarn_settings: ClassVar = {k: v for k, v in YARN_SETTINGS.items() if k != "truncate"}
    needs_output = True

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        if self.rope["rope_type"] == "yarn":
            keys["rope.scaling.yarn_truncate"] = truncates = bool(self.rope.get("truncate", True))
            if not truncates:
                warn(
                    "llama.cpp rounds the ends of YaRN's ramp although the model has "
                    "truncate=False, so a few RoPE frequencies differ, as in every gpt-oss file"
                )
        return keys

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        contents.keys.set_default("rope.scaling.yarn_truncate", False)
        return super().read_settings(contents)

    def storage(self, name: str) -> Storage:
        return _EXPERTS.get(name.rpartition(".experts.")[2], Storage())
