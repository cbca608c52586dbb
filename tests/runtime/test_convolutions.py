"""`optimize_` folds ops into a convolution and changes layouts, and no result shows it."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from checks import assert_near, runs_natively
from replays import pair, replayed
from torch import nn

import tsquant

CONVOLUTION = "tsquant.cpu_convolution"


class Net(nn.Module):
    def __init__(self, function, rank=2, groups=1):
        super().__init__()
        kind = getattr(nn, f"Conv{rank}d")
        self.first, self.second = (kind(72, 72, n, padding=n // 2, groups=groups) for n in (3, 1))
        self.norm = getattr(nn, f"BatchNorm{rank}d")(72)
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            tensor.data.uniform_(0.5, 2)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def check(model, *shapes):
    model, eager = pair(model, convolutions="int8")
    for shape in shapes or [(2, 72, 6, 7), (3, 72, 9, 5), (1, 72, 1, 1)]:
        input = torch.randn(shape)
        with replayed() as tally, runs_natively():
            actual = model(input.clone())
        with torch.no_grad():
            expected = eager(input.clone())
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)
        if shape[-1] > 1:
            torch.testing.assert_close(actual, expected, atol=1, rtol=1, check_stride=True)
            kept = tally
    return kept


def residual_in_place(net, x):
    y = net.norm(net.first(x))
    y += net.second(x)
    return y.relu_()


def frozen_norm(net, x):
    gain, shift = (each.view(1, -1, 1, 1) for each in net.norm.parameters())
    return (net.first(x) * gain + shift).relu()


ACTIVATIONS = [
    *(F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.leaky_relu, nn.GELU("tanh")),
    *(nn.ReLU(True), nn.SiLU(True), nn.LeakyReLU(0.3, True), lambda x: x.clamp(max=0.5)),
]
FOLDED = [
    *(lambda net, x, f=f: net.second(f(net.norm(net.first(x)))) for f in ACTIVATIONS),
    lambda net, x: (x + net.norm(net.first(x))).relu(),
    residual_in_place,
    frozen_norm,
]


@pytest.mark.parametrize("function", FOLDED)
def test_a_norm_a_sum_and_an_activation_become_part_of_the_convolution(function):
    tally = check(Net(function), (2, 72, 6, 7))
    assert tally.torch_ops.keys() == {CONVOLUTION}
    assert not tally.native_ops


@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (2, 2), (3, 2)])
def test_folding_with_other_ranks_and_with_groups_that_split_a_panel(rank, groups):
    tally = check(Net(residual_in_place, rank, groups), *((n, 72, *[n + 2] * rank) for n in (2, 3)))
    assert tally.torch_ops.keys() == {CONVOLUTION}


def used_twice(net, x):
    y = net.first(x)
    return net.second(net.norm(y)) + y


def input_changed_meanwhile(net, x):
    x = x * 2
    y = net.first(x)
    x.sigmoid_()
    return y + x


def read_before_the_activation(net, x):
    y = net.first(x)
    z = y * 3
    return net.second(y.relu_()) - z


def added_to_another(net, x):
    z = x + 1
    z += net.first(x)
    return net.second(z)


def written_in_part(net, x):
    y = net.first(x)
    y[:, :5].relu_()
    return net.second(y)


@pytest.mark.parametrize(
    "function",
    [
        *(used_twice, input_changed_meanwhile, read_before_the_activation),
        *(added_to_another, written_in_part),
        lambda net, x: ((y := net.first(x)), y.relu()),
        lambda net, x: net.second((y := net.first(x)) + y),
        lambda net, x: net.norm(net.first(x).relu()),
        lambda net, x: torch.add(x, net.first(x), alpha=2),
        lambda net, x: net.first(x) + x.mean((2, 3), keepdim=True),
        lambda net, x: net.first(x) + x[:, :, :1],
        lambda net, x: net.first(x).view(len(x), -1).softmax(-1),
        lambda net, x: net.second(net.first(x).permute(0, 1, 3, 2).tanh()),
        lambda net, x: net.second(F.max_pool2d(net.first(x), 3, 2, 1)),
        lambda net, x: net.second(F.group_norm(net.first(x), 8)),
        lambda net, x: net.second(torch.cat([net.first(x), x.cos()], 3)).mean(-1),
        lambda net, x: net.second(F.interpolate(net.first(x), scale_factor=2).sigmoid()),
    ],
)
def test_other_graphs_keep_their_results(function):
    check(Net(function))


def test_statistics_that_change_in_place_are_followed():
    model, eager = pair(Net(residual_in_place), convolutions="int8")
    input = torch.randn(1, 72, 4, 4)
    with replayed():
        model(input)
        for each in (model, eager):
            each.norm.running_mean.neg_()
        assert_near(model(input), eager(input), 1e-5)


def test_a_resnet_runs_no_norm_or_activation_apart_from_its_stem():
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[2, 1])
    model = transformers.ResNetModel(config).eval().bfloat16()
    tsquant.quantize_(model, convolutions="int8")
    input = torch.randn(1, 3, 40, 40).bfloat16()
    expected = model(input).last_hidden_state
    tsquant.optimize_(model)
    with replayed() as tally:
        assert_near(model(input).last_hidden_state, expected, 0.03)
    assert tally.torch_ops["aten._native_batch_norm_legit_no_training"] == 1
    assert tally.native_ops == 1
