"""Finds and reads a pretrained model's files. A `source` is a folder, a Hub name or a GGUF file.

`hub` stands for the keywords with which Transformers finds files, such as `revision` and `token`.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from transformers.utils.hub import cached_file, cached_files

from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME, shard_names
from tsquant.checkpoint.lazy import open_lazily
from tsquant.errors import CheckpointError, naming
from tsquant.integrations.transformers.config import METHOD
from tsquant.integrations.transformers.gguf import GgufModel, find_gguf
from tsquant.integrations.transformers.limits import Extent, check_config, check_headers
from tsquant.interop.gguf.reader import model_options

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
# The files in which AutoGPTQ and AutoAWQ kept their settings, with the method of each.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def find_file(source: str, name: str, **hub: Any) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)


def require_source(source: str) -> None:
    """Raises for a path that does not exist, which Transformers would take for a Hub name."""
    looks_like_path = source.startswith((".", "/", "~")) or source.endswith(".safetensors")
    if looks_like_path and not Path(source).exists():
        raise FileNotFoundError(f"{source} does not exist")


def open_gguf_model(source: str, gguf_file: str | None = None, **hub: Any) -> GgufModel | None:
    """Opens the GGUF file that `source` stands for, or returns None if it is another model."""
    require_source(source)
    path = find_gguf(source, gguf_file, **hub)
    return GgufModel(path) if path else None


def _safetensors_names(source: str, **hub: Any) -> Iterator[str]:
    """Yields the names that a model's safetensors file or its index may have, in order."""
    yield from (SINGLE_NAME, INDEX_NAME)
    settings = _read_settings_file(source, **hub) or {}
    if settings.get("quant_method") == "gptq":  # AutoGPTQ names the file after its settings.
        default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        for base in (settings.get("model_file_base_name"), default):
            if isinstance(base, str) and Path(base).name == base:
                yield from (f"{base}.safetensors", f"{base}.safetensors.index.json")


def _first_found(source: str, names: Iterable[str], **hub: Any) -> list[str]:
    """Returns the first of `names` that the source has, and its shards if it is an index."""
    for name in names:
        if path := find_file(source, name, **hub):
            return [name, *(shard_names(Path(path)) if name.endswith(".json") else ())]
    return []


def find_checkpoint_files(source: str, **hub: Any) -> list[Path]:
    """Returns the safetensors files of a model, after downloading them if they are on the Hub."""
    require_source(source)
    if (path := Path(source)).is_file():
        return [path]
    found = _first_found(source, _safetensors_names(source, **hub), **hub)
    names = found[1:] or found or [SINGLE_NAME]
    if path.is_dir():
        return [Path(source, hub.get("subfolder", ""), name) for name in names]
    return [Path(path) for path in cached_files(source, names, **hub) or ()]


def has_safetensors(source: str, **hub: Any) -> bool:
    return any(find_file(source, name, **hub) for name in _safetensors_names(source, **hub))


def require_safetensors(source: str, **hub: Any) -> None:
    if not has_safetensors(source, **hub):
        raise ValueError(
            f"{source} is already quantized, and only safetensors can be converted. "
            "If it has one such file under another name, rename that to model.safetensors."
        )


def has_adapter(source: str, **hub: Any) -> bool:
    return find_file(source, ADAPTER_CONFIG_NAME, **hub) is not None


def weight_files(source: str, **hub: Any) -> list[str]:
    """Names the files of weights that are loaded, with their index if they have one."""
    names = chain(_safetensors_names(source, **hub), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME))
    return _first_found(source, names, **hub)


def stored_keys(source: str, **hub: Any) -> list[str]:
    """Lists the tensors in a model's files. A file that cannot be read is named in the error."""
    if has_safetensors(source, **hub):
        check_headers(files := find_checkpoint_files(source, **hub))
        with open_lazily(files) as tensors:
            return list(tensors)
    keys: list[str] = []
    for name in weight_files(source, **hub):
        if name != WEIGHTS_INDEX_NAME:
            path = str(cached_file(source, name, **hub))
            try:
                keys += load_state_dict(path, map_location="meta")
            except Exception as error:  # A damaged pickle can raise nearly anything.
                raise CheckpointError(f"{path} is truncated or damaged ({error})") from None
    return keys


def measure(source: str, **hub: Any) -> Extent:
    """Counts the tensors and bytes in a model's files. Both are 0 if it has no such files."""
    count = len(stored_keys(source, **hub))
    paths = (str(cached_file(source, name, **hub)) for name in weight_files(source, **hub))
    return Extent(count, sum(Path(path).stat().st_size for path in paths))


