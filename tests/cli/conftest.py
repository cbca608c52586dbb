import pytest
from samples import tiny_llama

from tsquant import cli
from tsquant.cli import timing


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in a folder that holds a float model. Gives its output, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1 << 16)
    tiny_llama().save_pretrained("float")

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["tsquant", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output.err if status else output.out

    return run
