"""The README's table of recipes: the size, quality and speed of each."""

from functools import partial
from pathlib import Path

import peers
from generation import DECODE, PREFILL, rates_of, save_quantized
from harness import SMALL_MODEL, folder_or_temporary, in_turns, kept, print_table
from models import load
from quality import Yardstick

import tsquant

FLOAT = "bfloat16"
# The key names the folder in which the model is kept. The slow recipes come last.
RECIPES = {
    "int8": {},
    "bits-5.4": {"bits": 5.4},
    "bits-4.55": {"bits": 4.55},
    "int4": {"format": "int4"},
    "gguf": {"bits": 5.4, "target": "gguf"},
    "compressed-tensors": {"format": "int4", "target": "compressed-tensors"},
    "bits-4.55-calibrated": {"bits": 4.55, "calibration": "self"},
    "bits-3.55-calibrated": {"bits": 3.55, "calibration": "self"},
}


def source_of(name, folder):
    """Returns what `from_pretrained` loads for a recipe. It quantizes only if nothing is kept."""
    if name == FLOAT:
        return SMALL_MODEL
    return kept(folder / name, partial(save_quantized, SMALL_MODEL, RECIPES[name]))


def size_and_quality(name, folder, yardstick):
    """KL is that of a float32 model, so that it counts the error of quantization alone."""
    source = source_of(name, folder)
    report = tsquant.summary(model := load(source))
    kl = yardstick.kl(model if name == FLOAT else peers.load_float(source))
    cells = [f"{report.bits_per_weight:.2f}", f"{report.nbytes / 1e6:.0f}", f"{kl:.4f}"]
    print(f"{name}: {cells[0]} bits per weight, {cells[1]} MB, KL {cells[2]}", flush=True)
    return cells


def speeds(names, folder):
    """The models share one process, and are timed in turns."""
    rates = {}
    for name in names:
        tsquant.optimize_(model := load(source_of(name, folder)))
        rates |= {(name, case): rates_of(model)[case] for case in (PREFILL, DECODE)}
    for rate in rates.values():
        rate()  # The first call records.
    medians = in_turns(rates)
    return {name: [f"{medians[name, case]:.0f}" for case in (PREFILL, DECODE)] for name in names}


def run(text: Path | None = None, keep: Path | None = None, speed: bool = True, slow: bool = True):
    """Every recipe of the README. A later run takes the quantized models from the folder --keep.

    Size and KL are measured only with --text, which is the test split of WikiText-2. --no-slow
    leaves out the recipes that calibrate.
    """
    names = [name for name, recipe in RECIPES.items() if slow or "calibration" not in recipe]
    titles, rows = ["Recipe"], {name: [name] for name in (FLOAT, *names)}
    with folder_or_temporary(keep) as folder:
        if text:
            titles += ["Bits per weight", "MB", "KL"]
            yardstick = Yardstick(SMALL_MODEL, text)
            for name, row in rows.items():
                row += size_and_quality(name, folder, yardstick)
        if speed:
            titles += [PREFILL, DECODE]
            for name, cells in speeds(list(rows), folder).items():
                rows[name] += cells
    print_table(titles, rows.values())
