"""Finds the best settings of the native kernel for this processor."""

from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import torch
from harness import print_table

import tsquant
from tsquant.cli.timing import RotatingLinear, median_seconds
from tsquant.kernels import attention_kernel
from tsquant.kernels.cpu import take_last_product
from tsquant.kernels.cpu.tuning import RANGES, TUNING_VARIABLE

SHAPES = ((8192, 2048), (2048, 8192))
LEAST_GAIN = 1.02  # A smaller gain is within the noise of a quiet machine.
ANY_ROWS = RANGES["int16_rows"][-1]


class Trial(NamedTuple):
    """The values to try for a setting, and the products that it matters for."""

    values: tuple[int, ...]
    formats: tuple[str, ...]
    row_counts: tuple[int, ...]


# Each is tried with the best values of those before it.
TRIALS = {
    "prefetch_level": Trial((1, 2), ("int4", "int8"), (1,)),
    "prefetch_kib": Trial((16, 32, 64, 128, 256), ("int4", "int8"), (1,)),
    "decoded_kib": Trial((12, 16, 24, 40, 96), ("int4", "fp8"), (32, 256)),
    "input_kib": Trial((1024, 2048, 4096, 8192, 16384), ("int4", "fp8"), (384,)),
    # These formats use the same arithmetic on both paths. Others gain by being less exact.
    "streamed_integer_rows": Trial((4, 8, 12, 16), ("int4", "int5"), (8, 12, 16)),
    "streamed_float_rows": Trial((2, 4, 8, 12), ("fp8",), (4, 8, 12)),
    "int16_rows": Trial((0, 32, 128, ANY_ROWS), ("int8", "nf4"), (32, 128, 384)),
}


def speeds_of(tuning, name, trial):
    """Returns each value's mean speed over the trial's products, against the current value's."""
    current = getattr(tuning, name)
    speeds = {value: [] for value in sorted({current, *trial.values})}

    def multiply(linear, input, value):
        tuning.update({name: value})
        linear(input)

    for shape, format in product(SHAPES, trial.formats):
        linear = RotatingLinear(tsquant.quantize(torch.randn(shape) / 50, format))
        for rows in trial.row_counts:
            call = partial(multiply, linear, torch.randn(rows, shape[1]))
            seconds = median_seconds({value: partial(call, value) for value in speeds}, rounds=11)
            assert take_last_product()
            for value, each in speeds.items():
                each.append(seconds[current] / seconds[value])
    tuning.update({name: current})
    return {value: geometric_mean(each) for value, each in speeds.items()}


def run():
    """Tries the native kernel's settings, and prints those that beat the present ones."""
    tuning, lines = attention_kernel().tuning, []
    before = tuning.to_dict()
    for name, trial in TRIALS.items():
        speeds = speeds_of(tuning, name, trial)
        best = max(speeds, key=speeds.get)
        if speeds[best] >= LEAST_GAIN:
            tuning.update({name: best})
        tried = ", ".join(f"{value}: {speed:.2f}" for value, speed in speeds.items())
        lines.append([name, before[name], getattr(tuning, name), tried])
    print_table(["Setting", "Present", "Best", "Speed of each value"], lines)
    best = tuning.to_dict()
    tuning.update(before)
    settings = ",".join(f"{name}={value}" for name, value in best.items())
    print("The present settings are best." if best == before else f"{TUNING_VARIABLE}={settings}\n")