def download_again(source: str, **hub: Any) -> None:
    """Replaces the cached copies of a model's files, which later steps look up many times."""
    names = (CONFIG_NAME, GENERATION_CONFIG_NAME, INDEX_NAME, WEIGHTS_INDEX_NAME, *SETTINGS_FILES)
    for name in names:
        find_file(source, name, **hub, force_download=True)
    for name in weight_files(source, **hub):
        find_file(source, name, **hub, force_download=name not in names)


def read_settings(path: Path | str) -> dict[str, Any]:
    """Reads a JSON file that must hold an object. An error names the file."""
    with naming(str(path)):
        if not isinstance(settings := json.loads(Path(path).read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    return settings


def _read_settings_file(source: str, **hub: Any) -> dict[str, Any] | None:
    names = {"q_group_size": "group_size", "w_bit": "bits"}
    for file, method in SETTINGS_FILES.items():
        if path := find_file(source, file, **hub):
            settings = read_settings(path)
            return {"quant_method": method, **{names.get(k) or k: v for k, v in settings.items()}}
    return None


def load_config(source: str, **hub: Any) -> Any:
    """Loads a config, with any quantization settings moved to `quantization_config`."""
    if file := open_gguf_model(source, **hub):
        if file.is_quantized:
            file.config.quantization_config = {"quant_method": "gguf"}
        return file.config
    try:
        check_config(source, PreTrainedConfig.get_config_dict(source, **hub)[0])
        config = AutoConfig.from_pretrained(source, trust_remote_code=False, **hub)
    except (StrictDataclassError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"the config of {source} is not valid: {error}") from None
    # compressed-tensors used to keep its settings under this key, and others in a separate file.
    older = vars(config).pop("compression_config", None)
    if not quantization_of(config) and (older := older or _read_settings_file(source, **hub)):
        config.quantization_config = older
    return config


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Returns the `quantization_config`, which a multimodal model may keep in its text config."""
    owners = (config, config.get_text_config(decoder=True))
    found: Any = next(filter(None, (getattr(c, "quantization_config", None) for c in owners)), None)
    return found.to_dict() if hasattr(found, "to_dict") else found


def is_foreign(config: Any) -> bool:
    """Tells whether a library other than tsquant has quantized the model."""
    settings = quantization_of(config)
    return settings is not None and settings.get("quant_method") != METHOD


def holds_foreign_model(source: str) -> bool:
    """Tells the same of a source, which may be a lone file or a model of an unknown kind."""
    require_source(source)
    if find_gguf(source):
        return True
    if Path(source).is_file() or not find_file(source, CONFIG_NAME):
        return False
    try:
        return is_foreign(load_config(source))
    except (ValueError, OSError):
        return False  # tsquant's own files describe themselves, whatever is beside them.


def saved_class(source: str, config: Any) -> Any:
    """Returns the class that saved the model, so no head is dropped or randomly initialized."""
    name = next(iter(config.architectures or ()), "AutoModel")
    if not hasattr(transformers, name):
        raise ValueError(f"{source} needs the class {name}, which Transformers does not have")
    if name != "AutoModel":
        return getattr(transformers, name)
    seq2seq = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    mapping = seq2seq if config.is_encoder_decoder else transformers.MODEL_MAPPING
    if type(config) not in mapping:
        raise ValueError(f"the config of {source} must name its class under architectures")
    found = mapping[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def class_options(config: Any) -> dict[str, Any]:
    """Returns the arguments for the model's class. A BERT from a GGUF file may lack its pooler."""
    return model_options(config) if hasattr(config, "gguf_origin") else {}


def load_generation_config(source: str, **hub: Any) -> GenerationConfig:
    if file := open_gguf_model(source, **hub):
        return file.generation_config()
    if find_file(source, GENERATION_CONFIG_NAME, **hub):
        return GenerationConfig.from_pretrained(source, **hub)
    return GenerationConfig.from_pretrained(source, CONFIG_NAME, _from_model_config=True, **hub)


def load_tokenizer(source: str) -> Any:
    """Loads the tokenizer, if any. It skips the processor, which may need packages for images."""
    if file := open_gguf_model(source):
        return file.tokenizer()
    if not any(find_file(source, name) for name in _TOKENIZER_FILES):
        return None
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def require_tokenizer(*sources: str) -> Any:
    for source in sources:
        if (tokenizer := load_tokenizer(source)) is not None:
            return tokenizer
    raise ValueError(f"{sources[0]} has no tokenizer, so it cannot read a text")
