"""Writes a file or a folder so that an earlier result stays intact until the new one is complete.

A temporary file or folder (the "draft") is written in a hidden, locked folder (the "workspace").
The system releases the lock when a process dies, so a later run can remove abandoned workspaces.
"""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

WORKSPACE_PREFIX = ".tsquant-"
_WORKSPACES = WORKSPACE_PREFIX + "?" * 8
# On Windows, files that were made in a private folder would stay private after they have left it.
_WORKSPACE_MODE = 0o777 if sys.platform == "win32" else 0o700
# A workspace contains a journal while the files of its parent folder are being replaced.
_JOURNAL = "journal"
# Transformers loads no folder without this file, so it is removed first and added last.
_CONFIG_NAME = "config.json"


def _is_workspace(path: Path) -> bool:
    return path.name.startswith(WORKSPACE_PREFIX) and path.is_dir() and not path.is_symlink()


def files_in(folder: Path) -> list[str]:
    """Lists the relative paths of all files outside workspaces. A link is listed, not followed."""
    names = []
    for parent, folders, files in os.walk(folder):
        paths = [Path(parent, name) for name in folders]
        folders[:] = [path.name for path in paths if not _is_workspace(path)]
        found = [*filter(Path.is_symlink, paths), *(Path(parent, name) for name in files)]
        names += [path.relative_to(folder).as_posix() for path in found]
    return sorted(names, key=lambda name: (name == _CONFIG_NAME, name))


def _size_and_time(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _move(name: str, origin: Path, destination: Path) -> None:
    """Moves a file between two trees. It overwrites nothing, and follows no link to a folder."""
    target = destination / name
    if os.path.lexists(target) or target.parent.resolve() != target.parent:
        raise FileExistsError(f"could not write {target}: a file, folder or link is in its way")
    target.parent.mkdir(parents=True, exist_ok=True)
    (origin / name).rename(target)
    with suppress(OSError):  # A subfolder is removed when its last file has left.
        for parent in Path(name).parents[:-1]:
            (origin / parent).rmdir()


def _roll_back(workspace: Path) -> None:
    """Undoes an exchange that did not finish. The rollback may be interrupted and repeated."""
    folder, journal, old = workspace.parent, workspace / _JOURNAL, workspace / "old"
    if not journal.is_file() or journal.is_symlink() or old.is_symlink():
        return
    try:
        arrivals = dict(json.loads(journal.read_bytes()))
    except (ValueError, TypeError):
        arrivals = {}  # The journal is complete before the first new file arrives.
    for name in reversed(files_in(folder)):
        if arrivals.get(name) == _size_and_time(folder / name):
            _move(name, folder, workspace / "undone")
    journal.write_bytes(b"")
    for name in files_in(old):
        with suppress(FileExistsError):  # The user has put a file of their own at that path.
            _move(name, old, folder)
    journal.unlink()


def _clear(workspace: Path, lock: FileLock) -> None:
    try:
        _roll_back(workspace)
        shutil.rmtree(workspace, ignore_errors=True)
    finally:
        lock.release()
    with suppress(OSError):  # Windows and some file systems keep a lock file until it is closed.
        Path(lock.lock_file).unlink(missing_ok=True)
        workspace.rmdir()


def _recover(folder: Path) -> None:
    """Rolls back and removes the workspaces that killed runs have left in `folder`."""
    for workspace in filter(_is_workspace, list(folder.resolve().glob(_WORKSPACES))):
        # The lock fails if the run is alive, is another user's, or cannot lock on this file system.
        with suppress(OSError, NotImplementedError):
            lock = FileLock(workspace / "lock")
            lock.acquire(timeout=0)
            _clear(workspace, lock)


@contextmanager
def _workspace(folder: Path) -> Iterator[Path]:
    _recover(folder)
    while True:
        workspace = folder / (WORKSPACE_PREFIX + secrets.token_hex(4))
        workspace.mkdir(_WORKSPACE_MODE)
        lock = FileLock(workspace / "lock")
        try:
            lock.acquire(timeout=0)
        except (Timeout, FileNotFoundError):
            continue  # Another run cleared the workspace in the moment before it was locked.
        except (OSError, NotImplementedError):
            pass  # This file system has no locks, so no other run will clear the workspace.
        if workspace.exists():
            break
    try:
        yield workspace
    finally:
        _clear(workspace, lock)


def is_vacant(path: Path) -> bool:
    """Says whether `path` is new or an empty folder, after undoing what killed runs did there."""
    if not path.is_dir():
        return not path.exists()
    _recover(path)
    return all(map(_is_workspace, path.iterdir()))


def _set_modes_and_flush(drafts: Path) -> None:
    """Gives the files the mode of any new file, and flushes them to the disk.

    safetensors creates files that only their owner can read. Without the flush, a crash could keep
    a rename and lose the data under it.
    """
    probe = drafts.with_name("probe")
    probe.touch()  # Reading the umask would mean setting it, for all threads.
    mode = probe.stat().st_mode
    for path in filter(Path.is_file, drafts.rglob("*")):
        if path.stat().st_mode != mode:
            path.chmod(mode)
        # Windows flushes only a file that is open for writing.
        with path.open("r+b" if sys.platform == "win32" else "rb") as file:
            os.fsync(file.fileno())


def _exchange(draft: Path, folder: Path, outgoing: Callable[[Path], Collection[str]]) -> None:
    """Moves the old files out and then the new ones in, so that the two are never mixed."""
    with _workspace(folder) as workspace:
        journal = workspace / _JOURNAL
        journal.touch()
        if len(list(folder.glob(f"{_WORKSPACES}/{_JOURNAL}"))) > 1:
            raise FileExistsError(f"another run is replacing the files in {folder}")
        leaving = outgoing(draft)
        for name in reversed(files_in(folder)):
            if name in leaving:
                _move(name, folder, workspace / "old")
        arrivals = {name: _size_and_time(draft / name) for name in files_in(draft)}
        journal.write_text(json.dumps(arrivals))
        for name in arrivals:
            _move(name, draft, folder)
        journal.unlink()


@contextmanager
def drafting(
    path: Path, outgoing: Callable[[Path], Collection[str]] = lambda draft: ()
) -> Iterator[Path]:
    """Yields a temporary path, and then moves the file or folder written at that path to `path`.

    An existing folder may be a mount point or contain other files, so its files are replaced one by
    one. `outgoing` takes the finished temporary folder and names the old files to remove. No other
    file is touched. A failure is rolled back at once, or by the next run if the process is killed.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        _recover(path.parent)  # A run that began before the folder existed worked beside it.
    with _workspace(path if path.is_dir() else path.parent) as workspace:
        draft = workspace / "new" / path.name
        draft.parent.mkdir()
        try:
            yield draft
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None
        _set_modes_and_flush(draft.parent)
        if path.is_dir() and draft.is_dir():
            _exchange(draft, path, outgoing)
        else:
            draft.replace(path)


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes a safetensors file, which replaces an earlier one only when it is complete."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    with drafting(path) as draft:
        save_file(tensors, draft, {"format": "pt", **metadata})
