"""Single layers against `F.linear`, for every format, shape and number of rows."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from bandwidth import fastest_reader
from harness import at_least, in_own_process, print_table, print_targets

import tsquant
from tsquant.cli.timing import ROTATION_BYTES, RotatingLinear, median_seconds
from tsquant.formats import FORMATS, stored_nbytes
from tsquant.kernels import FORCING_VARIABLE, KERNELS
from tsquant.kernels.cpu import take_last_product

LARGE_SHAPES = ((8192, 2048), (2048, 8192))
SHAPES = (*LARGE_SHAPES, (1536, 576))
ROW_COUNTS = (1, 4, 16, 64, 256, 4096)
MANY_ROWS = range(256, 4097)
FLOAT_ACTIVATIONS = ("int4:float", "int8:float")
NOT_INT8 = ("nf4", "fp8", "mxfp8")
# For each x86 kernel, the settings that hold torch to the same instructions, and so without AMX.
PEER_VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
PEER_SETTINGS = {
    "cpu-avx512-bf16": ("avx512", "AVX512_E3", "AVX512_CORE_BF16"),
    "cpu-avx512-vnni": ("avx512", "AVX512_E1", "AVX512_CORE_VNNI"),
    "cpu-avx512": ("avx512", "AVX512", "AVX512_CORE"),
    "cpu-avx-vnni": ("avx2", "AVX2_E1", "AVX2_VNNI"),
    "cpu-avx2": ("avx2", "AVX2", "AVX2"),
}
WITHOUT_VNNI = ("cpu-avx512", "cpu-avx2")


class Cell(NamedTuple):
    name: str
    shape: tuple[int, int]
    rows: int
    speedup: float  # Over the faster float type.
    over_bfloat16: float
    bandwidth_share: float | None


def measure_shape(shape, names, row_counts):
    dtypes, values, read = (
        (torch.bfloat16, torch.float32),
        torch.randn(shape) / 50,
        fastest_reader(),
    )
    floats = {dtype: RotatingLinear(values.to(dtype)) for dtype in dtypes}
    inputs = {(rows, d): torch.randn(rows, shape[1]).to(d) for rows in row_counts for d in dtypes}
    float_seconds = {
        rows: median_seconds({d: partial(floats[d], inputs[rows, d]) for d in dtypes}, rounds=3)
        for rows in row_counts
    }
    fastest = {rows: min(seconds, key=seconds.get) for rows, seconds in float_seconds.items()}

    cells = []
    for name in names:
        format, _, activations = name.partition(":")
        weight = tsquant.quantize(values, format, activations=activations or "auto")
        quantized = {dtype: RotatingLinear(weight.to(dtype)) for dtype in set(fastest.values())}
        for rows, dtype in fastest.items():
            calls = {"float": floats[dtype], "quantized": quantized[dtype]}
            calls = {key: partial(call, inputs[rows, dtype]) for key, call in calls.items()}
            if rows == 1:  # A shared machine's bandwidth changes quickly, so turns are short.
                seconds = median_seconds(calls | {"read": read}, rounds=41, round_seconds=0.02)
            else:
                seconds = median_seconds(calls)
            assert f"cpu-{take_last_product()}".startswith(os.environ[FORCING_VARIABLE] + " ")
            speedup = seconds["float"] / seconds["quantized"]
            lead = float_seconds[rows][dtypes[0]] / float_seconds[rows][dtype]
            rate = stored_nbytes(weight.format, shape) / seconds["quantized"]
            share = rate * seconds["read"] / ROTATION_BYTES if rows == 1 else None
            cells.append(Cell(name, shape, rows, speedup, speedup * lead, share))
    return cells, {rows: (fastest[rows], min(s.values())) for rows, s in float_seconds.items()}


def print_grid(shape, cells, baselines):
    titles = [
        f"{shape[0]}x{shape[1]}",
        *(f"{r} row{'s' * (r > 1)}" for r in baselines),
        "Bandwidth",
    ]
    short = {torch.float32: "fp32", torch.bfloat16: "bf16"}
    lines = [["float, ms", *(f"{1e3 * s:.3g} {short[d]}" for d, s in baselines.values()), ""]]
    for name in dict.fromkeys(cell.name for cell in cells):
        row = [cell for cell in cells if cell.name == name]
        figures = [f"{c.speedup:.2f}" if c.speedup >= 1 else f"**{c.speedup:.2f}**" for c in row]
        lines.append([name, *figures, f"{row[0].bandwidth_share or 0:.0%}"])
    print_table(titles, lines)


def targets(cells, kernel):
    """Yields each target with the worst of the cells that it covers.

    Three things cause misses:
    - Bandwidth: a call costs 15 to 25 µs in Python, dispatch and starting threads, and reading a
      large int4 layer takes 200 to 400. With AVX2, decoding also limits nf4, nvfp4, the 8-bit
      floats and float activations.
    - Integers against bf16: a scale for every 32 inputs costs three float instructions for every
      eight of VNNI. One scale for 256 inputs is 7% faster on a Zen 3, but three quarters of a real
      model's records then need a second digit, against a tenth.
    - Float arithmetic, for many rows: it uses the same instructions as `F.linear`, and must also
      decode the weight.
    """

    def worst(title, field, target, names, shapes=LARGE_SHAPES, rows=range(1, 4097)):
        covered = [c for c in cells if c.name in names and c.shape in shapes and c.rows in rows]
        if covered:
            cell = min(covered, key=lambda cell: getattr(cell, field))
            where = f"worst: {cell.name}, {cell.shape[0]}x{cell.shape[1]}, {cell.rows}"
            style = "{:.0%}" if field == "bandwidth_share" else "{:.2f}x"
            yield at_least(f"{title} ({kernel}; {where})", getattr(cell, field), target, style)

    fitting = [name for name in FORMATS if name not in NOT_INT8]
    integers = [name for name in FORMATS if name.startswith(("int", "lut"))]
    narrow = [name for name, format in FORMATS.items() if format.bits < 4]
    wide = [name for name in FORMATS if name not in narrow]
    share, main = "bandwidth_share", ("int4", "int8")
    everything = [*FORMATS, *FLOAT_ACTIVATIONS]
    yield from worst("Every format, against float", "speedup", 0.95, everything, SHAPES)
    yield from worst("Formats that fit int8, against float", "speedup", 1, fitting, SHAPES)
    yield from worst("Other formats, to 16 rows", "speedup", 1, NOT_INT8, SHAPES, range(17))
    if kernel in WITHOUT_VNNI:
        to_six_bits = [name for name in integers if FORMATS[name].bits <= 6]
        yield from worst("To 6 bits, from 256 rows", "speedup", 1.2, to_six_bits, SHAPES, MANY_ROWS)
    elif kernel in PEER_SETTINGS:
        yield from worst("Integers, from 256 rows", "speedup", 1.6, integers, SHAPES, MANY_ROWS)
    if kernel == "cpu-avx2":
        yield from worst("int4 and int8, at 256 rows", "speedup", 1.5, main, rows=(256,))
    yield from worst("Bandwidth, int4 and int8", share, 0.85, main, rows=(1,))
    yield from worst("Bandwidth, 4 bits and up", share, 0.85, wide, rows=(1,))
    yield from worst("Bandwidth, 2 and 3 bits", share, 0.7, narrow, rows=(1,))
    yield from worst("Bandwidth, float activations", share, 0.7, FLOAT_ACTIVATIONS, rows=(1,))
    yield from worst("int4 and int8, against bf16", "over_bfloat16", 1.5, main, SHAPES[:1], (256,))
    yield from worst("Integers, against bf16", "over_bfloat16", 1.8, integers, rows=MANY_ROWS)


def draw(cells, path):
    from matplotlib import colormaps, pyplot

    figure, axes = pyplot.subplots(1, len(SHAPES), sharey=True, figsize=(12, 4.2), layout="tight")
    for axis, shape in zip(axes, SHAPES, strict=True):
        for index, name in enumerate(dict.fromkeys(cell.name for cell in cells)):
            points = [(c.rows, c.speedup) for c in cells if (c.name, c.shape) == (name, shape)]
            style = "--" if name in NOT_INT8 + FLOAT_ACTIVATIONS else "-"
            axis.loglog(*zip(*points, strict=True), style, c=colormaps["tab20"](index), label=name)
        axis.axhline(1, color="black", linewidth=0.8)
        axis.set(title=f"{shape[0]}x{shape[1]}", xlabel="input rows")
        axis.minorticks_off()
        axis.set_xticks(ROW_COUNTS, ROW_COUNTS)
        axis.set_yticks([1, 2, 4, 8, 16], ["1x", "2x", "4x", "8x", "16x"])
    axes[0].set_ylabel("speed against the faster float type")
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    figure.savefig(path, dpi=80)


def run(formats: str = "", rows: str = "", plot: Path | None = None):
    """Every format on single layers, with each x86 kernel that this processor runs.

    --formats int4,int8:float, --rows 1,256 and TSQUANT_KERNEL select fewer.
    """
    names = formats.split(",") if formats else [*FORMATS, *FLOAT_ACTIVATIONS]
    row_counts = [int(count) for count in rows.split(",")] if rows else ROW_COUNTS
    kernels = [name for name in PEER_SETTINGS if name in KERNELS] or [next(iter(KERNELS))]
    if forced := os.environ.get(FORCING_VARIABLE):
        kernels = ["cpu-" + forced.removeprefix("cpu-")]
    for kernel in kernels:
        print(kernel, end="\n\n")
        held = dict(zip(PEER_VARIABLES, PEER_SETTINGS.get(kernel, ()), strict=False))
        cells = []
        for shape in SHAPES:
            measured, baselines = in_own_process(
                measure_shape, shape, names, row_counts, **held, **{FORCING_VARIABLE: kernel}
            )
            print_grid(shape, measured, baselines)
            cells += measured
        print_targets(targets(cells, kernel))
        if plot and kernel == kernels[0]:
            draw(cells, plot)
