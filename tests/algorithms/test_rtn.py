from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from checks import assert_near, assert_same_weight, relative_error
from devices import DTYPES
from samples import LAYOUTS, VARIANTS, compact, uneven_values

import tsquant
from tsquant.algorithms import rtn, statistics
from tsquant.algorithms.rewriting import has_reusable_scales
from tsquant.algorithms.scale_search import search_scales
from tsquant.formats import FORMATS
from tsquant.formats.codec import encode_codes
from tsquant.formats.table import LUT3
from tsquant.kernels import cpu
from tsquant.kernels.cpu import ops

# Relative error on Gaussian weights, a little above what the search reaches.
ERRORS = {
    "int2": 0.34,
    "int3": 0.165,
    "int4": 0.082,
    "int5": 0.041,
    "int6": 0.0202,
    "int7": 0.0101,
    "int8": 0.0051,
    "lut4": 0.078,
    "nf4": 0.081,
    "fp8": 0.027,
    "mxfp4": 0.115,
    "mxfp8": 0.027,
    "nvfp4": 0.084,
}


@pytest.mark.parametrize("name", FORMATS)
def test_error_on_gaussian_weights(name):
    values = torch.randn(256, 512)
    assert_near(tsquant.quantize(values, name).dequantize(), values, ERRORS[name])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_searched_scales_beat_the_maximum(bits):
    groups = torch.randn(256, 16, 32)
    step = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    by_maximum = relative_error((groups / step).round() * step, groups)
    values = groups.flatten(1)
    assert_near(tsquant.quantize(values, f"int{bits}").dequantize(), values, 0.96 * by_maximum)


@pytest.mark.parametrize("name", ["int2", "int4", "int8", "lut4", "nf4"])
@pytest.mark.parametrize("native", [kernel.name for kernel in cpu.KERNELS])
def test_native_and_torch_searches_agree(native, monkeypatch, name):
    values, search = torch.randn(70, 200), mock.Mock(wraps=ops.search)
    monkeypatch.setattr(ops, "search", search)
    monkeypatch.setenv("TSQUANT_KERNEL", native)
    error = relative_error(tsquant.quantize(values, name).dequantize(), values)
    search.assert_called()
    search.reset_mock()
    monkeypatch.setenv("TSQUANT_KERNEL", "reference")
    expected = relative_error(tsquant.quantize(values, name).dequantize(), values)
    search.assert_not_called()
    assert error == pytest.approx(expected, rel=2e-3)


def awkward_matrices():
    """Yields ragged matrices of each dtype and of extreme magnitudes, which have zeros too."""
    for rows, columns in [(1, 1), (3, 17), (37, 203), (16, 256)]:
        values = torch.randn(rows, columns)
        values[1:2], values[2::3, 32:64], values[:, 5:6] = 0, 0, 0
        yield from (values.half(), values.bfloat16().T, values * 1e-36, values * 1e37)


