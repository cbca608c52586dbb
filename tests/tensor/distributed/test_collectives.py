"""torch.distributed's calls give the same result whoever makes them."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from checks import assert_near, assert_same_weight
from ranks import on_two_ranks
from samples import random_weight

import tsquant


@on_two_ranks
def test_a_broadcast_between_quantized_weights_is_exact():
    weights = [random_weight(40, 70, variant="int4-zero-float") for _ in range(2)]
    expected = weights[1].clone()
    dist.broadcast(ours := weights[dist.get_rank()], src=1)
    assert_same_weight(ours, expected)


@on_two_ranks
def test_a_broadcast_between_a_quantized_weight_and_floats():
    weight, floats = random_weight(40, 70, variant="int8"), torch.randn(40, 70)
    before, sent = weight.clone(), floats.clone()
    if dist.get_rank() == 0:
        dist.broadcast(weight, src=0)
        assert_same_weight(weight, before)
        with pytest.warns(tsquant.TsQuantWarning, match="broadcast of floats rounds"):
            dist.broadcast(weight, src=1)
        assert_near(weight.dequantize(), sent)
    else:
        dist.broadcast(floats, src=0)
        assert floats.equal(before.dequantize())
        dist.broadcast(sent, src=1)


@on_two_ranks
def test_chunks_have_the_right_values_in_a_process_group():
    weight = random_weight(35, 96, variant="lut4")
    for dim in (0, 1):
        floats = torch.chunk(weight.dequantize(), 2, dim)
        for shard, expected in zip(torch.chunk(weight, 2, dim), floats, strict=True):
            assert shard.dequantize().equal(expected)
            assert F.pad(shard, (0, 3)).equal(F.pad(expected, (0, 3)))
    with pytest.warns(tsquant.TsQuantWarning, match="dequantizes"):
        assert shard.view(-1).tolist() == expected.flatten().tolist()
    assert type(weight.new_zeros(torch.Size([7, 96]))) is torch.Tensor
    buffer = weight.new_zeros(torch.chunk(weight, 2)[0].size())
    for use in (torch.relu, lambda b: b.sum(), lambda b: b.copy_(torch.ones(18, 96))):
        with pytest.raises((TypeError, AttributeError), match=r"use torch\.zeros"):
            use(buffer)
