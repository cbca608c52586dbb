"""Writes files so that an earlier result stays whole until the new one is complete."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def flush_to_disk(path: Path) -> None:
    """Or else a crash could keep a rename and lose the data under it."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """An earlier file at `path` stays whole until the new one is complete."""
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".tsquant-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        try:
            save_file(tensors, draft, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None
        flush_to_disk(draft)
        draft.replace(path)
