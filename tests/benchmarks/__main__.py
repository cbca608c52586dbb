"""Prints each figure beside its target. docs/reference/benchmarks.md gives the methods."""

import budgets
import calibration
import contexts
import convolutions
import diffusers_loading
import distillation
import encoders
import experts
import exports
import generation
import gguf_files
import layers
import layouts
import lora
import models
import onnx_files
import quality
import recipes
import serving
import speech
import streaming
import transfer
import tuning
import typer
from harness import describe_machine, exit_if_missed

BENCHMARKS = [
    module.run
    for module in (
        recipes,
        layers,
        layouts,
        tuning,
        models,
        generation,
        gguf_files,
        contexts,
        serving,
        encoders,
        speech,
        convolutions,
        diffusers_loading,
        onnx_files,
        experts,
        lora,
        quality,
        budgets,
        calibration,
        distillation,
        transfer,
        exports,
        streaming,
    )
]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for benchmark in BENCHMARKS:
    app.command(benchmark.__module__)(benchmark)


@app.callback(invoke_without_command=True, result_callback=lambda _: exit_if_missed())
def main(context: typer.Context):
    """Runs one benchmark, or all. A missed target is a failure."""
    print(describe_machine(), end="\n\n")
    if context.invoked_subcommand is None:
        for benchmark in BENCHMARKS:
            benchmark()


if __name__ == "__main__":
    app()
