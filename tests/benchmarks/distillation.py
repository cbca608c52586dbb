"""The distillation example of the docs, against the calibration that it starts from."""

import runpy
from pathlib import Path

import torch
from harness import SMALL_MODEL, at_most, print_table, print_targets
from quality import Yardstick

EXAMPLE = Path(__file__).parents[2] / "docs/distill.py"


def run(text: Path | None = None, model: str = SMALL_MODEL, steps: int | None = None):
    """Quantization-aware training. The target is for the test split of WikiText-2 as --text."""
    if text is None:
        print("Distillation is not measured: it needs `distillation --text FILE`.")
        return
    torch.manual_seed(0)
    example, yardstick = runpy.run_path(str(EXAMPLE)), Yardstick(model, text)
    student = example["calibrate"](yardstick.plain)
    calibrated = yardstick.kl(student)
    example["distill"](student, yardstick.plain, **({"steps": steps} if steps else {}))
    trained = yardstick.kl(student)
    print_table(
        ["int3", "KL"], [["calibrated", f"{calibrated:.4f}"], ["trained", f"{trained:.4f}"]]
    )
    print_targets([at_most("KL after training, against calibration", trained / calibrated, 0.8)])
