"""Checks, measures and tunes the GPU kernels, with no network and no native build.

From the checkout's root: `python -m tests.benchmarks.gpu --help`. Each command takes under eight
minutes and keeps its results in `--results`. The methods are in docs/reference/benchmarks.md.
"""

import contextlib
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
import typer

from ..harness import exit_if_missed
from . import costs, decoding, products, resuming, search

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
RESULTS = Path("gpu-results")


def require_gpu(results):
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU, and torch finds none.")
    results.mkdir(parents=True, exist_ok=True)


def run_into(file, benchmark):
    """Runs a benchmark, whose tables reach the file as they are made."""
    require_gpu(file.parent)
    versions = (f"{each} {version(each)}" for each in ("torch", "triton", "transformers"))
    with file.open("w") as stream, contextlib.redirect_stdout(stream):
        print(torch.cuda.get_device_name(), *versions, sep=", ", end="\n\n")
        benchmark()
    print(file.read_text())
    exit_if_missed()


@app.command()
def check(results: Path = RESULTS, seconds: int = 420, workers: str = "auto"):
    """Runs the kernel tests that have not passed yet. Run it again if it is cut short."""
    require_gpu(results)
    (passed := results.resolve() / "passed.txt").touch()
    options = ("tests/kernels", "-k", "triton and not test_compiling", "-q", "--tb=short")
    # Without a native build, the CPU kernel's tests have no cases.
    options += ("--override-ini=empty_parameter_set_mark=skip", "-p", resuming.__name__)
    options += (f"--numprocesses={workers}", "--maxprocesses=16", "--dist=worksteal")
    command = ["timeout", "--signal=INT", str(seconds), sys.executable, "-m", "pytest", *options]
    environment = os.environ | {"TSQUANT_TEST_DEVICE": "cuda", resuming.VARIABLE: str(passed)}
    raise typer.Exit(subprocess.run(command, env=environment).returncode)


@app.command("products")
def time_products(results: Path = RESULTS):
    """Times one large layer in each format."""
    run_into(results / "products.md", products.run)


@app.command("decoding")
def time_decoding(results: Path = RESULTS):
    """Times decoding with a model in the shape of Llama-3-8B."""
    run_into(results / "decoding.md", decoding.run)


@app.command()
def tune(work: str, tokens: int, size: int = 8192, results: Path = RESULTS):
    """Searches tiles for one kind of work and number of rows, for kernels/triton/paths.py."""
    run_into(results / f"tune-{work}-{tokens}-{size}.md", lambda: search.run(work, tokens, size))


@app.command("costs")
def count_costs():
    """Counts instructions and host time. This needs no GPU."""
    costs.run()
    exit_if_missed()


if __name__ == "__main__":
    app()
