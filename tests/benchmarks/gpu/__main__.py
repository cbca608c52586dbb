"""Measures and tunes the GPU kernels, with no network and no native build.

From the checkout's root: `python -m tests.benchmarks.gpu measure`, or `tune`. The methods are
in docs/reference/benchmarks.md.
"""

import contextlib
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
import typer

from ..harness import at_most, exit_if_missed, print_targets
from . import decoding, products, search

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def require_gpu():
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU, and torch finds none.")


def conformance(seconds):
    options = ("tests/kernels", "-k", "triton", "-q", "--tb=short", "--maxfail=20")
    # Without a native build, the CPU kernel's tests have no cases.
    options += ("--override-ini=empty_parameter_set_mark=skip",)
    workers = ("--numprocesses=auto", "--maxprocesses=16", "--dist=worksteal")
    # If it is cut short, it still prints its summary, and the timings still get their turn.
    limit = ("timeout", "--signal=INT", str(seconds))
    command = [*limit, sys.executable, "-m", "pytest", *options, *workers]
    environment = os.environ | {"TSQUANT_TEST_DEVICE": "cuda"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    print(result.stdout, file=sys.stderr)
    title = "Conformance, cut short:" if result.returncode == 124 else "Conformance:"
    print(title, result.stdout.strip().rpartition("\n")[2], end="\n\n", flush=True)
    return result.returncode


@app.command()
def measure(out: Path = Path("gpu.md"), test_seconds: int = 360):
    """Runs the conformance suite, and then times products and decoding."""
    start = time.perf_counter()
    versions = (f"{each} {version(each)}" for each in ("torch", "triton", "transformers"))
    # The models compile while the tests run, and are timed when the GPU is quiet.
    with (
        out.open("w") as file,
        contextlib.redirect_stdout(file),
        decoding.prepared() as time_models,
    ):
        print(torch.cuda.get_device_name(), *versions, sep=", ", end="\n\n")
        status = conformance(test_seconds)
        time_models(after=products.run)
        print_targets([at_most("This command", time.perf_counter() - start, 480, "{:.0f} s")])
    print(out.read_text())
    exit_if_missed()
    raise typer.Exit(status)


@app.command()
def tune(work: str | None = None):
    """Searches tiles, of one kind of work or all, for tsquant/kernels/triton/paths.py."""
    search.run(work)


if __name__ == "__main__":
    app()
