"""An eager product that repeats an earlier one bypasses the op, and must give the same result."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near
from samples import random_weight
from torch.fx.experimental.proxy_tensor import make_fx

from tsquant.kernels.triton import dispatch, take_last_path

pytestmark = pytest.mark.usefixtures("on_triton")


@pytest.fixture
def weight():
    """A weight that has had a product with 3 tokens, with and without a bias."""
    weight = random_weight(40, 64, dtype=torch.float16)
    for bias in (None, torch.ones(40).half()):
        F.linear(torch.ones(3, 64).half(), weight, bias)
    return weight


def assert_right(input, weight, bias=None):
    output = F.linear(input, weight, bias)
    assert take_last_path() == "sliced 16-bit"
    assert_near(output, F.linear(input, weight.dequantize(), bias), 2e-3)


def test_a_repeated_call_skips_the_op(weight, monkeypatch):
    monkeypatch.setattr(dispatch, "linear", None)
    for bias in (None, torch.randn(41).half()[1:]):
        assert_right(torch.randn(3, 64).half(), weight, bias)


def test_other_operands_after_it(weight):
    memory = torch.randn(400).half()
    for input in (
        memory[1:193].view(3, 64),
        memory[:192].view(64, 3).T,
        memory[:192].view(3, 1, 64),
    ):
        assert_right(input, weight)
    assert_right(memory[:192].view(3, 64), weight, memory[:80:2])
    with pytest.raises(RuntimeError, match="the input's dtype"):
        F.linear(memory[:192].view(3, 64), weight, torch.ones(40))


def test_it_reads_the_weight_as_it_is_now(weight):
    weight.copy_(random_weight(40, 64, dtype=torch.float16))
    assert_right(torch.randn(3, 64).half(), weight)


def test_an_unaligned_expert():
    experts, input = random_weight(2, 3, 32, dtype=torch.float16), torch.randn(3, 32).half()
    assert_right(input, second := experts[1])
    experts.copy_(random_weight(2, 3, 32, dtype=torch.float16))
    assert_right(input, second)


def test_a_tracer_sees_the_op(weight):
    traced = make_fx(lambda input: F.linear(input, weight))(torch.ones(3, 64).half())
    input = torch.randn(3, 64).half()
    assert traced(input).equal(F.linear(input, weight))
