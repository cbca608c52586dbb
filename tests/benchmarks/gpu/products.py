"""Times one large layer beside bfloat16 cuBLAS and torch's own int4 kernel."""

from functools import partial

import torch
import torch.nn.functional as F

import tsquant
from tsquant.cli.timing import median_seconds
from tsquant.kernels.triton import take_last_path

from ..harness import at_least, print_table, print_targets
from . import timing

TOKENS = (1, 16, 64, 256, 4096)
# Options, and the targets against bfloat16 by the number of tokens.
CASES = {
    "int4 g128": (
        {"format": "int4", "group_size": 128},
        {1: 2.2, 16: 2.2, 64: 1.4, 256: 0.7, 4096: 0.9},
    ),
    "int4 g32": ({"format": "int4"}, {1: 2.5, 16: 2.5, 64: 1.5, 4096: 0.9}),
    "lut4": ({"format": "lut4"}, {1: 2.2, 16: 2.2}),
    "nf4": ({"format": "nf4"}, {}),
    "int8": ({"format": "int8"}, {1: 1.6}),
    "int8, int8 tokens": ({"format": "int8", "group_size": "row", "activations": "int8"}, {}),
    "fp8, fp8 tokens": ({"format": "fp8", "activations": "fp8"}, {4096: 1.5}),
}
PEER_GROUP = 128


def peer_weight(size, device):
    codes = torch.randint(256, (size, size // 2), dtype=torch.uint8, device=device)
    scales = torch.rand(size // PEER_GROUP, size, 2, dtype=torch.bfloat16, device=device)
    return torch._convert_weight_to_int4pack(codes, 8), scales


def peer_product(input, weight):
    return torch._weight_int4pack_mm(input, weight[0], PEER_GROUP, weight[1])


def times_of(product, weight, inputs):
    weights = timing.copies_of(weight)
    return {len(each): timing.microseconds(partial(product, each), weights) for each in inputs}


def launch_costs(values):
    """Prints the host's overhead for a call whose kernel is too small to matter."""
    small = values[:64, :64].clone()
    weights = {"bfloat16": small, "int4": tsquant.quantize(small, "int4")}
    seconds = median_seconds({n: partial(F.linear, small[:1], w) for n, w in weights.items()})
    print_table(["Eager call", "µs"], [[name, f"{1e6 * s:.1f}"] for name, s in seconds.items()])


@torch.no_grad()
def run(size=8192, device="cuda", dtype=torch.bfloat16, counts=TOKENS, with_peer=True):
    values = torch.randn(size, size, device=device).to(dtype) * size**-0.5
    inputs = [torch.randn(count, size, device=device).to(dtype) for count in counts]
    plain, times, targets = times_of(F.linear, values, inputs), {}, []
    if with_peer:
        times["torch int4 g128"] = times_of(peer_product, peer_weight(size, device), inputs)
    for name, (options, wanted) in CASES.items():
        times[name] = times_of(F.linear, tsquant.quantize(values, **options), inputs)
        assert take_last_path(), f"{name} fell back to the reference kernel"
        targets += [
            at_least(f"{name}, {count} rows", plain[count] / times[name][count], wanted[count])
            for count in counts
            if count in wanted
        ]
    speeds = [
        [name, *(f"{plain[n] / each[n]:.2f}x" for n in counts)] for name, each in times.items()
    ]
    print_table(
        [f"{size}x{size}", *(f"{count} rows" for count in counts)],
        [["bfloat16, µs", *(f"{plain[count]:.1f}" for count in counts)], *speeds],
    )
    print_targets(targets)
    launch_costs(values)
