"""Whole pretrained models, by folder or Hub name, for the command line."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
)
from transformers.utils.hub import cached_files

from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME, checkpoint_files, shard_names
from tsquant.checkpoint.lazy import open_lazily
from tsquant.errors import CheckpointError, naming
from tsquant.integrations.transformers.config import TsQuantConfig

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
# The files in which AutoGPTQ and AutoAWQ kept their settings, with the method of each.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def _find(source: str, name: str) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def require_source(source: str) -> None:
    """Transformers would take a mistyped path for a Hub name, and complain about that."""
    looks_like_path = source.startswith((".", "/", "~")) or source.endswith(".safetensors")
    if looks_like_path and not Path(source).exists():
        raise FileNotFoundError(f"{source} does not exist")


def find_checkpoint_files(source: str) -> list[Path]:
    require_source(source)
    if Path(source).exists():
        return checkpoint_files(Path(source))
    index = None if _find(source, SINGLE_NAME) else _find(source, INDEX_NAME)
    names = shard_names(Path(index)) if index else [SINGLE_NAME]
    return [Path(path) for path in cached_files(source, names) or ()]


def has_safetensors(source: str) -> bool:
    return any(_find(source, name) for name in (SINGLE_NAME, INDEX_NAME))


def weight_files(source: str) -> list[str]:
    """Names the files of weights that Transformers loads, with their index if they have one."""
    for name in (SINGLE_NAME, INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
        if path := _find(source, name):
            return [name, *(shard_names(Path(path)) if name.endswith(".json") else ())]
    return []


def stored_keys(source: str) -> list[str]:
    """Lists the tensors in a model's files. A file that cannot be read is named in the error."""
    if has_safetensors(source):
        with open_lazily(find_checkpoint_files(source)) as tensors:
            return list(tensors)
    keys: list[str] = []
    for name in weight_files(source):
        if name != WEIGHTS_INDEX_NAME:
            path = str(cached_file(source, name))
            try:
                keys += load_state_dict(path, map_location="meta")
            except Exception as error:  # A damaged pickle can raise nearly anything.
                raise CheckpointError(f"{path} is truncated or damaged ({error})") from None
    return keys


def _settings_beside(source: str) -> dict[str, Any] | None:
    names = {"q_group_size": "group_size", "w_bit": "bits"}
    for file, method in SETTINGS_FILES.items():
        if path := _find(source, file):
            with naming(path):
                settings = json.loads(Path(path).read_bytes())
                if not isinstance(settings, dict):
                    raise ValueError("it is not a JSON object")
            return {"quant_method": method, **{names.get(k) or k: v for k, v in settings.items()}}
    return None


def load_config(source: str) -> Any:
    require_source(source)
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    # The places in which compressed-tensors, AutoGPTQ and AutoAWQ used to keep their settings.
    older = vars(config).pop("compression_config", None)
    if not quantization_of(config) and (older := older or _settings_beside(source)):
        config.quantization_config = older
    return config


def quantization_of(config: Any) -> dict[str, Any] | None:
    """The `quantization_config`, which a multimodal model may keep with its text model's."""
    owners = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(c, "quantization_config", None) for c in owners)), None)


def saved_class(source: str, config: Any) -> Any:
    """The class that saved the model, so that no head is dropped or made up."""
    name = next(iter(config.architectures or ()), "AutoModel")
    if name == "AutoModel":
        has_decoder = config.is_encoder_decoder
        mapping = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if has_decoder else MODEL_MAPPING
        if type(config) not in mapping:
            raise ValueError(f"the config of {source} must name its class under architectures")
        found = mapping[type(config)]
        return found[0] if isinstance(found, tuple | list) else found
    if not hasattr(transformers, name):
        raise ValueError(f"{source} needs the class {name}, which Transformers does not have")
    return getattr(transformers, name)


def load_generation_config(source: str) -> GenerationConfig:
    if _find(source, GENERATION_CONFIG_NAME):
        return GenerationConfig.from_pretrained(source)
    return GenerationConfig.from_pretrained(source, CONFIG_NAME, _from_model_config=True)


def load_pretrained(
    source: str,
    dtype: str | torch.dtype,
    quantization: TsQuantConfig | None = None,
    must_be_float: bool = False,
) -> PreTrainedModel:
    config = load_config(source)
    if (quantization or must_be_float) and quantization_of(config):
        raise ValueError(f"{source} is already quantized; start from the float model")
    model_class = saved_class(source, config)
    try:
        model, outcome = model_class.from_pretrained(
            source,
            dtype=dtype,
            quantization_config=quantization,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception:
        stored_keys(source)  # If a damaged file is the cause, this error says which.
        raise
    if mismatched := sorted(outcome["mismatched_keys"]):
        raise ValueError(f"the shape of {mismatched[0][0]} in {source} does not fit its config")
    if missing := sorted(outcome["missing_keys"]):
        name = model_class.__name__
        raise ValueError(f"{source} lacks {missing[0]}, which {name} would fill with random values")
    return model


def load_tokenizer(source: str) -> Any:
    """Loads the tokenizer, if there is one. A whole processor may need packages for images."""
    if not any(_find(source, name) for name in _TOKENIZER_FILES):
        return None
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def require_tokenizer(*sources: str) -> Any:
    for source in sources:
        if (tokenizer := load_tokenizer(source)) is not None:
            return tokenizer
    raise ValueError(f"{sources[0]} has no tokenizer, so it cannot read a text")


def require_promptable(model: Any, tokenizer: Any) -> None:
    """`model` may be a class."""
    if not (model.can_generate() and model.main_input_name == "input_ids" and tokenizer):
        raise ValueError("--prompt needs a model that generates text from text, with a tokenizer")


def sample_text(model: Any, tokenizer: Any, prompt: str, new_tokens: int = 48) -> str:
    require_promptable(model, tokenizer)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)[0]
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.decode(output[start:], skip_special_tokens=True)


def random_inputs(model: PreTrainedModel, tokens: int) -> dict[str, torch.Tensor]:
    """One example for a text or image model."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        text = config.get_text_config()
        tokens = min(tokens, getattr(text, "max_position_embeddings", tokens) // 2)
        ids = torch.randint(text.vocab_size, (1, tokens), generator=generator).to(model.device)
        return {"input_ids": ids} | (
            {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        )
    if model.main_input_name == "pixel_values" and isinstance(
        getattr(config, "image_size", None), int
    ):
        shape = (1, config.num_channels, config.image_size, config.image_size)
        return {
            "pixel_values": torch.randn(shape, generator=generator).to(model.device, model.dtype)
        }
    raise ValueError(
        f"bench can make up text or images, but this model takes {model.main_input_name}"
    )
