"""What column scales, permutations and compact scales add to a large layer's time."""

from dataclasses import replace
from functools import partial

import torch
from harness import at_most, print_table, print_targets
from layers import LARGE_SHAPES

from tsquant import QuantizedTensor
from tsquant.algorithms import quantize_rtn
from tsquant.cli.timing import RotatingLinear, median_seconds
from tsquant.formats import FORMATS, StoredWeight
from tsquant.formats.table import LUT3
from tsquant.kernels.cpu import take_last_product

BASES = (LUT3, FORMATS["lut4"], FORMATS["int5"])
COMPACT = {"scale_type": "int8", "outer_scale": "row"}
EXTRAS = {
    "Column scales": {"column_scale": True},
    "Permutation": {"permutation": True},
    "Compact scales": COMPACT,
    "All three": COMPACT | {"column_scale": True, "permutation": True},
}


def rotating(values, format):
    components, format, *_ = quantize_rtn(values, format)
    if format.permutation:
        components["permutation"][0] = torch.randperm(values.shape[1])
    weight = QuantizedTensor._from_stored(
        StoredWeight(components, format, values.shape), values.dtype
    )
    return RotatingLinear(weight)


def ratios(shape, base):
    values, input = torch.randn(shape) / 50, torch.randn(1, shape[1])
    layers = {n: rotating(values, replace(base, **e)) for n, e in ({"": {}} | EXTRAS).items()}
    seconds = median_seconds({n: partial(layer, input) for n, layer in layers.items()}, rounds=41)
    assert take_last_product()
    return [seconds[name] / seconds[""] for name in EXTRAS]


def run():
    """Time at one row, against the plain layout."""
    rows = {f"{s[0]}x{s[1]} {base.name}": ratios(s, base) for s in LARGE_SHAPES for base in BASES}
    print_table(["Layer", *EXTRAS], [[n, *(f"{r:.2f}" for r in row)] for n, row in rows.items()])
    print_targets([at_most("The worst", max(map(max, rows.values())), 1.1)])
