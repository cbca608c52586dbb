"""Taking away what was added to a weight restores it bit for bit."""

import copy
import gc
import warnings

import pytest
import torch
from checks import assert_near, assert_same_weight
from samples import LAYOUTS, VARIANTS, random_weight, uneven_values
from torch import nn

import tsquant
from tsquant.tensor import history

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(rounds a quantized weight again|no fused kernel)"
)


def through_a_copy(weight, delta):
    weight.data.copy_(weight.data.clone().add_(delta))


def by_expert(weight, delta):
    for index in range(len(weight)):
        weight.data[index] += delta[index]


ADDITIONS = {
    "in-place": lambda w, d: w.add_(d),
    "data+=": lambda w, d: setattr(w, "data", w.data.__iadd__(d)),
    "data=": lambda w, d: setattr(w, "data", (w.data + d).to(w.dtype)),
    "data=float": lambda w, d: setattr(w, "data", (w.data.float() + d).to(w.dtype)),
    "copy_": lambda w, d: w.copy_(w.dequantize() + d),
    "through-a-copy": through_a_copy,
    "transposed": lambda w, d: w.mT.sub_(d.mT, alpha=-1),
    "foreach": lambda w, d: torch._foreach_add_([w], [d]),
}


def parameter(*shape, **options):
    weight = nn.Parameter(random_weight(*shape, **options), requires_grad=False)
    return weight, weight.clone()


def delta_for(weight, size=0.3):
    return torch.randn(weight.shape) * size * weight.shape[-1] ** -0.5


@pytest.mark.parametrize("add", ADDITIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(40, 70), (3, 16, 64)], ids=str)
def test_any_way_of_adding_is_undone(add, dtype, shape):
    weight, before = parameter(*shape, dtype=dtype)
    for size, take_away in ((1e-3, "in-place"), (3, "data="), (0.3, add)):
        delta = delta_for(weight, size)
        ADDITIONS[add](weight, delta)
        assert_near(weight.dequantize(), before.dequantize() + delta, 0.12)
        ADDITIONS[take_away](weight, -delta.to(dtype))
        assert_same_weight(weight, before)
        assert history._get_history(weight) is None


@pytest.mark.parametrize("name", [*VARIANTS, *LAYOUTS])
@pytest.mark.parametrize("add", ["in-place", "data="])
def test_every_format_is_restored(name, add):
    if name in LAYOUTS:
        weight = tsquant.QuantizedTensor._from_float(uneven_values(16, 256), LAYOUTS[name])
    else:
        weight = random_weight(16, 256, variant=name)
    before, delta = weight.clone(), delta_for(weight)
    ADDITIONS[add](weight, delta)
    weight -= delta
    assert_same_weight(weight, before)


@pytest.mark.parametrize("inference", [False, True])
def test_every_kernel_is_restored(kernel, inference):
    (weight, before), input = parameter(40, 64), torch.randn(2, 64)
    delta, expected = delta_for(weight), nn.functional.linear(input, weight)
    with torch.inference_mode(inference), torch.autocast("cpu"):
        weight.data += delta
        weight.data -= delta
    assert_same_weight(weight, before)
    assert nn.functional.linear(input, weight).equal(expected)


def test_one_expert_at_a_time():
    weight, before = parameter(3, 16, 64)
    delta = delta_for(weight)
    by_expert(weight, delta)
    by_expert(weight, -delta)
    assert_same_weight(weight, before)


@pytest.mark.parametrize("order", [[2, 1, 0], [0, 1, 2], [[0, 1, 2]], [1, [0, 2]]], ids=str)
def test_several_deltas_in_any_order(order):
    weight, before = parameter(40, 70)
    deltas = torch.stack([delta_for(weight, size) for size in (0.01, 1, 0.3)])
    for delta in deltas:
        weight += delta
    with warnings.catch_warnings(action="error"):
        for chosen in order:
            weight -= deltas[chosen].view(-1, 40, 70).sum(0)
    assert_same_weight(weight, before)


def test_the_history_follows_copies_and_conversions():
    layer = nn.Linear(64, 40)
    tsquant.quantize_(layer, "int4")
    before, delta = layer.weight.clone(), delta_for(layer.weight)
    layer.weight.data += delta
    for each in (copy.deepcopy(layer), layer.bfloat16()):
        each.weight.data -= delta
        assert_same_weight(each.weight, before)


def test_writing_back_saved_floats_restores_the_weight():
    weight, before = parameter(40, 70)
    with warnings.catch_warnings(action="error"):
        weight.copy_(before.dequantize())
    assert history._get_history(weight) is None
    weight.mul_(1.3).add_(delta_for(weight)).copy_(before.dequantize())
    assert_same_weight(weight, before)


def test_taking_away_another_delta_warns():
    weight, _ = parameter(40, 70)
    delta = delta_for(weight)
    weight += delta
    with pytest.warns(tsquant.TsQuantWarning, match="does not restore"):
        weight -= 0.99 * delta


@pytest.mark.filterwarnings("ignore:.*does not restore")
def test_a_change_to_one_row_of_many_is_not_mistaken_for_noise():
    weight, before = parameter(4096, 32, dtype=torch.bfloat16, variant="int8")
    delta = delta_for(weight)
    weight += delta
    delta[7] -= 0.1 * before.dequantize()[7]
    weight -= delta
    assert_near(weight.dequantize()[7], 1.1 * before.dequantize()[7], 0.03)


def test_a_history_does_not_outlive_the_values_that_it_describes():
    weight, _ = parameter(3, 16, 64)
    delta = delta_for(weight)
    weight += delta
    weight[1].zero_()
    weight -= delta
    assert_near(weight.dequantize()[1], -delta[1], 0.12)


def test_the_history_is_bounded_and_is_freed_with_the_weight():
    weight, before = parameter(16, 4096)
    for _ in range(20):
        weight += delta_for(weight)
    original, changes, _ = history._get_history(weight)
    assert sum(each.nbytes for each in original.components.values()) <= before.nbytes
    assert len(changes) == 16
    gc.collect()
    count = len(history._histories)
    del weight
    assert len(history._histories) == count - 1
