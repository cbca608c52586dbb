"""Reads the shard files of any safetensors checkpoint, one tensor at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tsquant.checkpoint.hashes import require_one_save
from tsquant.errors import CheckpointError


class LazyTensors:
    """The tensors of several open shards, each of which is read only when it is asked for."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[Path, Any, str]] = {}  # The string is the key in the file.
        self.metadata: dict[str, str] = {}  # The metadata of all headers, merged.

    def _add(self, path: Path, file: Any) -> None:
        for key in file.offset_keys():
            if key in self._files:
                raise CheckpointError(f"{path} holds {key!r}, and so does another shard")
            self._files[key] = path, file, key
        self.metadata |= file.metadata() or {}

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for path, _, _ in self._files.values()))

    def rename(self, key: str, name: str) -> None:
        """Makes the tensor `key` known as `name` from now on."""
        if name in self._files:
            raise CheckpointError(f"{self._files[key][0]} holds {key!r}, and {name!r} exists too")
        self._files[name] = self._files.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def type_name(self, key: str) -> str:
        """Returns the name that the header gives to the tensor's dtype, such as "BF16"."""
        _, file, stored = self._files[key]
        return file.get_slice(stored).get_dtype()

    def shape(self, key: str) -> tuple[int, ...]:
        _, file, stored = self._files[key]
        return tuple(file.get_slice(stored).get_shape())

    def read(self, key: str) -> Tensor:
        path, file, stored = self._files[key]
        try:
            return file.get_tensor(stored)
        except (SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"could not read {key!r} in {path}: {error}") from None


@contextmanager
def open_lazily(paths: Sequence[Path], backend: str = "pread") -> Iterator[LazyTensors]:
    """Opens the shards of one save. The "mmap" backend keeps all that it reads resident."""
    tensors, files = LazyTensors(), {}
    with ExitStack() as stack:
        for path in paths:
            try:
                files[path] = stack.enter_context(safe_open(path, framework="pt", backend=backend))
            except (SafetensorError, RuntimeError) as error:
                message = f"{path} is truncated or not a safetensors file ({error})"
                if path.suffix == ".gguf":
                    message = f"{path} is a GGUF file; open it with tsquant.from_pretrained"
                raise CheckpointError(message) from None
        require_one_save({path: file.metadata() or {} for path, file in files.items()})
        for path, file in files.items():
            tensors._add(path, file)
        yield tensors
