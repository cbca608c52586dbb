from dataclasses import replace

import pytest
import torch
from checks import assert_near, relative_error
from samples import correlated_inputs

from tsquant import QuantizedTensor
from tsquant.algorithms import Hessian, quantize_gptq
from tsquant.formats import decode
from tsquant.formats.table import K_QUANTS
from tsquant.formats.validation import check_weight


def rounded(values, format):
    weight = QuantizedTensor._from_float(values, format)
    assert weight.format == format
    check_weight(weight._stored())
    return weight.dequantize()


@pytest.mark.parametrize("name", K_QUANTS)
def test_nesting_loses_little_against_float_scales(name):
    values, format = torch.randn(64, 512) * torch.randn(64, 1).exp(), K_QUANTS[name]
    plain = relative_error(rounded(values, format.with_plain_scales("float16")), values)
    assert_near(rounded(values, format), values, 1.06 * plain)


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q5_K"])
def test_groups_on_either_side_of_zero_share_a_super_group(name):
    values = (torch.rand(8, 8, 32) + torch.tensor([1.0, -2.0] * 4)[:, None]).flatten(1)
    assert_near(rounded(values, K_QUANTS[name]), values, 0.5 * 2.0 ** -K_QUANTS[name].bits)


@pytest.mark.parametrize("name", ["Q3_K", "Q4_K"])
def test_gptq_keeps_the_format_and_lowers_the_output_error(name):
    values, format, hessian = torch.randn(32, 256), K_QUANTS[name], Hessian(256)
    hessian.add(correlated_inputs(2048, 256))
    stored, fallbacks = quantize_gptq(values, format, {0: hessian})
    check_weight(stored)
    assert (stored.format, fallbacks) == (format, {})
    inputs = correlated_inputs(256, 256, seed=1)
    nearest = relative_error(inputs @ rounded(values, format).T, inputs @ values.T)
    assert_near(inputs @ decode(stored.components, format, 256).T, inputs @ values.T, 0.6 * nearest)


def test_an_integer_beyond_scale_bits_is_refused():
    stored = QuantizedTensor._from_float(torch.randn(4, 256), K_QUANTS["Q4_K"])._stored()
    stored.components["scale"][0, 0] = 64
    with pytest.raises(ValueError, match="scale"):
        check_weight(stored)


@pytest.mark.parametrize(
    "change",
    [{"super_group": 96}, {"scale_bits": 5}, {"zero_point": "int"}, {"outer_scale": "row"}],
)
def test_formats_that_cannot_nest_are_refused(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))}=.* is not valid"):
        replace(K_QUANTS["Q4_K"], **change)


def test_a_slice_that_splits_super_groups_is_still_named_as_nested():
    weight = QuantizedTensor._from_float(torch.randn(16, 512), K_QUANTS["Q6_K"])
    assert str(weight.format) == "int6 g16 nested"
    assert str(weight[:, 128:].format) == "int6 g16 nested in 128"
