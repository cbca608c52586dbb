"""The tensors of any safetensors files, each read only when it is asked for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tsquant.checkpoint.hashes import require_one_save
from tsquant.errors import CheckpointError


class LazyTensors:
    def __init__(self) -> None:
        self._files: dict[str, tuple[Path, Any]] = {}
        self.metadata: dict[str, str] = {}  # Of all the headers together.

    def _add(self, path: Path, file: Any) -> None:
        for key in file.offset_keys():
            if key in self._files:
                raise CheckpointError(f"{path} holds {key!r}, and so does another shard")
            self._files[key] = path, file
        self.metadata |= file.metadata() or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def type_name(self, key: str) -> str:
        """As the header has it, such as "BF16"."""
        _, file = self._files[key]
        return file.get_slice(key).get_dtype()

    def read(self, key: str) -> Tensor:
        path, file = self._files[key]
        try:
            return file.get_tensor(key)
        except (SafetensorError, RuntimeError) as error:
            raise CheckpointError(
                f"could not read {key!r} in {self._paths[key]}: {error}"
            ) from None


@contextmanager
def open_lazily(paths: Sequence[Path], backend: str = "pread") -> Iterator[LazyTensors]:
    """Nothing is mapped, since the pages of a mapped file stay resident until it is closed."""
    tensors, files = LazyTensors(), {}
    with ExitStack() as stack:
        for path in paths:
            try:
                files[path] = stack.enter_context(safe_open(path, framework="pt", backend=backend))
            except (SafetensorError, RuntimeError) as error:
                message = f"{path} is truncated or not a safetensors file ({error})"
                raise CheckpointError(message) from None
        require_one_save({path: file.metadata() or {} for path, file in files.items()})
        for path, file in files.items():
            tensors._add(path, file)
        yield tensors
