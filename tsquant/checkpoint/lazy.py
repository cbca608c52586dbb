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
        self._files: dict[str, Any] = {}
        self.metadata: dict[str, str] = {}  # Of all the headers together.

    def _add(self, path: Path, file: Any) -> None:
        keys = dict.fromkeys(file.offset_keys(), file)
        if repeated := keys.keys() & self._files.keys():
            raise CheckpointError(f"{path} holds {min(repeated)!r}, and so does another shard")
        self._files |= keys
        self.metadata |= file.metadata() or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def type_name(self, key: str) -> str:
        """As the header has it, such as "BF16"."""
        return self._files[key].get_slice(key).get_dtype()

    def read(self, key: str) -> Tensor:
        try:
            return self._files[key].get_tensor(key)
        except SafetensorError as error:
            raise CheckpointError(f"could not read {key!r}: {error}") from None


@contextmanager
def open_lazily(paths: Sequence[Path]) -> Iterator[LazyTensors]:
    """Nothing is mapped, since the pages of a mapped file stay resident until it is closed."""
    tensors, files = LazyTensors(), {}
    with ExitStack() as stack:
        for path in paths:
            try:
                files[path] = stack.enter_context(safe_open(path, framework="pt", backend="pread"))
            except SafetensorError as error:
                raise CheckpointError(
                    f"{path} is truncated or not a safetensors file ({error})"
                ) from None
        require_one_save({path: file.metadata() or {} for path, file in files.items()})
        for path, file in files.items():
            tensors._add(path, file)
        yield tensors
