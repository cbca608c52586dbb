from functools import partial

import pytest
from commands import run_command
from samples import tiny_llama

from tsquant.cli import timing


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in a folder that holds a float model. Gives its output, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1 << 16)
    tiny_llama().save_pretrained("float")
    return partial(run_command, monkeypatch, capsys)
