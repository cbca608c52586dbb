"""Runs the `tsquant` command in the test's own process."""

import pytest

from tsquant import cli


def run_command(monkeypatch, capsys, *arguments, status=0):
    """Checks the exit status, and returns the command's output, or its errors if it failed."""
    capsys.readouterr()
    monkeypatch.setattr("sys.argv", ["tsquant", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    output = capsys.readouterr()
    assert stop.value.code == status, output.err
    return output.err if status else output.out
