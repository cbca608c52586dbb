"""Sums of byte products never overflow, although x86 without VNNI keeps them in 16 bits."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE

from tsquant import QuantizedTensor
from tsquant.formats import FORMATS, StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.kernels.cpu import take_last_product

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU kernel rounds")

WIDTH = 64
CASES = {
    **{name: FORMATS[name] for name in ("int5", "int6", "int7", "int8", "lut4", "mxfp4", "nf4")},
    **{f"int{bits}-g16": replace(FORMATS[f"int{bits}"], group_size=16) for bits in (6, 7, 8)},
    "levels to 15": replace(FORMATS["lut4"], levels=tuple(map(float, range(-15, 16, 2)))),
    "levels to 16": replace(FORMATS["lut4"], levels=tuple(map(float, range(-14, 17, 2)))),
}


def weight_of_constant_rows(format):
    """Has a row for each code, under scales of 1, so that the extreme ones meet every input."""
    codes = torch.arange(2**format.bits, dtype=torch.uint8)[:, None].repeat(1, WIDTH)
    stored = StoredWeight.zeros(format, codes.shape, codes.device)
    stored.components["qdata"].copy_(pack_bits(codes, format.bits))
    stored.components["scale"].fill_(127 if format.scale_type == "e8m0" else 1)
    return QuantizedTensor._from_stored(stored, torch.float32)


def inputs_of_one_sign():
    """Ranges from one large input in each 16-bit sum to nothing else, with fractions to round."""
    shares = torch.linspace(0, 1, 40)[:, None]
    sparse = torch.where(torch.rand(40, WIDTH) <= shares, 1.0, 0.3 * torch.rand(40, WIDTH))
    inputs = torch.cat([sparse, 1 - shares * torch.rand(40, WIDTH)])
    return torch.cat([inputs, -inputs])


@pytest.mark.parametrize("activations", ["auto", "int8"])
@pytest.mark.parametrize("case", CASES)
def test_extreme_codes_meet_inputs_of_one_sign(backend, case, activations):
    weight = weight_of_constant_rows(replace(CASES[case], activations=activations))
    inputs, values = inputs_of_one_sign(), weight.dequantize()
    bound = 0.01 * inputs.abs().sum(1, keepdim=True) * values.abs().max()
    for rows in (4, 20):
        output = torch.cat([F.linear(batch, weight) for batch in inputs.split(rows)])
        assert take_last_product().startswith(backend)
        assert ((output - inputs @ values.T).abs() <= bound).all()


@pytest.mark.parametrize("case", ["int6", "int7-g16", "int8", "lut4"])
def test_further_digits_have_headroom_too(backend, case):
    """One large channel meets zeros, and rounds all others to zero in the first digit."""
    values = torch.tensor([-1.0, 1.0]).repeat(64)[:, None].repeat(1, WIDTH)
    values[:, 1::4] *= -1
    values[:, 5::16] = 0
    weight = QuantizedTensor._from_float(values, CASES[case])
    inputs = (1 - 0.05 * torch.rand(20, WIDTH)) * values[0].sign()
    inputs[:, 5::16] = 260
    for batch in (inputs[:4], inputs, inputs.abs()[:4], inputs.abs()):
        expected = batch @ weight.dequantize().T
        torch.testing.assert_close(F.linear(batch, weight), expected, rtol=0.02, atol=0)
        assert take_last_product().startswith(backend)


@pytest.mark.parametrize("case", ["int6", "int7-g16", "int8"])
@pytest.mark.parametrize("size", [2e-36, 1e-35, 3e38])
def test_headroom_holds_at_both_ends_of_float32(backend, case, size):
    weight = QuantizedTensor._from_float(
        torch.full((32, WIDTH), 1e3 if size < 1 else 1e-3), CASES[case]
    )
    input = size * torch.tensor([1, 0.7]).repeat(1, WIDTH // 2)
    expected = input.double() @ weight.dequantize().double().T
    torch.set_flush_denormal(True)
    try:
        output = F.linear(input, weight)
    finally:
        torch.set_flush_denormal(False)
    assert take_last_product().startswith(backend)
    torch.testing.assert_close(output.double(), expected, rtol=0.01, atol=0)
