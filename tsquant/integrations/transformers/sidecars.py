"""Finds the files beside a model's weights, such as its tokenizer, and copies them to a result."""

import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path, PurePosixPath

from huggingface_hub import list_repo_files
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from tsquant.checkpoint.atomic import WORKSPACE_PREFIX, files_in
from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME
from tsquant.errors import warn
from tsquant.integrations.transformers.sources import SETTINGS_FILES, weight_files

# Patterns of the files, other than weights, that `save_pretrained` writes for a text model.
TEXT_MODEL_FILES = (
    *(CONFIG_NAME, GENERATION_CONFIG_NAME, "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tekken.json"),
    *("sentencepiece.model", "source.spm", "target.spm", "target_vocab.json", "bpe.codes"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "normalizer.json"),
)
DOCUMENTS = ("*.md", "README*", "LICEN[CS]E*", "NOTICE*")
# These files belong to a repository, a download or a run, and are left out without a warning.
_HOUSEKEEPING = (".git*", ".cache/*", ".DS_Store", f"{WORKSPACE_PREFIX}*", "*__pycache__/*")
# These files are left out with a warning, which gives the first reason whose patterns match.
_UNWANTED = {
    "other copies of the weights": (
        *("pytorch_model[.-]*", "tf_model[.-]*", "flax_model[.-]*", "rust_model.ot", "model.ckpt*"),
        *(SINGLE_NAME, "model.*.safetensors", "model-*-of-*.safetensors", "model.*index*.json"),
        *("model.pt", "model.pth", "model.bin", "consolidated*", "openvino_model*"),
        *("onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "*.mlpackage/*"),
        *("*.onnx", "*.onnx[_.]data*", "*.gguf", "*.tflite", "*.mlmodel", "*.nemo"),
    ),
    "the settings of another quantizer": (
        *("quantization_config.json", "hf_quant_config.json", "recipe.yaml", "quant_log.csv"),
    ),
    "the state of a training run": (
        *("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
        *("checkpoint-[0-9]*/*", "global_step[0-9]*/*"),
    ),
    "hidden files": (".*", "*/.*"),
}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _listing(source: str, out: Path) -> tuple[list[str], Path | None]:
    """Lists the source's files, with their folder, or None if they are still on the Hub."""
    folder = Path(source)
    if not folder.is_dir():
        try:
            return [name for name in list_repo_files(source) if not name.startswith("/")], None
        except Exception as error:  # Its type depends on the HTTP library that the Hub client uses.
            warn(f"could not list {source}, so the result gets only its cached files ({error})")
            folder = Path(str(cached_file(source, CONFIG_NAME))).parent
    folder, out = folder.resolve(), out.resolve()
    names = files_in(folder)
    if folder in out.parents:  # An earlier result in `out` is not part of the source.
        names = [name for name in names if not (folder / name).is_relative_to(out)]
    return names, folder


def _model_type(config: Path) -> object:
    try:
        return json.loads(config.read_bytes())["model_type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _summarized(names: Collection[str], everything: Collection[str]) -> str:
    """Lists `names`, and abbreviates a folder to its name if it has many files, all in `names`."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        groups.setdefault(name.partition("/")[0], []).append(name)
    mixed = {name.partition("/")[0] for name in everything if name not in names}
    return ", ".join(
        f"{top}/" if len(group) > 8 and top not in mixed else ", ".join(group)
        for top, group in groups.items()
    )


class Sidecars:
    """The other files of `source`, a folder or Hub name, for a result that goes to `out`."""

    def __init__(self, source: str, out: Path) -> None:
        names, self._folder = _listing(source, out)
        self._source = source
        # The result has its own config and weight files, which replace the source's.
        loaded = {CONFIG_NAME, INDEX_NAME, *SETTINGS_FILES, *weight_files(source)}
        self._names = [n for n in names if n not in loaded and not matches(n, _HOUSEKEEPING)]

    def _fetch(self, name: str) -> Path:
        return self._folder / name if self._folder else Path(str(cached_file(self._source, name)))

    def _unwanted(self) -> dict[str, str]:
        reasons = {
            name: reason
            for reason, patterns in reversed(_UNWANTED.items())
            for name in self._names
            if matches(name, patterns)
        }
        own_type = _model_type(self._fetch(CONFIG_NAME))
        for path in (PurePosixPath(name) for name in self._names if name not in reasons):
            if path.name == CONFIG_NAME and _model_type(self._fetch(str(path))) == own_type:
                inside = (name for name in self._names if name.startswith(f"{path.parent}/"))
                reasons |= dict.fromkeys(inside, "other versions of the model")
            elif self._folder and not (self._folder / path).is_file():
                reasons[str(path)] = "links that lead to no file"
        return reasons

    def fetch(self) -> dict[str, Path]:
        """Finds or downloads the files to copy to the result, and warns of those left out."""
        reasons = self._unwanted()
        listings = [
            f"{_summarized({n for n in reasons if reasons[n] == reason}, self._names)} ({reason})"
            for reason in dict.fromkeys(reasons.values())
        ]
        if listings:
            warn(f"the result leaves out these files of {self._source}: {'; '.join(listings)}")
        return {name: self._fetch(name) for name in self._names if name not in reasons}

    def warn_of_all_but(self, held: Collection[str], target: str) -> None:
        """Warns that the export format `target` omits the files that match no pattern in `held`."""
        if lost := {name for name in self._names if not matches(name, held)}:
            listed = _summarized(lost, self._names)
            warn(f"{target} has no room for these files of {self._source}: {listed}")


def warn_of_files_beside(source: str, out: Path) -> None:
    """Warns if a model in memory came from a folder with more modules, such as for pooling."""
    if source and Path(source, CONFIG_NAME).is_file():
        harmless = [*TEXT_MODEL_FILES, *PROCESSOR_FILES, *DOCUMENTS, *chain(*_UNWANTED.values())]
        Sidecars(source, out).warn_of_all_but(harmless, "an export of a model in memory")


def copy_sidecars(files: Mapping[str, Path], folder: Path) -> None:
    """Copies the files byte for byte, except those that already exist in `folder`."""
    for name, path in files.items():
        if not (target := folder / name).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
