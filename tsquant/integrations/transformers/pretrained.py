"""Opens a pretrained model, whether it is float, tsquant's, or quantized by another library."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from tsquant.integrations.transformers import sources, streaming
from tsquant.integrations.transformers.adopting import adopt_weights
from tsquant.integrations.transformers.config import NEEDS_CALIBRATION, TsQuantConfig
from tsquant.integrations.transformers.gguf import GgufModel
from tsquant.integrations.transformers.loading import refuse_missing
from tsquant.integrations.transformers.quantizer import update_quantizers
from tsquant.integrations.transformers.quantizing import quantize_in_memory
from tsquant.integrations.transformers.skeleton import build_skeleton

# These keywords of Transformers' `from_pretrained` say where the files are.
_HUB_KEYWORDS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)
# These keywords concern neither the files nor the config, so they work for an import too.
_MODEL_KEYWORDS = (
    *("dtype", "device_map", "max_memory", "offload_buffers", "distributed_config", "tp_plan"),
    *("tp_size", "attn_implementation", "experts_implementation", "use_kernels", "kernel_config"),
    *("generation_config", "output_loading_info", "trust_remote_code", "low_cpu_mem_usage"),
    "weights_only",
)


def _split(keywords: Mapping[str, Any], names: tuple[str, ...]) -> tuple[dict[str, Any], ...]:
    """Returns the keywords that are among `names`, and the others."""
    chosen = {name: value for name, value in keywords.items() if name in names}
    return chosen, {name: value for name, value in keywords.items() if name not in names}


def _import_keywords(source: str, config: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Applies an import's overrides to `config`, and returns the keywords for `adopt_weights`."""
    for_model, overrides = _split(keywords, _MODEL_KEYWORDS)
    if overrides.get("use_safetensors"):
        del overrides["use_safetensors"]
    for name, value in overrides.items():
        if not hasattr(config, name):
            raise TypeError(
                f"{name}= is not a field of {type(config).__name__}, and does not apply to "
                f"{source}, which another library has written"
            )
        if name in config.sub_configs and isinstance(value, dict):
            getattr(config, name).update(value)
        else:
            setattr(config, name, value)
    if "attn_implementation" in for_model:  # A wrong one is then refused before any conversion.
        config._attn_implementation = for_model["attn_implementation"]
    return for_model


