"""The architectures that are read from and written to GGUF. To add one, list its class here."""

from typing import Any

from tsquant.interop.gguf.architectures.base import Architecture
from tsquant.interop.gguf.architectures.gemma import Gemma2, Gemma3
from tsquant.interop.gguf.architectures.gpt_oss import GptOss
from tsquant.interop.gguf.architectures.learned_positions import Bert, Gpt2
from tsquant.interop.gguf.architectures.lfm2 import Lfm2
from tsquant.interop.gguf.architectures.llama import Llama, Mistral, Mixtral, Phi3, SmolLm3
from tsquant.interop.gguf.architectures.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe, Qwen35

_CLASSES: tuple[type[Architecture], ...] = (
    *(Llama, Mistral, Mixtral, SmolLm3, Phi3, Gemma2, Gemma3, GptOss, Lfm2),
    *(Qwen2, Qwen2Moe, Qwen3, Qwen3Moe, Qwen35, Gpt2, Bert),
)
ARCHITECTURES = {each.model_type: each for each in _CLASSES}
# These models see images too, and a GGUF file holds only their language model.
_MULTIMODAL = ("gemma3", "qwen3_5")


def architecture_of(model: Any) -> Architecture:
    """Returns the description of a model, or raises a ValueError that names its type."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) in _MULTIMODAL:
        config = config.text_config
    if (kind := getattr(config, "model_type", type(model).__name__)) not in ARCHITECTURES:
        raise ValueError(
            f"gguf is written for the model types {', '.join(ARCHITECTURES)}, and this is "
            f"{kind}; 'compressed-tensors' takes the nn.Linear layers of other models"
        )
    return ARCHITECTURES[kind](config)


def find_architecture(name: object, has_experts: bool) -> type[Architecture]:
    """Returns the class that reads files with this `general.architecture`."""
    if name == Mixtral.name and has_experts:
        return Mixtral
    if found := next((each for each in _CLASSES if each.name == name), None):
        return found
    known = ", ".join(dict.fromkeys(each.name for each in _CLASSES))
    raise ValueError(f"its architecture is {name!r:.80}, and only {known} can be read")
