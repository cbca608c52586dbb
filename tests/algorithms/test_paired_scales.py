from dataclasses import replace

import pytest
import torch
from checks import relative_error
from samples import compact

import tsquant
from tsquant import QuantizedTensor
from tsquant.formats import FORMATS, Format
from tsquant.formats.codec import decode_pairs, rotate
from tsquant.formats.table import paired
from tsquant.formats.validation import check_weight


def error(values, format):
    weight = QuantizedTensor._from_float(values, format)
    check_weight(weight._stored())
    return relative_error(weight.dequantize().double(), values.double())


def test_a_byte_means_what_the_docs_say():
    pairs = torch.tensor([[0x00, 0x8F, 0xF3]], dtype=torch.uint8).view(torch.int8)
    scale, zero = decode_pairs(pairs, torch.tensor([[0.5]]).bfloat16(), paired(4))
    assert scale.tolist() == [[2, 9.5, 3.5]]
    assert (zero / scale).tolist() == [[-9.84375, -7.34375, -5.15625]]


def test_the_rotation_is_sylvesters_hadamard_matrix():
    expected = [[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
    blocks = (torch.tensor(expected), torch.tensor(expected), torch.eye(5))
    assert rotate(torch.eye(37)).equal(torch.block_diag(*blocks))


@pytest.mark.parametrize("bits", range(2, 8))
def test_a_pair_beats_a_scale_of_the_same_size(bits):
    values = torch.randn(128, 512) * torch.randn(128, 1).exp()
    assert error(values, paired(bits)) < 0.94 * error(values, compact(FORMATS[f"int{bits}"]))


def test_a_rotation_helps_with_outliers():
    values = torch.randn(128, 512) * (torch.randn(128, 512) * 0.7).exp()
    assert error(values, replace(paired(4), rotation=True)) < 0.8 * error(values, paired(4))


@pytest.mark.parametrize("size", [1e-35, 1e-20, 1e20, 1e36])
@pytest.mark.parametrize("offset", [0, 0.5])
def test_any_magnitude_and_rows_of_zeros(size, offset):
    values = (torch.rand(40, 100) - offset) * size
    values[3] = 0
    format = replace(paired(6), rotation=True)
    assert error(values, format) < 0.06
    assert not QuantizedTensor._from_float(values, format).dequantize()[3].any()


def test_a_budget_avoids_pairs_near_the_limit_of_float32():
    layer = torch.nn.Linear(128, 64)
    layer.weight.data = values = torch.rand(64, 128) * 3e38
    tsquant.quantize_(layer, bits=7)
    assert relative_error(layer.weight.dequantize().double(), values.double()) < 0.05


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero_point": None}, "scale_bits=4"),
        ({"outer_scale": "tensor"}, "scale_bits=4"),
        ({"scale_bits": 6}, "scale_bits=6"),
        ({"rotation": True, "permutation": True}, "rotation=True"),
        ({"rotation": 16}, "rotation=16"),
    ],
)
def test_a_file_cannot_describe_other_combinations(changes, message):
    with pytest.raises(ValueError, match=message):
        Format.from_dict(paired(4).to_dict() | changes)
