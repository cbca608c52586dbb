"""Checks on sharded models."""

import torch
import torch.distributed as dist
from checks import assert_ran_on, assert_same_weight
from safetensors.torch import load_file
from tampering import read_raw

import tsquant
from tsquant.tensor.distributed.dtensor import gather_state, has_shards, is_quantized, local_tensor


def quantized_shards(model):
    shards = [local_tensor(each) for each in model.parameters() if is_quantized(each)]
    assert shards, "the model has no quantized weight"
    return shards


def assert_ran_fused(model, layout):
    (kernel,) = {shard.kernel for shard in quantized_shards(model)}
    assert kernel.startswith(layout)
    assert_ran_on(kernel)


def assert_same_state(sharded, whole):
    """Compares every tensor of two models. Both ranks must call it."""
    actual, expected = gather_state(sharded.state_dict(keep_vars=True)), whole.state_dict()
    if has_shards(sharded) and dist.get_rank() != 0:
        assert not actual  # Shards are gathered on the first rank only.
        return
    assert expected
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        if isinstance(expected[name], tsquant.QuantizedTensor):
            assert_same_weight(tensor, expected[name])
        else:
            assert not is_quantized(tensor), name
            torch.testing.assert_close({name: tensor}, {name: expected[name]}, rtol=0, atol=0)


def assert_same_file(actual, expected):
    assert read_raw(actual)[1] == read_raw(expected)[1]
    tensors, wanted = load_file(actual), load_file(expected)
    assert wanted
    torch.testing.assert_close(tensors, wanted, rtol=0, atol=0)
