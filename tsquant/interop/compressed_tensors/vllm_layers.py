"""How vLLM 0.32 builds a model: the layers that it joins, renames or keeps float.

vLLM finds a layer's scheme in the config by its own name for the layer. It translates the names of
most models itself, and the tables here have the exceptions.
"""

import re
from collections.abc import Hashable
from typing import Any

from tsquant.tensor import QuantizedTensor
from tsquant.weights import Place, Weight, role_at

# vLLM and SGLang join each of these sets into one layer.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
)
_BERTS = ("bert", "roberta", "xlm-roberta")
_QKV = {r"[qkv]_proj$": "qkv_proj"}
# These substitutions turn a layer's name within the base model into the end of vLLM's name for it.
_RENAMED: dict[str, dict[str, str]] = {
    **{kind: {r"self\.(query|key|value)$": "output.qkv_proj"} for kind in _BERTS},
    "falcon_h1": {r"self_attn\.": ""},
    "gptj": _QKV,
    "minicpm3": {r".*q_a_proj$": ""},
    "modernbert": {},  # Only the start of its names differs.
    "stablelm": _QKV | {r"(gate|up)_proj$": "gate_up_proj"},
    "whisper": {r"(fc[12])$": r"mlp.\1", r"\.(\d+)\.": r".\1.layers."},
}
# vLLM cannot load these layers quantized, nor a decoder's `score`, which it runs in float32.
_FLOAT_ONLY = {
    **dict.fromkeys(_BERTS, r"(pooler|classifier|cls|lm_head)\b.*"),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), r".*\.indexer\.(wk|weights_proj)"),
    "jamba": r".*\.mamba\..*",
    "minicpm3": r".*\.q_a_proj",  # All of these have an empty name, so they cannot differ.
    "modernbert": r"(head|classifier|decoder)\b.*",
    "opt": "lm_head",
}


def model_type_at(place: Place) -> str:
    config = getattr(place.lineage[0][1], "config", None)
    return getattr(config, "model_type", "")


def _name_in_base_model(place: Place) -> str:
    prefix = getattr(place.lineage[0][1], "base_model_prefix", "")
    return place.module_name.removeprefix(f"{prefix}.")


def joined_key(weight: Weight) -> Hashable:
    """Returns a key that is equal for the matrices that vLLM joins into one layer."""
    if is_float_only(weight):
        return weight
    parent, _, layer = weight.places[0].module_name.rpartition(".")
    columns = weight.value.shape[-1]
    return next(((parent, names, columns) for names in _JOINED if layer in names), weight)


def is_float_only(weight: Weight) -> bool:
    """Tells whether vLLM can load this weight only as floats."""
    place = weight.places[0]
    patterns = ("score", _FLOAT_ONLY.get(model_type_at(place)))
    return any(each and re.fullmatch(each, _name_in_base_model(place)) for each in patterns)


def vllm_target(place: Place) -> str | None:
    """Returns an entry for `targets` or `ignore`, if vLLM would not match the layer's own name."""
    model: Any = place.lineage[0][1]
    kind = model_type_at(place)
    own = name = _name_in_base_model(place)
    if role_at(place).is_head:
        if not isinstance(place.module.weight, QuantizedTensor):
            return None
        name = "lm_head"
    elif kind == "falcon_h1" and (mixer := re.fullmatch(r"layers\.(\d+)\.mamba\.(.*)", own)):
        # The mixers are numbered on from the last attention layer.
        name = f"{model.config.num_hidden_layers + int(mixer[1])}.mixer.{mixer[2]}"
    elif kind in _RENAMED:
        for pattern, replacement in _RENAMED[kind].items():
            name = re.sub(pattern, replacement, name)
    else:
        # vLLM runs a decoder without a head, such as an embedding model, inside one with a head.
        return f"model.{own}" if model.base_model is model else None
    # compressed-tensors complains of a pattern that matches nothing, so this has both names.
    return rf"re:(.*\.)?({'|'.join(map(re.escape, dict.fromkeys((own, name))))})$"
