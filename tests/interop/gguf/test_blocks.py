"""GGML's blocks, against the gguf package's own dequantization."""

import math

import gguf
import pytest
import torch
from ggml_blocks import random_blocks

from tsquant.formats import decode, stored_nbytes
from tsquant.formats.validation import check_weight
from tsquant.interop.gguf.block_layouts import LAYOUTS
from tsquant.interop.gguf.blocks import block_type, decode_tensor, encode_blocks


@pytest.mark.parametrize("shape", [(5, 768), (3, 2, 256), (4100, 256)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_blocks_keep_their_values_their_size_and_their_bytes(name, shape):
    data = random_blocks(name, shape)
    weight = decode_tensor(name, data, shape)
    check_weight(weight)
    expected = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name])
    assert decode(weight.components, weight.format, shape[-1]).equal(torch.from_numpy(expected))
    assert stored_nbytes(weight.format, shape) <= 1.04 * math.prod(data.shape)
    assert block_type(weight.format, shape[-1]) == name
    assert encode_blocks(weight).equal(data)


def test_a_k_quant_needs_whole_blocks():
    assert block_type(LAYOUTS["Q4_K"].format, 288) is None
