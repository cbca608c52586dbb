"""The `tsquant` command. Each subcommand is a function in a file of its own."""

import sys
from importlib.metadata import version
from inspect import getdoc
from typing import Annotated

import typer

from tsquant.cli.bench import bench
from tsquant.cli.chat import chat
from tsquant.cli.common import print_text
from tsquant.cli.evaluate import evaluate
from tsquant.cli.export import export
from tsquant.cli.inspect import inspect
from tsquant.cli.quantize import quantize
from tsquant.cli.serve import serve

# Typer keeps the line breaks of a paragraph that starts with \b.
_RECIPES = """\b
Which flags of `tsquant quantize` to use:
  no flag (int8)                  Near-lossless, at half of bfloat16's size.
  --bits 4.55                     The choice for about 4 bits: smaller and
                                  better than --format int4.
  --bits 4.55 --calibration self  The best quality at that size. It takes
                                  minutes, or hours for a large model.
  --bits 3.55 --calibration self  The smallest that is usable.
  --target gguf                   For an export to llama.cpp.
  --target compressed-tensors     For an export to vLLM.
  --format NAME                   For a named, uniform format.
"""

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(no_args_is_help=True, help=f"{getdoc(quantize)}\n\n{_RECIPES}")(quantize)
app.command(no_args_is_help=True)(inspect)
app.command("eval", no_args_is_help=True)(evaluate)
app.command(no_args_is_help=True)(bench)
app.command(no_args_is_help=True)(export)
app.command(no_args_is_help=True)(chat)
app.command(no_args_is_help=True)(serve)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(version("tsquant"))
        raise typer.Exit


@app.callback(help=f"Quantize, inspect, measure, export and run PyTorch models.\n\n{_RECIPES}")
def _root(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if sys.platform == "win32":  # A pipe would get a code page that lacks most characters.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="tsquant")
    except (ValueError, OSError, ImportError) as error:
        print_text(f"error: {str(error).strip()}", sys.stderr)
        sys.exit(1)