@pytest.mark.parametrize("group_size", [16, 48, "row"])
@pytest.mark.parametrize("native", cpu.KERNELS, ids=lambda kernel: kernel.name)
def test_native_and_torch_statistics_agree(native, monkeypatch, group_size):
    format = replace(FORMATS["int4"], group_size=group_size)
    for values in [*awkward_matrices(), torch.zeros(2, 40)]:
        monkeypatch.setenv("TSQUANT_KERNEL", native.name)
        measured = statistics.measure(values, format)
        monkeypatch.setenv("TSQUANT_KERNEL", "reference")
        expected = statistics.measure(values, format)
        assert measured[:2] == expected[:2]
        torch.testing.assert_close(measured[2:5], expected[2:5], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", [*(f"int{bits}" for bits in range(2, 9)), "lut3", "nf4", "mxfp4"])
@pytest.mark.parametrize("native", cpu.KERNELS, ids=lambda kernel: kernel.name)
def test_native_and_torch_codes_are_equal(native, name):
    ties = torch.arange(-300.0, 300).expand(3, -1) / 4
    for values, group_size in product([ties, *awkward_matrices()], [16, 48, "row"]):
        format = replace(FORMATS.get(name, LUT3), group_size=group_size, scale_type="float32")
        shape = len(values), format.group_count(values.shape[1])
        unit = 1 if values is ties else values.abs().max().float() / format.largest_magnitude
        scales = torch.randint(-2, 3, shape) / 2 * unit
        expected = encode_codes(values.float(), {"scale": scales}, format)
        assert native.encode(values, format, scales).equal(expected)


@pytest.mark.parametrize("name", ["int3", "lut4"])
@pytest.mark.parametrize("native", cpu.KERNELS, ids=lambda kernel: kernel.name)
def test_native_and_torch_searches_give_most_groups_the_same_scale(native, monkeypatch, name):
    format = replace(FORMATS[name], group_size=48)
    values, importance = torch.randn(37, 203).half(), torch.rand(203) + 0.5
    values[1], values[2, 48:96] = 0, 0
    scales = []
    for kernel, block in [(native.name, values), ("reference", values.float())]:
        monkeypatch.setenv("TSQUANT_KERNEL", kernel)
        scales.append(search_scales(block, format, importance, torch.ones(1, 1)).scale)
    # A target may put the peak halfway between two codes, where rounding errors tip the choice.
    assert torch.isclose(*scales, rtol=1e-4).float().mean() > 0.85


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    values = torch.randn(70, 200).bfloat16()
    expected = tsquant.quantize(values, "int4")
    monkeypatch.setattr(rtn, "NATIVE_BLOCK_ELEMENTS", 1)
    assert_same_weight(tsquant.quantize(values, "int4"), expected)
    whole = statistics.measure(values, expected.format)
    monkeypatch.setattr(statistics, "NATIVE_BLOCK_ELEMENTS", 1)
    torch.testing.assert_close(statistics.measure(values, expected.format), whole)


@pytest.mark.parametrize("size", [0.4, 3])
def test_quiet_and_loud_columns_are_rounded_with_more_care(monkeypatch, size):
    values = torch.randn(1024, 256)
    values[:, ::32] *= size

    def error():
        return relative_error(
            tsquant.quantize(values, "int4").dequantize()[:, ::32], values[:, ::32]
        )

    weighted = error()
    monkeypatch.setattr(statistics, "_MAX_IMPORTANCE", 1)
    assert weighted < 0.9 * error()


def rounded(values, format):
    return tsquant.QuantizedTensor._from_float(values, format).dequantize()


def test_columns_that_are_alike_in_all_rows_are_rounded_with_more_care(monkeypatch):
    values = torch.randn(1024, 256)
    values[:, ::32] = 1 + values[:, ::32] / 10

    def error():
        return relative_error(rounded(values, FORMATS["int6"])[:, ::32], values[:, ::32])

    weighted = error()
    monkeypatch.setattr(statistics, "_MAX_SAMENESS", 1)
    assert weighted < 0.5 * error()


def test_uneven_levels_beat_integers_at_three_bits():
    values = torch.randn(256, 512)
    assert_near(
        rounded(values, LUT3),
        values,
        0.94 * relative_error(rounded(values, FORMATS["int3"]), values),
    )


@pytest.mark.parametrize("name", ["int2", "lut4", "int6"])
def test_compact_scales_lose_next_to_nothing(name):
    values = torch.randn(64, 512) * torch.randn(64, 1).mul(3).exp()
    plain = relative_error(rounded(values, FORMATS[name]), values)
    assert_near(rounded(values, compact(FORMATS[name])), values, 1.05 * plain)


def test_column_scales_spare_quiet_columns():
    values = torch.randn(1024, 256)
    values[:, ::8] /= 5
    errors = [
        relative_error(
            rounded(values, compact(FORMATS["lut4"], column_scale=each))[:, ::8], values[:, ::8]
        )
        for each in (True, False)
    ]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_layouts_take_any_magnitude(layout, magnitude):
    values = uneven_values(40, 300) * magnitude
    values[0], values[:, 5] = 0, 0
    result = rounded(values, LAYOUTS[layout])
    assert not result[0].any()
    assert_near(result, values, 2 * 2.0 ** -min(LAYOUTS[layout].bits, 6))


@pytest.mark.filterwarnings("ignore:.*rounds a quantized weight again")
@pytest.mark.parametrize("layout", [n for n in LAYOUTS if has_reusable_scales(LAYOUTS[n])])
def test_a_write_leaves_the_other_rows_of_a_budgets_weight_alone(layout):
    weight = tsquant.QuantizedTensor._from_float(uneven_values(40, 300), LAYOUTS[layout])
    before, values = weight.dequantize(), weight.dequantize()
    values[0] *= 3 * torch.rand(300)
    weight.copy_(values)
    assert_near(weight.dequantize()[1:], before[1:], 1e-6)
    assert_near(weight.dequantize()[0], values[0], 3 * 2.0 ** -min(weight.format.bits, 6))
    weight.data = torch.cat([values, before[:3]])  # As resize_token_embeddings does.
    assert_near(weight.dequantize()[1:40], before[1:], 1e-6)
    if weight.format.outer_scale:
        assert_near(weight.mul_(-2).dequantize()[1:40], -2 * before[1:], 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_can_be_written_to(layout):
    weight = tsquant.QuantizedTensor._from_float(uneven_values(40, 300), LAYOUTS[layout])
    values = uneven_values(40, 300)
    with pytest.warns(tsquant.TsQuantWarning, match="rounds a quantized weight again"):
        weight.copy_(values)
    fresh = rounded(values, LAYOUTS[layout])
    assert (weight.dequantize() - values).norm() <= 1.01 * (fresh - values).norm()


@pytest.mark.parametrize(("zero_point", "gain"), [("int", 0.65), ("float", 0.4)])
def test_zero_points_help_shifted_weights(zero_point, gain):
    values = torch.randn(64, 256) + 4
    symmetric = relative_error(tsquant.quantize(values, "int4").dequantize(), values)
    shifted = tsquant.quantize(values, "int4", zero_point=zero_point)
    assert_near(shifted.dequantize(), values, gain * symmetric)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_values_of_a_dtype_stay_finite(variant, dtype):
    values = ((2 * torch.rand(16, 64) - 1).double() * torch.finfo(dtype).max).to(dtype)
    values[:, 0] = torch.finfo(dtype).max
    assert_near(tsquant.quantize(values, **VARIANTS[variant]).dequantize(), values, 0.45)


def test_strides_and_stacking_change_nothing():
    experts = torch.randn(3, 70, 40).mT
    stacked = tsquant.quantize(experts, "nvfp4")
    for index, expert in enumerate(experts):
        assert_same_weight(stacked[index], tsquant.quantize(expert.contiguous(), "nvfp4"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.tensor([[1.0, torch.nan]]), "NaN or infinite"),
        (torch.tensor([[1.0, -torch.inf]]), "NaN or infinite"),
        (torch.ones(4), "2 or 3 axes"),
        (torch.ones(0, 4), "2 or 3 axes"),
        (torch.ones(4, 4, dtype=torch.int32), "floating-point"),
        (torch.ones(4, 4, device="meta"), "meta device"),
    ],
)
def test_what_is_not_a_weight_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        tsquant.quantize(values)
