"""What the commands print, and the folders that they write."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from safetensors import SafetensorError

from tsquant.checkpoint.atomic import flush_to_disk
from tsquant.checkpoint.files import INDEX_NAME
from tsquant.model.tables import printable


def print_text(text: str, file: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=file)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def require_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        method = json.loads((folder / "config.json").read_bytes())["quantization_config"][
            "quant_method"
        ]
    except (OSError, ValueError, LookupError, TypeError):
        method = None
    if method != "tsquant":
        raise FileExistsError(
            f"{folder} exists and does not hold a tsquant model; choose a new folder"
        )


def _is_weights_file(path: Path) -> bool:
    return path.name == INDEX_NAME or path.match("model*.safetensors")


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Gives an empty draft. Only once that is complete does anything in `folder` change.

    Other files in `folder`, such as a model card, stay.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(
        prefix=".tsquant-", dir=folder if folder.exists() else folder.parent
    ) as name:
        draft = Path(name) / "model"
        draft.mkdir()
        try:
            yield draft
        except SafetensorError as error:
            raise OSError(f"could not write {folder}: {error}") from None
        files = sorted((path for path in draft.rglob("*") if path.is_file()), key=_is_weights_file)
        for path in files:
            flush_to_disk(path)
        if not folder.exists():
            draft.rename(folder)
            return
        # Weights describe themselves, so the same model loads under either run's config.
        stale = {path for path in folder.iterdir() if _is_weights_file(path)}
        for path in files:
            target = folder / path.relative_to(draft)
            target.parent.mkdir(exist_ok=True)
            stale.discard(path.replace(target))
        for path in stale:
            path.unlink()
