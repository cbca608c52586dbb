"""The atomic writer, in processes that are really killed."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from folders import read_tree, write_tree

import tsquant
from tsquant.checkpoint.atomic import drafting, is_vacant

OLD = {"config.json": "old", "a": "old a", "part/b": "old b"}
NEW = {"config.json": "newer", "a": "newer a", "other/c": "newer c"}
OWN = {"notes": "mine", "part/notes": "mine too"}

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, links or a umask")


def write(folder, files=NEW):
    with drafting(folder, lambda draft: OLD) as draft:
        write_tree(draft, files)


def is_killed(work, moves):
    """Runs `work` in a child process, which gets SIGKILL once it has moved so many files."""
    if not (child := os.fork()):
        rename, done = Path.rename, count(1)

        def fatal(*paths):
            rename(*paths)
            if next(done) == moves:
                os.kill(os.getpid(), signal.SIGKILL)

        Path.rename = fatal
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def visible(folder):
    return {name: text for name, text in read_tree(folder).items() if not name.startswith(".")}


@needs_posix
@pytest.mark.parametrize("moves", range(1, 7))
def test_a_kill_in_the_exchange_mixes_nothing_and_is_undone(tmp_path, moves):
    write_tree(tmp_path, OLD | OWN)
    assert is_killed(lambda: write(tmp_path), moves)
    left = visible(tmp_path)
    assert left == NEW | OWN or "config.json" not in left
    assert any(left.items() <= (files | OWN).items() for files in (OLD, NEW))
    assert is_killed(lambda: is_vacant(tmp_path), 1)  # The recovery is killed too.
    assert not is_vacant(tmp_path)
    assert read_tree(tmp_path) == OLD | OWN
    write(tmp_path)
    assert read_tree(tmp_path) == NEW | OWN


@needs_posix
def test_a_folder_is_empty_again_after_a_killed_exchange(tmp_path):
    assert is_killed(lambda: write(tmp_path), 2)
    assert is_vacant(tmp_path)
    assert not any(tmp_path.iterdir())


@needs_posix
def test_a_file_that_was_edited_after_the_kill_stays(tmp_path):
    assert is_killed(lambda: write(tmp_path), 1)
    (tmp_path / "a").write_text("edited since")
    assert not is_vacant(tmp_path)
    assert read_tree(tmp_path) == {"a": "edited since"}


@needs_posix
def test_dead_drafts_go_and_live_ones_stay(tmp_path):
    def die():
        with drafting(tmp_path / "dead") as draft:
            draft.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    with drafting(tmp_path / "live") as draft:
        draft.write_text("whole")
        assert is_killed(die, 0)
        write_tree(tmp_path, {".tsquant-a1b2c3d4/model/0.spool": "from a run without a lock"})
        assert len(os.listdir(tmp_path)) == 3
        write(tmp_path / "other", {"a": "a"})
    assert read_tree(tmp_path) == {"live": "whole", "other/a": "a"}


def test_what_a_dead_run_left_is_removed(tmp_path):
    write_tree(tmp_path, {".tsquant-a1b2c3d4/lock": "", ".tsquant-a1b2c3d4/new/a": "half"})
    assert is_vacant(tmp_path)
    assert not any(tmp_path.iterdir())


def test_two_runs_into_one_new_folder_give_the_later_result(tmp_path):
    with drafting(tmp_path / "out", lambda draft: OLD) as draft:
        write_tree(draft, NEW)
        write(tmp_path / "out", OLD)
    assert (os.listdir(tmp_path), read_tree(tmp_path / "out")) == (["out"], NEW)


@needs_posix
def test_nothing_is_written_through_a_link(tmp_path):
    write_tree(tmp_path / "out", OLD)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/other").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(FileExistsError, match="other/c: a file, folder or link is in its way"):
        write(tmp_path / "out")
    assert read_tree(tmp_path) == {f"out/{name}": text for name, text in OLD.items()}


@needs_posix
@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_save_follows_the_umask(tmp_path, umask):
    model = torch.nn.Linear(32, 32)
    tsquant.quantize_(model)
    earlier = os.umask(umask)
    try:
        tsquant.save(model, tmp_path / "model.safetensors")
    finally:
        os.umask(earlier)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o666 & ~umask
