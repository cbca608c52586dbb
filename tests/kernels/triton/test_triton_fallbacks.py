"""A GPU that lacks something, or computes wrongly, gives right results and one warning."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near
from devices import DEVICE
from samples import random_weight

import tsquant
from tsquant.errors import TsQuantWarning
from tsquant.formats import decode
from tsquant.kernels import KERNELS
from tsquant.kernels.reference import round_activations
from tsquant.kernels.triton import dispatch, paths, plans, self_check, support, take_last_path
from tsquant.kernels.triton.device.launch import Launcher

pytestmark = pytest.mark.usefixtures("on_triton")

ENDS = (2, 5)
CALLS = {
    "product": (lambda w, x: F.linear(x, w[0]), lambda v, x: x @ v[0].T),
    "experts": (
        lambda w, x: KERNELS["triton"].grouped_linear(x, w._packed, torch.tensor(ENDS)),
        lambda v, x: torch.cat([x[:2] @ v[0].T, x[2:] @ v[1].T]),
    ),
    "gradient": (
        lambda w, x: KERNELS["triton"].input_gradient(x, w[0]._packed),
        lambda v, x: x @ v[0],
    ),
    "lookup": (lambda w, x: F.embedding(torch.tensor([3]), w[0]), lambda v, x: v[0, 3:4]),
    "decoding": (lambda w, x: w[0].dequantize(), lambda v, x: v[0]),
}


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    paths.product_path.cache_clear()


def spoiling(launch):
    def spoiled(self, x, y, *operands):
        launch(self, x, y, *operands)
        operands[2][..., 7] = 1

    return spoiled


def failing(launch):
    def fail(*arguments):
        raise RuntimeError("out of resource: shared memory")

    return fail


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("fault", "cause"), [(spoiling, "differs from the reference"), (failing, "shared memory")]
)
def test_a_faulty_kernel_is_not_used(monkeypatch, call, fault, cause):
    monkeypatch.setattr(Launcher, "__call__", fault(Launcher.__call__))
    weight, input = random_weight(2, 64, 64, dtype=torch.float16), torch.randn(5, 64).half()
    compute, expect = CALLS[call]
    with pytest.warns(TsQuantWarning, match=cause) as warnings:
        outputs = [compute(weight, input) for _ in range(2)]
    assert [each.category for each in warnings].count(TsQuantWarning) == 1
    assert take_last_path() is None
    for output in outputs:
        assert_near(output, expect(decode(weight._components(), weight.format, 64), input.float()))


def test_neither_a_zero_weight_nor_a_large_bias_hides_a_fault(monkeypatch):
    def bias_alone(path, weight, input, bias, ends):
        return bias.expand(len(input), -1).clone()

    monkeypatch.setattr(plans, "linear", bias_alone)
    input, bias = torch.randn(2, 64), 100 * torch.randn(40)
    zeros, weight = tsquant.quantize(torch.zeros(40, 64), "int4"), random_weight(40, 64)
    assert F.linear(input, zeros, bias).equal(bias.expand(2, -1))
    with pytest.warns(TsQuantWarning, match="differs from the reference"):
        assert not F.linear(input, weight, bias).equal(bias.expand(2, -1))


@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(torch.float32, 1e-30), (torch.float32, 1e30), (torch.float16, 1e-6), (torch.float16, 1e4)],
)
@pytest.mark.parametrize("activations", ["auto", "int8", "fp8"])
def test_a_sound_kernel_passes_at_any_magnitude(dtype, magnitude, activations):
    values = (torch.randn(16, 64) * magnitude).to(dtype)
    weight = tsquant.quantize(values, "int4", activations=activations)
    for tokens in (1, 2):
        F.linear(torch.ones(tokens, 64, dtype=dtype), weight, values[:, 0])
        assert take_last_path()


def test_a_variant_is_checked_once(monkeypatch):
    launches, launch = [], Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda *each: launches.append(launch(*each)))
    for tokens in (2, 3, 16):
        F.linear(torch.randn(tokens, 32), random_weight(40, 32))
    assert len(launches) == 1 + 3


def test_the_check_leaves_the_random_numbers_alone():
    weight, input = random_weight(40, 32), torch.ones(2, 32)
    torch.manual_seed(1)
    expected = torch.rand(3)
    torch.manual_seed(1)
    F.linear(input, weight)
    assert torch.rand(3).equal(expected)


def test_a_gpu_without_fp8_cores(monkeypatch):
    monkeypatch.setattr(dispatch, "gpu_of", lambda device: support.Gpu(80, 2))
    weight = random_weight(40, 64, variant="fp8", dtype=torch.float16, activations="fp8")
    input = torch.randn(20, 64).half()
    with pytest.warns(TsQuantWarning, match="no fp8 tensor cores"):
        output = F.linear(input, weight)
    assert take_last_path() == "sliced 16-bit"
    assert_near(output, round_activations(input, "fp8") @ weight.dequantize().float().T, 2e-3)


def test_a_gpu_before_ampere(monkeypatch):
    monkeypatch.setattr(support, "gpu_of", lambda device: support.Gpu(75, 40))
    with pytest.warns(TsQuantWarning, match="capability 8.0, and this GPU has 7.5"):
        weight = random_weight(40, 64)
    assert (weight.kernel, weight.device.type) == ("reference", DEVICE.type)
