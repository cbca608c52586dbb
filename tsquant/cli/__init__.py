"""The `tsquant` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tsquant.cli.bench import bench
from tsquant.cli.evaluate import evaluate
from tsquant.cli.export import export
from tsquant.cli.inspect import inspect
from tsquant.cli.output import print_text
from tsquant.cli.quantize import quantize

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS = {
    "quantize": quantize,
    "inspect": inspect,
    "eval": evaluate,
    "bench": bench,
    "export": export,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, no_args_is_help=True)(_command)  # type: ignore[type-var]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(version("tsquant"))
        raise typer.Exit


@app.callback()
def _root(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Quantize PyTorch models, look inside them, measure them and export them."""


def main() -> None:
    try:
        app(prog_name="tsquant")
    except (ValueError, OSError, ImportError) as error:
        print_text(f"error: {str(error).strip()}", sys.stderr)
        sys.exit(1)
