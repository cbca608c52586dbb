"""Finds the GGUF file that a source stands for, and opens it as a Transformers model's parts."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import list_repo_files, try_to_load_from_cache
from torch import Tensor
from transformers.utils import WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file

from tsquant.checkpoint.files import INDEX_NAME, SINGLE_NAME
from tsquant.errors import CheckpointError, warn
from tsquant.formats import StoredWeight
from tsquant.interop.gguf.blocks import FLOAT_TYPES
from tsquant.interop.gguf.container import is_gguf, open_gguf, part_names
from tsquant.interop.gguf.reader import read_config, read_tensors
from tsquant.interop.gguf.sampling import read_generation_config
from tsquant.interop.gguf.special_tokens import read_roles
from tsquant.interop.gguf.tokenizer import has_tokenizer, read_tokenizer

_SUFFIX = ".gguf"
_WEIGHT_NAMES = (SINGLE_NAME, INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
# Not every ".bin" file holds weights: a trainer leaves "training_args.bin" beside them.
_OTHER_WEIGHTS = re.compile(r"(\.safetensors|model[^/]*\.bin)$")
# A vision encoder and a matrix of importances are GGUF files too, but hold no model.
_HELPER_WORDS = ("mmproj", "imatrix")
# A file's 16-bit floats are widened to float32 if they are less than this share of its bytes.
_SMALL_SHARE = 0.05


def _fetch(source: str, name: str, **hub: Any) -> Path:
    """Returns the path of a file in a folder or on the Hub, where it fetches every part."""
    if Path(source).is_file():
        raise ValueError(f"gguf_file goes with a folder or repository, and {source} is a file")
    if Path(source).is_dir():
        return Path(source, hub.get("subfolder", ""), name)
    paths = [cached_file(source, part, **hub) for part in part_names(name)]
    return Path(str(paths[0]))


def _list_hub(source: str, **hub: Any) -> list[str]:
    """Lists a repository, unless it is known to hold other weights or cannot be reached."""
    where = {"cache_dir": hub.get("cache_dir"), "revision": hub.get("revision")}
    try:
        cached = (try_to_load_from_cache(source, name, **where) for name in _WEIGHT_NAMES)
        if hub.get("local_files_only") or any(isinstance(path, str) for path in cached):
            return []
        return list_repo_files(source, revision=where["revision"], token=hub.get("token"))
    except Exception:  # Its type depends on the HTTP library that the Hub client uses.
        return []  # Transformers then looks for the model in its cache, or reports the cause.


def _only_model(source: str, **hub: Any) -> str | None:
    """Names the GGUF file in a folder or repository that has no other weights."""
    subfolder = PurePosixPath(hub.get("subfolder", ""))
    if (folder := Path(source, subfolder)).is_dir():
        # Large models keep the parts of each file in a folder of their own.
        paths = (*folder.glob("*"), *folder.glob(f"*/*{_SUFFIX}"))
        names = [path.relative_to(folder).as_posix() for path in paths]
    else:
        listed = map(PurePosixPath, _list_hub(source, **hub))
        names = [str(n.relative_to(subfolder)) for n in listed if n.is_relative_to(subfolder)]
    if any(_OTHER_WEIGHTS.search(name) for name in names):
        return None
    models = {
        part_names(name)[0]
        for name in names
        if name.endswith(_SUFFIX) and not any(word in name.lower() for word in _HELPER_WORDS)
    }
    if len(models) > 1:
        raise ValueError(
            f"{source} holds {len(models)} GGUF files: {', '.join(sorted(models))}. Name one, as "
            f"in {PurePosixPath(source, subfolder, min(models))}"
        )
    return next(iter(models), None)


def find_gguf(source: str, gguf_file: str | None = None, **hub: Any) -> Path | None:
    """Returns the path of the GGUF file that `source` stands for, or None for another model.

    A source may be the file, "owner/repository/name.gguf" on the Hub, or a folder or repository.
    That takes `gguf_file`, unless its only model is one GGUF file.
    """
    path = Path(source)
    if gguf_file is not None:
        return _fetch(source, str(gguf_file), **hub)
    if path.is_file():
        return path if source.endswith(_SUFFIX) or is_gguf(path) else None
    if source.endswith(_SUFFIX) and not path.exists():
        owner, *rest = source.split("/", 2)
        if len(rest) == 2 and owner and not Path(owner).exists():
            return _fetch(f"{owner}/{rest[0]}", rest[1], **hub)
        if len(rest) != 1 or not owner or Path(owner).exists():  # A repository may be named so.
            raise FileNotFoundError(f"{source} does not exist")
    name = _only_model(source, **hub)
    return _fetch(source, name, **hub) if name else None


class GgufModel:
    """A GGUF file whose header has been checked. No weight is read until `weights` is."""

    def __init__(self, path: Path) -> None:
        self._file = open_gguf(path)
        self.config: Any = read_config(self._file)
        self.is_quantized = any(t.type not in FLOAT_TYPES for t in self._file.tensors.values())
        roles = read_roles(self._file)
        if max(roles.values(), default=0) >= self.config.vocab_size:
            raise CheckpointError(f"{path} has special tokens for which it has no embedding")
        for role in roles.keys() & {"bos_token", "eos_token", "pad_token"}:
            setattr(self.config, f"{role}_id", roles[role])
        self.config.dtype = self._exact_dtype()

    def _exact_dtype(self) -> torch.dtype:
        """Returns float32, unless a 16-bit dtype saves memory and holds each float exactly."""
        infos = self._file.tensors.values()
        narrow = [info for info in infos if info.type in ("F16", "BF16")]
        share = sum(info.nbytes for info in narrow) / sum(info.nbytes for info in infos)
        if share < _SMALL_SHARE or len({info.type for info in narrow}) > 1:
            return torch.float32
        dtype = FLOAT_TYPES[narrow[0].type]
        if dtype == torch.float16 and self.config.model_type.startswith("gemma"):
            return torch.float32  # Its activations overflow float16.
        wide: Any = (value for _, value in read_tensors(self._file, self.config, only="F32"))
        return dtype if all(each.to(dtype).float().equal(each) for each in wide) else torch.float32

    def weights(self) -> Iterator[tuple[str, Tensor | StoredWeight]]:
        return read_tensors(self._file, self.config)

    def generation_config(self) -> Any:
        return read_generation_config(self._file)

    def tokenizer(self) -> Any:
        """Builds the tokenizer. Returns None if the file has none, and raises if it is unknown."""
        if not has_tokenizer(self._file):
            return None
        tokenizer = read_tokenizer(self._file)
        if len(tokenizer) > self.config.vocab_size:
            raise CheckpointError(
                f"{self._file.path} has {len(tokenizer):,} tokens, and embeddings for only "
                f"{self.config.vocab_size:,}"
            )
        return tokenizer

    def tokenizer_or_warn(self) -> Any:
        """Builds the tokenizer, for a caller whose model is of use without one."""
        try:
            return self.tokenizer()
        except ValueError as error:
            warn(f"{error}. The model comes without it; take the original model's tokenizer.")
            return None
