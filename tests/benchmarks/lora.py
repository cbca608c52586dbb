"""The QLoRA example of the docs, beside the same training on float weights."""

import runpy
import time
from pathlib import Path

import torch
from harness import in_own_process, memory_growth, print_table

EXAMPLE = Path(__file__).parents[2] / "docs/qlora.py"


def measure(format, dtype):
    train = runpy.run_path(str(EXAMPLE))["train"]
    start = time.perf_counter()
    with memory_growth() as growth:
        model, losses = train(format, dtype)
    seconds = time.perf_counter() - start
    # Float weights stay mapped from their file, where the sampling does not see them.
    mapped = 0 if format or dtype != torch.bfloat16 else model.get_memory_footprint()
    return (
        f"{losses[0]:.2f}",
        f"{losses[-1]:.2f}",
        f"{seconds:.0f}",
        f"{(growth.peak + mapped) / 1e6:.0f}",
    )


def run():
    """LoRA on int4 weights and on float ones."""
    cases = [
        (format, dtype) for dtype in (torch.bfloat16, torch.float32) for format in (None, "int4")
    ]
    print_table(
        ["Weights", "Activations", "First loss", "Last loss", "Time, s", "Peak memory, MB"],
        [
            [
                format or "float",
                str(dtype).removeprefix("torch."),
                *in_own_process(measure, format, dtype),
            ]
            for format, dtype in cases
        ],
    )
