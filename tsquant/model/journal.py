"""Keeps the results of a long calibration on disk, so that an interrupted run can resume."""

import hashlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock, Timeout
from huggingface_hub import cached_assets_path

from tsquant.checkpoint.atomic import drafting
from tsquant.errors import warn

_LOCK_NAME = "lock"


class Journal:
    """Named results, kept in memory."""

    def __init__(self) -> None:
        self._results: dict[str, Any] = {}

    def read(self, name: str) -> Any:
        """Returns what was written under `name`, or None."""
        return self._results.get(name)

    def write(self, name: str, value: Any) -> None:
        self._results[name] = value

    def remove(self, name: str) -> None:
        self._results.pop(name, None)


class JournalOnDisk(Journal):
    """Named results in a folder. Tensors are read to the CPU."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, name: str) -> Path:
        # A weight's name may be no valid name for a file.
        return self._folder / hashlib.sha256(name.encode()).hexdigest()

    def read(self, name: str) -> Any:
        path = self._path(name)
        return torch.load(path, "cpu", weights_only=True) if path.exists() else None

    def write(self, name: str, value: Any) -> None:
        with drafting(self._path(name)) as draft:
            torch.save(value, draft)

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)


def _claim(fingerprint: str) -> FileLock | None:
    """Locks the run's folder. Returns None if the run cannot have that folder."""
    try:
        lock = FileLock(cached_assets_path("tsquant", "calibration", fingerprint) / _LOCK_NAME)
        lock.acquire(blocking=False)
    except Timeout:  # The same run is under way in another process, such as another rank.
        return None
    except (OSError, ValueError) as error:
        warn(
            f"if this calibration were interrupted, it could not be resumed ({error}). Set "
            "HF_ASSETS_CACHE to a folder that can be written."
        )
        return None
    return lock


@contextmanager
def keeping_journal(fingerprint: str) -> Iterator[Journal]:
    """Yields the journal of the run that `fingerprint` identifies, and deletes it on success."""
    if (lock := _claim(fingerprint)) is None:
        with TemporaryDirectory(prefix="tsquant-") as temporary:
            yield JournalOnDisk(Path(temporary))
        return
    folder = Path(lock.lock_file).parent
    try:
        if any(path.name != _LOCK_NAME for path in folder.iterdir()):
            print(f"tsquant: Resuming the calibration in {folder}", file=sys.stderr)
        yield JournalOnDisk(folder)
    finally:
        lock.release()
    shutil.rmtree(folder)
