"""Where an export may go."""

from pathlib import Path

from tsquant.checkpoint.atomic import is_vacant


def require_free(folder: Path) -> None:
    if not is_vacant(folder):
        raise FileExistsError(f"{folder} exists and is not an empty folder; choose a new one")


def require_gguf_or_free(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file, such as model.gguf")
    if path.exists():
        with path.open("rb") as file:
            if file.read(4) not in (b"GGUF", b""):
                raise FileExistsError(f"{path} exists and is not a GGUF file; choose a new name")
