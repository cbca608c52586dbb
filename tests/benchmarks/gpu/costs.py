"""Counts instructions and host time without a GPU. These are a proxy for speed, and no more."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import tsquant
from tsquant.cli.timing import median_seconds
from tsquant.formats import named_format
from tsquant.kernels import triton as triton_kernel
from tsquant.kernels.triton import dispatch, paths, plans, self_check
from tsquant.kernels.triton.support import Gpu

from ..harness import at_most, print_table, print_targets

sys.path.append(str(Path(__file__).parents[2] / "support"))
from absent_gpu import absent_gpu, empty_weight

SIZE, H100 = 8192, Gpu(90, 132)
# The most instructions for each weight. Each is judged at every number of rows in TOKENS.
DECODERS = {"int4": 3, "lut4": 4.5, "nf4": 4.5}
TOKENS = (1, 16, 64)
ROW_SCALED = {
    "int8": named_format("int8", group_size="row", activations="int8"),
    "fp8": named_format("fp8", activations="fp8"),
}


def main_loop(format, tokens):
    """Returns the instructions in a product's loop for sm_90, and the weights that a thread has."""
    weight = empty_weight(format, SIZE, SIZE)
    input = torch.empty(tokens, SIZE, dtype=torch.bfloat16, device="meta")
    path = paths.product_path(*weight[1:], input.dtype, tokens, 0, H100)
    with absent_gpu(H100.capability) as gpu:
        plans.linear(path, weight, input, None, None)
    (loop,) = (each.main_loop() for each in gpu.launches if each.name == "matmul")
    tile = path.tile
    return Counter(each.partition(".")[0] for each in loop), tile.rows * tile.width / (
        32 * tile.warps
    )


def host_seconds():
    """Returns the times of a tiny float product on the CPU, and of one that launches nothing."""
    values, input = torch.randn(32, 32), torch.randn(1, 32)
    kernel = triton_kernel.TritonKernel()
    with (
        absent_gpu(H100.capability, records=False),
        mock.patch.dict(tsquant.kernels.KERNELS, triton=kernel),
        mock.patch.object(dispatch, "gpu_of", return_value=H100),
        mock.patch.object(self_check, "is_sound", return_value=True),
        torch.no_grad(),
    ):
        stored = tsquant.quantize(values, "int4")._stored()
        weight = tsquant.QuantizedTensor._from_stored(stored, torch.bfloat16, kernel)
        ours = partial(F.linear, input.bfloat16(), weight)
        return median_seconds({"float": partial(F.linear, input, values), "int4": ours}).values()


def run():
    rows, targets = [], []
    for name, most in DECODERS.items():
        for tokens in TOKENS:
            loop, weights = main_loop(named_format(name), tokens)
            count = loop.total() / weights
            rows.append([name, tokens, f"{count:.2f}", loop["BAR"], loop["STS"], loop["LDG"]])
            targets.append(at_most(f"{name}, {tokens} rows: instructions", count, most, "{:.2f}"))
    for name, format in ROW_SCALED.items():
        loop, weights = main_loop(format, 32)
        count = loop.total() / weights
        rows.append([f"{name}, both", 32, f"{count:.2f}", loop["BAR"], loop["STS"], loop["LDG"]])
        scalings = loop["FMUL"] + loop["FFMA"]
        targets.append(at_most(f"{name}: scalings in the loop", scalings, 0, "{}"))
    titles = ["Format", "Rows", "Instructions per weight", "Barriers", "Shared stores"]
    print_table([*titles, "Unpipelined loads"], rows)
    plain, ours = host_seconds()
    print_table(
        ["Host time", "µs"], [["float", f"{1e6 * plain:.1f}"], ["int4", f"{1e6 * ours:.1f}"]]
    )
    print_targets([*targets, at_most("Host time", ours / plain, 3)])
