"""Column scales, permutations, rotations, small scales and 3-bit levels, on every kernel."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, assert_ran_on, assert_same_weight, runs_natively
from devices import DTYPES
from samples import LAYOUTS, VARIANTS, random_weight, uneven_values

from tsquant import QuantizedTensor, TsQuantWarning
from tsquant.algorithms import quantize_rtn
from tsquant.formats import StoredWeight, decode
from tsquant.formats.codec import rotate
from tsquant.kernels import packed_nbytes

ROTATED = "int4-paired-rotated"
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
either_order = pytest.mark.parametrize("is_permuted", [False, True], ids=["in-order", "permuted"])


def build(layout, shape, is_permuted, dtype=torch.float32, **changes):
    format = replace(LAYOUTS[layout], **changes)
    if is_permuted:  # A weight cannot be both permuted and rotated.
        format = replace(format, permutation=True, rotation=False)
    components, format, *_ = quantize_rtn(uneven_values(*shape), format)
    if is_permuted:
        components["permutation"] = torch.rand(components["permutation"].shape).argsort().int()
    weight = QuantizedTensor._from_stored(StoredWeight(components, format, shape), dtype)
    return weight, components, decode(components, format, shape[-1])


@every_layout
@either_order
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_and_lookups(kernel, layout, is_permuted, dtype):
    for activations in ("auto", "float"):
        weight, components, values = build(
            layout, (37, 301), is_permuted, dtype, activations=activations
        )
        torch.testing.assert_close(weight._components(), components, rtol=0, atol=0)
        assert weight.dequantize().equal(values.to(dtype))
        assert F.embedding(torch.tensor([[36, 0]]), weight).equal(values[None, [36, 0]].to(dtype))
        for rows in (1, 5, 17):
            input = torch.randn(rows, 301, dtype=dtype)
            output = F.linear(input, weight)
            assert_ran_on(kernel)
            is_exact = activations == "float" and dtype is torch.float32
            assert_near(output, input.double() @ values.double().T, 2e-6 if is_exact else 0.02)


@either_order
@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_tokens_are_rounded_after_the_column_scales(kernel, is_permuted, activations):
    weight, components, values = build(
        "int2-columns", (40, 64), is_permuted, activations=activations
    )
    order = components.get("permutation", torch.arange(64)[None])[0].long()
    exact = torch.randint(-15, 16, (3, 64)).float()  # Under the peak below, none is rounded.
    exact[:, 0] = 127 if activations == "int8" else 448
    input = (exact / components["column_scale"])[:, order.argsort()]
    assert_near(F.linear(input, weight), input @ values.T, 1e-5)
    assert_ran_on(kernel)


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_tokens_are_rounded_after_the_rotation(kernel, activations):
    weight, components, values = build(ROTATED, (40, 88), False, activations=activations)
    exact = torch.randint(-15, 16, (3, 88)).float()
    exact[:, 0] = 127 if activations == "int8" else 448
    input = rotate(exact) / components["column_scale"]
    assert_near(F.linear(input, weight), input @ values.T, 1e-4)
    assert_ran_on(kernel)


@pytest.mark.parametrize("columns", [7, 16, 31, 48, 70, 88])
def test_only_whole_runs_are_rotated(kernel, columns):
    weight, _, values = build(ROTATED, (20, columns), False, activations="float")
    assert weight.dequantize().equal(values)
    input, gradient = torch.randn(3, columns, requires_grad=True), torch.randn(3, 20)
    (output := F.linear(input, weight)).backward(gradient)
    assert_near(output, input @ values.T, 1e-5)
    assert_near(input.grad, gradient @ values, 1e-5)


def test_a_rotated_weight_is_cut_exactly_between_its_runs(kernel):
    weight, _, values = build(ROTATED, (20, 88), is_permuted=False)
    for kept in (slice(16, 48), slice(48, 88)):
        assert weight[:, kept].format.rotation
        assert weight[:, kept].dequantize().equal(values[:, kept])
    with pytest.warns(TsQuantWarning, match="dequantizes"):
        assert weight[:, 16:40].equal(values[:, 16:40])


@either_order
@pytest.mark.parametrize("layout", ["lut3-compact", ROTATED])
def test_each_expert_has_its_own_columns(kernel, layout, is_permuted):
    experts, _, values = build(layout, (4, 20, 70), is_permuted)
    input, chosen = torch.randn(5, 70), torch.tensor([0, 0, 2, 3, 3])
    output = torch._grouped_mm(input, experts.mT, torch.tensor([2, 2, 3, 5], dtype=torch.int32))
    assert_ran_on(kernel)
    assert_near(output, (values[chosen] @ input[..., None])[..., 0])


@either_order
def test_slices_keep_the_columns(kernel, is_permuted):
    weight, _, values = build("lut3-compact", (48, 70), is_permuted)
    assert weight[16:].dequantize().equal(values[16:])
    assert_same_weight(torch.cat([weight[:5], weight[5:]]), weight)


def test_compiles_to_the_native_op():
    weight, _, values = build("lut3-compact", (48, 70), is_permuted=True)
    input = torch.randn(3, 70)
    with runs_natively():
        assert_near(torch.compile(F.linear, fullgraph=True)(input, weight), input @ values.T)


@pytest.mark.parametrize("shape", [(16, 32), (37, 301), (3, 20, 70)], ids=str)
def test_the_planned_size_is_the_real_one(shape):
    weights = [build(layout, shape, is_permuted=True)[0] for layout in LAYOUTS]
    for weight in [*weights, *(random_weight(*shape, variant=each) for each in VARIANTS)]:
        assert packed_nbytes(weight.format, shape) == weight.nbytes
