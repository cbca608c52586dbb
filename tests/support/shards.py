"""Checks on sharded models."""

from checks import assert_ran_on, assert_same_weight
from safetensors.torch import load_file
from tampering import read_raw

import tsquant
from tsquant.tensor.sharding import gather_state, is_quantized, local_tensor


def quantized_shards(model):
    return [local_tensor(each) for each in model.parameters() if is_quantized(each)]


def assert_ran_fused(model, layout):
    (kernel,) = {shard.kernel for shard in quantized_shards(model)}
    assert kernel.startswith(layout)
    assert_ran_on(kernel)


def assert_same_state(sharded, whole):
    """Both ranks call it, and the first compares."""
    expected = whole.state_dict()
    for name, tensor in gather_state(sharded.state_dict(keep_vars=True)).items():
        if isinstance(expected[name], tsquant.QuantizedTensor):
            assert_same_weight(tensor, expected[name])
        else:
            assert tensor.equal(expected[name]), name


def assert_same_file(actual, expected):
    assert read_raw(actual)[1] == read_raw(expected)[1]
    tensors, wanted = load_file(actual), load_file(expected)
    assert tensors.keys() == wanted.keys()
    assert all(tensors[key].equal(wanted[key]) for key in wanted)
