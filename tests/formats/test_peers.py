"""Our components, decoded by other libraries, give our values."""

import bitsandbytes.functional as bnb
import pytest
import torch
from samples import random_weight
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor

SHAPE = (48, 256)


def assert_decodes_alike(weight, peer_values):
    torch.testing.assert_close(weight.dequantize(), peer_values, rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_mx_formats_agree_with_torchao(kernel, name):
    weight = random_weight(*SHAPE, variant=name)
    parts = weight._components()
    element = torch.float4_e2m1fn_x2 if name == "mxfp4" else torch.float8_e4m3fn
    data = parts["qdata"] if name == "mxfp4" else parts["qdata"].view(element)
    scale = parts["scale"].view(torch.float8_e8m0fnu)
    assert_decodes_alike(weight, to_dtype(data, scale, element, 32, torch.float32))


def test_nvfp4_agrees_with_torchao(kernel):
    weight = random_weight(*SHAPE, variant="nvfp4")
    parts = weight._components()
    scale = parts["scale"].view(torch.float8_e4m3fn)
    peer = NVFP4Tensor(parts["qdata"], scale, 16, torch.float32, parts["outer_scale"].squeeze())
    assert_decodes_alike(weight, peer.dequantize())


def test_fp8_agrees_with_torchao(kernel):
    weight = random_weight(*SHAPE, variant="fp8")
    parts = weight._components()
    data = parts["qdata"].view(torch.float8_e4m3fn)
    peer = Float8Tensor(data, parts["scale"], block_size=[1, SHAPE[1]], dtype=torch.float32)
    assert_decodes_alike(weight, peer.dequantize())


def test_nf4_agrees_with_bitsandbytes(kernel):
    weight = random_weight(*SHAPE, variant="nf4", group_size=64)
    parts = weight._components()
    # bitsandbytes puts the first code of a byte in its high half.
    data = (parts["qdata"] << 4 | parts["qdata"] >> 4).view(-1, 1)
    state = bnb.quantize_4bit(torch.zeros(SHAPE), blocksize=64, quant_type="nf4")[1]
    state.absmax = parts["scale"].float().flatten()
    assert_decodes_alike(weight, bnb.dequantize_4bit(data, state))
