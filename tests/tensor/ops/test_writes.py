"""A write reaches the weight, or raises. It never lands in a temporary copy."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, assert_same_weight
from samples import random_weight
from torch import nn

import tsquant

WRITES = {
    "add_": lambda w, v: w.add_(v),
    "data+=": lambda w, v: w.data.__iadd__(v),
    "data=": lambda w, v: setattr(w, "data", v),
    "copy_": lambda w, v: w.copy_(v),
    "mul_": lambda w, v: w.mul_(-2),
    "transposed": lambda w, v: w.T.add_(v.T),
    "out": lambda w, v: torch.add(v, v, out=w),
    "foreach": lambda w, v: torch._foreach_add_([w], [v]),
    "index_put": lambda w, v: w.__setitem__(torch.tensor([1, 2]), 5 * v[:2]),
    "whole-slice": lambda w, v: w.__setitem__(slice(None), v),
    "init": lambda w, v: nn.init.constant_(w, 0.5),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("inference", [False, True])
def test_writes_requantize(kernel, name, inference):
    weight = nn.Parameter(random_weight(40, 70, variant="int8"), requires_grad=False)
    values, input, expected = torch.randn(40, 70), torch.randn(2, 70), weight.dequantize()
    F.linear(input, weight)  # Binds the kernel, which must not go stale.
    WRITES[name](expected, values)
    with torch.inference_mode(inference), pytest.warns(tsquant.TsQuantWarning, match="again"):
        WRITES[name](weight, values)
    assert weight.kernel == kernel
    assert_near(F.linear(input, weight), F.linear(input, expected))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[0].zero_(),
        lambda w: w[16:32].zero_(),
        lambda w: w[:, :3].add_(1),
        lambda w: w.view(-1).fill_(1),
        lambda w: w.view(-1)[3:].fill_(1),
        lambda w: w.__setitem__((0, 0), 1.0),
        lambda w: w.chunk(2)[0].copy_(torch.ones(20, 70)),
        lambda w: w.t_(),
        lambda w: w.resize_(2, 2),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.filterwarnings("ignore::tsquant.TsQuantWarning")
def test_a_write_that_would_be_lost_raises(write, inference):
    weight = random_weight(40, 70)
    before = weight.clone()
    with torch.inference_mode(inference), pytest.raises(RuntimeError, match="quantized weight"):
        write(weight)
    assert_same_weight(weight, before)


@pytest.mark.filterwarnings("ignore::tsquant.TsQuantWarning")
def test_a_write_to_one_expert_reaches_the_stack():
    experts = random_weight(3, 40, 70)
    experts[1].zero_()
    assert experts.dequantize().flatten(1).any(1).tolist() == [True, False, True]


@pytest.mark.filterwarnings("ignore::tsquant.TsQuantWarning")
def test_writing_nan_raises_and_changes_nothing():
    weight = random_weight(40, 70)
    before = weight.clone()
    with pytest.raises(ValueError, match="NaN"):
        weight.mul_(torch.nan)
    assert_same_weight(weight, before)


def test_copying_between_equal_formats_is_exact(kernel, monkeypatch):
    source = random_weight(40, 70)
    monkeypatch.delenv("TSQUANT_KERNEL")
    assert_same_weight(random_weight(40, 70).copy_(source), source)


def test_assigning_a_weight_to_its_own_data():
    weight = random_weight(40, 70)
    before = weight.clone()
    weight.data = weight
    assert_same_weight(weight, before)


@pytest.mark.filterwarnings("ignore::tsquant.TsQuantWarning")
def test_a_write_copes_with_a_tiny_row_but_not_with_a_tiny_weight():
    weight, values = random_weight(40, 70, variant="int8"), torch.randn(40, 70)
    values[3] *= 1e-7
    for source in (values, tsquant.quantize(values)):
        assert_near(weight.zero_().copy_(source).dequantize(), values)
    with pytest.raises(RuntimeError, match="out of range"):
        weight.copy_(values * 1e-9)


@pytest.mark.parametrize("nested", [False, True])
def test_dequantizing_restores_nested_tensors(nested):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)
    tsquant.quantize_(encoder)
    assert not encoder.use_nested_tensor
    tsquant.dequantize_(encoder)
    assert encoder.use_nested_tensor is nested


def test_an_encoder_from_a_pickle_that_predates_nested_tensors():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    encoder, input = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 32)
    del encoder.use_nested_tensor
    tsquant.quantize_(encoder)
    expected = encoder(input)
    tsquant.dequantize_(encoder)
    assert_near(encoder(input), expected)
