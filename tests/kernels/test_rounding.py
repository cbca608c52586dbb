"""Under `activations="auto"`, rounding adds less than 1% of error, whichever channels are large."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near
from devices import DEVICE
from replays import replayed
from samples import LAYOUTS, VARIANTS

import tsquant
from tsquant import QuantizedTensor
from tsquant.algorithms import quantize_rtn
from tsquant.formats import FORMATS, Format, StoredWeight
from tsquant.kernels.cpu import take_last_product

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU kernel rounds")

# Which channels are large, given their indices.
PATTERNS = {
    "one": lambda i: i == 5,
    "nine apart": lambda i: (i % 32 == 0) & (i < 9 * 32),
    "nine adjacent": lambda i: i < 9,
    "one per group": lambda i: i % 32 == 7,
    "four per group": lambda i: i % 8 == 1,
    "every other": lambda i: i % 2 == 0,
    "first half": lambda i: i < len(i) // 2,
    "all but one per group": lambda i: i % 32 != 3,
    "all but one": lambda i: i != 3,
}


def row_errors(output, input, values):
    expected = input.double() @ values.double().T
    return (output - expected).norm(dim=1) / expected.norm(dim=1)


def sizes_of(pattern, width, factor):
    return torch.where(PATTERNS[pattern](torch.arange(width)), float(factor), 1.0)


def assert_promise(weight, sizes, case):
    """Checks a streamed and a tiled product, in which every third row has no large channel."""
    values, paths = weight.dequantize(), []
    for rows in (2, 10):
        input = torch.randn(rows, len(sizes))
        input[torch.arange(rows) % 3 != 1] *= sizes
        assert row_errors(F.linear(input, weight), input, values).max() < 0.01, (case, rows)
        paths.append(take_last_product())
    return paths


@pytest.mark.parametrize("width", [16, 32, 64, 333, 768, 8192])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_any_number_of_large_channels(backend, width, format):
    tiled = "int16" if backend in ("avx512", "avx2") and format == "int8" else "int8"
    patterns = PATTERNS if width < 8192 else ["nine apart", "all but one per group"]
    for pattern in patterns:
        for factor in (3, 10, 30, 10_000) if width < 8192 else (10_000,):
            sizes = sizes_of(pattern, width, factor)
            weight = tsquant.quantize(torch.randn(128, width) / sizes, format)
            paths = assert_promise(weight, sizes, (pattern, factor))
            assert paths == [f"{backend} int8 streamed", f"{backend} {tiled} tiled"]


@pytest.mark.parametrize("layout", ["int4-paired-rotated", "int6-paired-rotated"])
@pytest.mark.parametrize("column", [0.1, 0.001, 0])
def test_a_rotation_spreads_a_large_channel_over_columns_that_cancel(backend, layout, column):
    sizes = sizes_of("one", 248, 10_000)
    values = torch.randn(128, 248) * torch.where(sizes > 1, column, 1)
    for factor in (0.1, 1):
        weight = QuantizedTensor._from_float(values, LAYOUTS[layout])
        assert_promise(weight, (sizes * factor).clamp(min=1), factor)


@pytest.mark.parametrize("name", [*VARIANTS, *(f"layout {name}" for name in LAYOUTS)])
def test_every_format(backend, name):
    for pattern, factor, rows in [
        ("four per group", 10, 48),
        ("nine apart", 100, 128),
        ("all but one per group", 10_000, 128),
    ]:
        sizes = sizes_of(pattern, 300, factor)
        values = torch.randn(rows, 300) / sizes
        if name in VARIANTS:
            weight = tsquant.quantize(values, **VARIANTS[name])
        elif (layout := LAYOUTS[name.removeprefix("layout ")]).rotation:
            weight = QuantizedTensor._from_float(values, layout)
        else:
            fields = layout.to_dict() | {"permutation": True}
            order = torch.randperm(300)
            components, format, *_ = quantize_rtn(values[:, order], Format.from_dict(fields))
            components["permutation"] = order[None].int()
            weight = QuantizedTensor._from_stored(
                StoredWeight(components, format, (rows, 300)), values.dtype
            )
        # Where zero has no code, a group's small weights all get one value, which is not small.
        # Their products may then cancel in a single row, so the promise holds only over many. So it
        # does for a rotated weight with few outputs, where one row in a thousand exceeds it.
        format = weight.format
        lacks_zero = format.zero_point == "float" or (format.levels and 0 not in format.levels)
        if (lacks_zero and factor == 10_000) or (format.rotation and rows < 128):
            input, paths = torch.randn(64, 300) * sizes, []
            for batches in (input.split(2), [input]):
                output = torch.cat([F.linear(batch, weight) for batch in batches])
                assert_near(output, input @ weight.dequantize().T, 0.01)
                paths.append(take_last_product())
        else:
            paths = assert_promise(weight, sizes, pattern)
        assert all(path.startswith(backend) for path in paths)


FP4 = [sign * level / 192 for sign in (1, -1) for level in (0, 1, 128, 192, 64, 96, 32, 48)]


@pytest.mark.parametrize(
    ("levels", "math"), [(FP4, "int8"), ([*FP4[:8], -0.007, *FP4[9:]], "float")], ids=["fp4", "odd"]
)
def test_large_channels_that_meet_the_smallest_levels(backend, levels, math):
    sizes = sizes_of("four per group", 256, 200)
    format = replace(FORMATS["nf4"], levels=tuple(levels))
    weight = QuantizedTensor._from_float(torch.randn(128, 256) / sizes, format)
    streamed, _ = assert_promise(weight, sizes, levels)
    assert math in streamed


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("weights", [0, 1])
def test_large_channels_that_meet_zero_or_ordinary_weights(backend, pattern, weights):
    sizes = sizes_of(pattern, 256, 10_000)
    weight = tsquant.quantize(torch.randn(128, 256) * torch.where(sizes > 1, weights, 1), "int4")
    assert_promise(weight, sizes, pattern)


@pytest.mark.parametrize("rows", [1, 16])
def test_ordinary_inputs_take_one_digit(backend, rows):
    weight, input = tsquant.quantize(torch.randn(128, 768), "int4"), torch.randn(rows, 768)
    chunks = input.view(rows, -1, 32)
    steps = chunks.abs().amax(-1, keepdim=True) / 127
    rounded = ((chunks / steps).round() * steps).flatten(1)
    assert row_errors(F.linear(input, weight), rounded, weight.dequantize()).max() < 1e-5


@pytest.mark.parametrize("rows", [3, 14])
def test_further_digits_leave_other_rows_alone(backend, rows):
    sizes = sizes_of("four per group", 256, 10_000)
    weight, input = tsquant.quantize(torch.randn(128, 256) / sizes, "int4"), torch.randn(rows, 256)
    input[0] *= sizes.sqrt()
    before = F.linear(input, weight)
    input[1] *= sizes
    assert F.linear(input, weight)[::2].equal(before[::2])


@pytest.mark.parametrize("rows", [48, 128])
def test_each_expert_has_its_own_energies(backend, rows):
    sizes = torch.stack([sizes_of(each, 64, 1000) for each in ("one", "all but one")])
    experts = tsquant.quantize(torch.randn(2, rows, 64) / sizes[:, None], "int4")
    input = torch.randn(2, 3, 64) * sizes[:, None]
    output = torch._grouped_mm(input.flatten(0, 1), experts.mT, torch.tensor([3, 6]).int())
    assert take_last_product() == f"{backend} int8 streamed"
    for each in zip(output.split(3), input, experts.dequantize(), strict=True):
        assert row_errors(*each).max() < 0.01


def test_energies_follow_slices_and_writes(backend):
    sizes = sizes_of("every other", 64, 1000)
    weight = tsquant.quantize(
        torch.randn(256, 64) / torch.stack([sizes**0, sizes]).repeat_interleave(128, 0), "int4"
    )
    assert_promise(weight[128:], sizes, "slice")
    assert_promise(weight[128:176], sizes, "short slice")
    weight.copy_(tsquant.quantize(torch.randn(256, 64) / sizes, "int4"))
    assert_promise(weight, sizes, "write")


@pytest.mark.parametrize("rows", [1, 30])
def test_joined_products_equal_separate_ones(backend, rows):
    sizes = sizes_of("four per group", 64, 100)
    weights = [tsquant.quantize(torch.randn(128, 64) / each, "int4") for each in (1, sizes)]

    class Both(torch.nn.Module):
        def forward(self, input):
            return [F.linear(input, weight) for weight in weights]

    input = torch.randn(rows, 64) * sizes
    tsquant.optimize_(both := Both().eval())
    with replayed():
        torch.testing.assert_close(both(input), both.forward(input), rtol=0, atol=0)


@pytest.mark.parametrize("odd_rows", ["pruned", "large"])
def test_energies_count_every_row(backend, odd_rows):
    sizes = sizes_of("one per group", 64, 1000)
    values = torch.randn(4096, 64) / sizes
    if odd_rows == "pruned":
        values.view(16, 256, 64)[:, :16] = 0
    else:
        values[:16] = torch.randn(16, 64) * 0.1
    assert_promise(tsquant.quantize(values, "int8"), sizes, odd_rows)
