import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, runs_natively
from samples import VARIANTS, random_weight
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tsquant import QuantizedTensor, TsQuantWarning


def gradients(function, *leaves):
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    output = function(*leaves)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return torch.autograd.grad(output, leaves, direction.to(output.dtype))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("activations", ["auto", "int8"])
def test_gradients_reach_the_input_and_the_bias(kernel, variant, activations):
    weight = random_weight(40, 70, variant=variant, activations=activations)
    leaves = torch.randn(2, 3, 70), torch.randn(40)
    actual = gradients(lambda x, b: F.linear(x, weight, b), *leaves)
    expected = gradients(lambda x, b: F.linear(x, weight.dequantize(), b), *leaves)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_backward_keeps_no_copy_of_the_weight(autocast):
    weight, saved = random_weight(40, 70), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.autocast("cpu", enabled=autocast),
        runs_natively(),
    ):
        F.linear(torch.randn(3, 70, requires_grad=True), weight).sum().backward()
    assert [(type(t), t.data_ptr()) for t in saved] == [(QuantizedTensor, weight.data_ptr())]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    weight, input = random_weight(40, 70), torch.randn(3, 70, requires_grad=True)
    checkpoint(F.linear, input, weight, use_reentrant=reentrant).sum().backward()
    assert_near(input.grad[0], weight.dequantize().sum(0), 1e-6)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch._grouped_mm(x, w.mT, torch.tensor([1, 1, 5, 8], dtype=torch.int32)),
        lambda x, w: torch.bmm(w[torch.tensor([3, 0, 3, 1])], x.view(4, 2, -1).mT),
        lambda x, w: F.linear(x, w[1]),
    ],
    ids=["grouped", "batched", "single"],
)
def test_gradients_pass_through_experts(product):
    experts, input = random_weight(4, 48, 64), torch.randn(8, 64)
    expected = gradients(lambda x: product(x, experts.dequantize()), input)
    torch.testing.assert_close(gradients(lambda x: product(x, experts), input), expected)


def test_a_weight_that_requires_grad_gets_a_float_gradient():
    weight, input = torch.nn.Parameter(random_weight(40, 70)), torch.randn(3, 70)
    F.linear(input, weight).sum().backward()
    assert type(weight.grad) is torch.Tensor
    assert_near(weight.grad[0], input.sum(0), 1e-6)
    with pytest.warns(TsQuantWarning, match="rounds a quantized weight again"):
        torch.optim.SGD([weight]).step()


def _tangent(function, input):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(input, input))).tangent


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x[0]),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x[0]),
    "dual": _tangent,
    "vmap": lambda f, x: torch.vmap(f)(x),
    "vmap-then-backward": lambda f, x: gradients(torch.vmap(f), x)[0],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name):
    weight, input = random_weight(64, 64, activations="float"), torch.randn(3, 64)
    actual, expected = (
        TRANSFORMS[name](lambda x, w=w: x + F.linear(x, w), input)
        for w in (weight, weight.dequantize())
    )
    assert_near(actual, expected, 1e-5)
