"""Where an export goes. Nothing changes there until the export is complete."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from tsquant.checkpoint.atomic import flush_to_disk


def require_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; choose a new one")


def require_gguf_or_free(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file, such as model.gguf")
    if path.exists():
        with path.open("rb") as file:
            if file.read(4) not in (b"GGUF", b""):
                raise FileExistsError(f"{path} exists and is not a GGUF file; choose a new name")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a free name. The file or folder that is written there then moves to `path`."""
    path = path.resolve()
    is_folder = path.is_dir()
    path.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point or the working directory, so it stays.
    with TemporaryDirectory(prefix=".tsquant-", dir=path if is_folder else path.parent) as name:
        draft = Path(name) / path.name
        try:
            yield draft
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None
        for written in filter(Path.is_file, Path(name).rglob("*")):
            flush_to_disk(written)
        if is_folder:
            for written in list(draft.iterdir()):
                written.replace(path / written.name)
        else:
            draft.replace(path)