def _import_checkpoint(
    source: str, config: Any, hub: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Any:
    """Loads another library's quantized checkpoint, without rounding it again."""
    keywords = _import_keywords(source, config, keywords)
    sources.require_safetensors(source, **hub)
    with streaming.open_reader(source, keywords.pop("dtype", "auto"), config, **hub) as reader:
        if reader.model.can_generate() and not keywords.get("generation_config"):
            keywords["generation_config"] = reader.model.generation_config
        weights = streaming.converted_weights(reader)
        result = adopt_weights(source, type(reader.model), config, weights, keywords)
    model = _model_of(result)
    streaming.note_expanded_weights(reader, model)
    if sources.has_adapter(source, **hub):  # Transformers would load it along with float weights.
        model.load_adapter(source, adapter_kwargs=dict(hub))
    return result


def _import_gguf(source: str, file: GgufModel, keywords: dict[str, Any]) -> Any:
    """Loads a GGUF file, without rounding it again unless it is float and `keywords` ask for it."""
    if "config" in keywords:
        raise TypeError("a GGUF file has its own config; pass the fields to change as keywords")
    if (quantization := keywords.pop("quantization_config", None)) is not None:
        _refuse_quantized(source, file.is_quantized)
        if not isinstance(quantization, TsQuantConfig):
            raise TypeError("a GGUF file takes no quantization_config but a TsQuantConfig")
        if quantization._options().calibrated and quantization._data() is None:
            raise ValueError(NEEDS_CALIBRATION)
    config = copy.deepcopy(file.config)
    keywords = _import_keywords(source, config, keywords) | sources.class_options(config)
    model_class = sources.saved_class(source, config)
    if model_class.can_generate() and not keywords.get("generation_config"):
        keywords["generation_config"] = file.generation_config()
    result = adopt_weights(source, model_class, config, file.weights(), keywords)
    if quantization is not None:
        options = quantization._options()
        quantize_in_memory(_model_of(result), options, quantization._data())
        update_quantizers(_model_of(result), TsQuantConfig._of(options))
    return result


def _model_of(result: Any) -> Any:
    """Returns the model of a result that may be the pair that `output_loading_info` asks for."""
    return result[0] if isinstance(result, tuple) else result


def _reads_other_files(keywords: Mapping[str, Any]) -> bool:
    """Tells whether the caller asks for weights other than those that `sources` finds."""
    return "variant" in keywords or keywords.get("use_safetensors") is False


def _load_with_transformers(
    source: str, config: Any, hub: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Any:
    """Loads a float or tsquant checkpoint, but raises where any weight would be left random."""
    model_class = sources.saved_class(source, config)
    # This names a damaged file, and refuses an absurd config before Transformers acts on it.
    if not _reads_other_files(keywords) and (extent := sources.measure(source, **hub)).tensors:
        build_skeleton(source, copy.deepcopy(config), torch.float32, extent)
    if options := sources.class_options(config):  # Beside a source, they would go to the config.
        keywords = _import_keywords(source, config, keywords) | options | {"config": config}
    forced = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, outcome = model_class.from_pretrained(source, **hub, **{**keywords, **forced})
    mismatched = sorted(outcome["mismatched_keys"])
    if mismatched and not keywords.get("ignore_mismatched_sizes"):
        raise ValueError(f"the shape of {mismatched[0][0]} in {source} does not fit its config")
    refuse_missing(source, model, outcome["missing_keys"])
    return (model, outcome) if keywords.get("output_loading_info") else model


def _refuse_quantized(source: str, is_quantized: bool) -> None:
    if is_quantized:
        raise ValueError(f"{source} is already quantized; start from the float model")


def open_model(source: str, with_tokenizer: bool, /, **keywords: Any) -> Any:
    """Implements `tsquant.from_pretrained`. `with_tokenizer` concerns only a GGUF file."""
    keywords = {name: value for name, value in keywords.items() if not _is_unset(name, value)}
    if "torch_dtype" in keywords:
        keywords.setdefault("dtype", keywords.pop("torch_dtype"))
    hub, keywords = _split(keywords, _HUB_KEYWORDS)
    if file := sources.open_gguf_model(source, keywords.pop("gguf_file", None), **hub):
        result = _import_gguf(source, file, keywords)
        if with_tokenizer:
            _model_of(result).tokenizer = file.tokenizer_or_warn()
        return result
    if not _reads_other_files(keywords) and hub.pop("force_download", False):
        sources.download_again(source, **hub)
    given = keywords.get("config", source)
    is_config = hasattr(given, "to_dict")
    config = copy.deepcopy(given) if is_config else sources.load_config(str(given), **hub)
    if "quantization_config" in keywords:
        _refuse_quantized(source, bool(sources.quantization_of(config)))
    if not sources.is_foreign(config):
        return _load_with_transformers(source, config, hub, keywords)
    keywords.pop("config", None)
    return _import_checkpoint(source, config, hub, keywords)


def _is_unset(name: str, value: Any) -> bool:
    """Tells whether a keyword only spells out its default. A config's field may be set to None."""
    own = (*_HUB_KEYWORDS, *_MODEL_KEYWORDS, "config", "quantization_config", "torch_dtype")
    return value is None and name in (*own, "gguf_file", "use_safetensors", "variant")


def load_pretrained(
    source: str,
    dtype: str | torch.dtype,
    quantization: TsQuantConfig | None = None,
    must_be_float: bool = False,
) -> Any:
    """Opens the model of a command."""
    if must_be_float:
        _refuse_quantized(source, bool(sources.quantization_of(sources.load_config(source))))
    return open_model(source, False, dtype=dtype, quantization_config=quantization)
