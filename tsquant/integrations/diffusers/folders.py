"""Finds the models of a diffusers folder, which holds one model or a whole pipeline."""

from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME

from tsquant.checkpoint.files import DIFFUSERS_STEM
from tsquant.integrations.transformers import sources
from tsquant.integrations.transformers.config import METHOD
from tsquant.integrations.transformers.gguf import find_gguf

PIPELINE_NAME = "model_index.json"


def find_folder(source: str) -> Path | None:
    """Returns the folder of a diffusers model or pipeline, or None if `source` is neither."""
    sources.require_source(source)
    if Path(source).is_file() or find_gguf(source):
        return None
    if Path(source, PIPELINE_NAME).is_file():
        return Path(source)
    config = sources.find_file(source, CONFIG_NAME)
    is_model = config is not None and b'"_diffusers_version"' in Path(config).read_bytes()
    if not is_model and (config or not sources.find_file(source, PIPELINE_NAME)):
        return None
    if Path(source).is_dir():
        return Path(source)
    if not sources.find_file(source, PIPELINE_NAME):
        names = [CONFIG_NAME, f"{DIFFUSERS_STEM}.safetensors*", f"{DIFFUSERS_STEM}-*.safetensors"]
        return Path(snapshot_download(source, allow_patterns=names))
    from diffusers import DiffusionPipeline

    return Path(DiffusionPipeline.download(source))


def models_in(folder: Path) -> dict[str, Path]:
    """Returns the folder of each model of a pipeline by its name, or of a lone model under ""."""
    if not (folder / PIPELINE_NAME).exists():
        return {"": folder}
    listed = sources.read_settings(folder / PIPELINE_NAME)
    paths = (path for path in sorted(folder.iterdir()) if path.name in listed)
    return {path.name: path for path in paths if (path / CONFIG_NAME).exists()}


def is_quantized(folder: Path) -> bool:
    """Tells whether the config in a model's folder is that of a tsquant checkpoint."""
    try:
        config = sources.read_settings(folder / CONFIG_NAME)
        return config["quantization_config"]["quant_method"] == METHOD
    except (OSError, ValueError, LookupError, TypeError):
        return False
