"""`Architecture`, which describes one type of model for both reading and writing."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tsquant.interop.gguf.keys import Keys
from tsquant.interop.gguf.storage import Storage

Settings = dict[str, Any]  # The arguments of a Transformers config.
MAX_LAYERS = 512  # This is llama.cpp's limit.
# Each value of `pooling_type`, which tells llama.cpp how to make one embedding for a text.
_POOLING_TYPES = ("none", "mean", "cls", "last")
_IMAGE_PARTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual)\.")


class Contents(NamedTuple):
    """What a file's config is read from."""

    keys: Keys
    shapes: Mapping[str, tuple[int, ...]]  # Every tensor's shape.
    rope_tensors: Mapping[str, Tensor]


class Architecture:
    """A Transformers config, seen as one of llama.cpp's architectures.

    The tables serve both directions. A subclass adds whatever needs code to `keys`, which writes
    it, and to `read_settings`, which reads it back.
    """

    name: ClassVar[str]  # llama.cpp's name.
    model_type: ClassVar[str]
    class_name: ClassVar[str]

    # These map keys to the config attributes that have the same value.
    widths: ClassVar[dict[str, str]] = {
        "embedding_length": "hidden_size",
        "attention.head_count": "num_attention_heads",
    }
    numbers: ClassVar[dict[str, str]] = {}
    # llama.cpp has no key for these attributes, and runs only the listed values. Reading takes
    # the first.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # llama.cpp adds a bias to these layers if the file has one, whatever the config says.
    optional_biases: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")
    is_causal: ClassVar[bool] = True
    needs_output: ClassVar[bool] = False  # llama.cpp does not fall back on the embeddings.

    def __init__(self, config: Any) -> None:
        self.config = config

    def require(self, setting: str, value: object, *allowed: object) -> None:
        if value not in allowed:
            raise ValueError(
                f"the model has {setting}={value!r}, and a GGUF file of {self.name} can have only "
                f"{' or '.join(map(repr, allowed))}; export to 'compressed-tensors'"
            )

    def check(self) -> None:
        """Refuses settings that llama.cpp would run differently."""
        for setting, allowed in self.fixed.items():
            self.require(setting, getattr(self.config, setting, allowed[0]), *allowed)
        if self.is_causal:
            self.require("is_causal", getattr(self.config, "is_causal", True), True)
        self.require("pooling_type", self._pooling_type, *_POOLING_TYPES)

    @property
    def _pooling_type(self) -> str:
        return getattr(self.config, "pooling_type", None) or "none"

    def keys(self) -> dict[str, Any]:
        """Returns the keys to write, without the architecture's name in front."""
        config = self.config
        keys = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
            **{key: getattr(config, setting) for key, setting in self.widths.items()},
            **{key: float(getattr(config, setting)) for key, setting in self.numbers.items()},
        }
        if not self.is_causal:
            keys["attention.causal"] = False
        if self._pooling_type != "none":
            keys["pooling_type"] = _POOLING_TYPES.index(self._pooling_type)
        return keys

    @classmethod
    def read_settings(cls, contents: Contents) -> Settings:
        keys, (vocabulary, width) = contents.keys, contents.shapes["token_embd.weight"]
        keys.choice("vocab_size", vocabulary)
        keys.choice("embedding_length", width)
        keys.choice("attention.causal", cls.is_causal)
        settings = {
            "num_hidden_layers": keys.count("block_count", most=MAX_LAYERS),
            "max_position_embeddings": keys.count("context_length"),
            "vocab_size": vocabulary,
            "tie_word_embeddings": "output.weight" not in contents.shapes,
            **{setting: keys.width(key) for key, setting in cls.widths.items()},
            **{setting: keys.number(key) for key, setting in cls.numbers.items()},
            **{setting: copy.copy(allowed[0]) for setting, allowed in cls.fixed.items()},
        }
        if pooling := keys.count("pooling_type", 0, least=0, most=len(_POOLING_TYPES) - 1):
            settings["pooling_type"] = _POOLING_TYPES[pooling]
        return settings

    def rope_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that hold settings of the config, and are no parameters."""
        return {}

    def storage(self, name: str) -> Storage:
        """Tells how the file stores the parameter `name`."""
        return Storage()

    def own_name(self, name: str) -> str | None:
        """Returns the name in `class_name` for a parameter of a larger model.

        It is None for a part that llama.cpp does not run, which the file leaves out.
        """
        return None if _IMAGE_PARTS.match(name) else name.replace(".language_model.", ".")

    def is_optional(self, name: str) -> bool:
        """Tells whether a model can be written although it lacks the parameter `name`."""
        return False

    @property
    def model_options(self) -> dict[str, Any]:
        """The arguments, beside the config, with which the model's class is called."""
        return {}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter. They come from a model on the meta device."""
        import transformers

        config = copy.deepcopy(self.config)
        config._attn_implementation = "eager"
        with torch.device("meta"):
            model = getattr(transformers, self.class_name)(config, **self.model_options)
        return {name: tuple(value.shape) for name, value in model.state_dict().items()}
